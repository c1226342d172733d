"""Text is UTF-8 unless table_encoding says otherwise, and nothing is garbled."""

import codecs
import gzip

import pandas as pd
import pytest

from foldwise.cli import main
from foldwise.core.errors import UsageError
from foldwise.core.tables import read_table
from foldwise.workflow.pseudo import pseudo_label
from staged import folder as folder, stage

ADVICE = "Save it as UTF-8, or set table_encoding"
WORDS = {
    "cp1252": "José",
    "cp1250": "Dvořák",
    "cp1251": "Привет",
    "shift_jis": "東京",
    **dict.fromkeys(["utf-16", "utf-16-le", "utf-16-be", "utf-32"], "José"),
}


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", "id\ta\n1\tWORD\n"), ("t.jsonl", '{"a": "WORD"}\n'), ("t.csv.gz", "a\nWORD\n")]
)
def test_another_encoding_is_read_only_when_named(tmp_path, encoding, name, text):
    data = text.replace("WORD", WORDS[encoding]).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read_table(tmp_path / name, encoding=encoding)["a"].tolist() == [WORDS[encoding]]
    with pytest.raises(UsageError, match=rf"{name}, line \d.*{ADVICE}"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("actual", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("named", [None, "utf-8", "cp1252"])
def test_utf16_is_never_taken_for_another_encoding(tmp_path, actual, named):
    (tmp_path / "t.csv").write_text("id,a\n1,x\n", actual)
    with pytest.raises(UsageError, match=ADVICE):
        read_table(tmp_path / "t.csv", encoding=named)


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize("word", ["plain", "Dvořák"])
def test_utf8_stays_utf8_under_any_encoding(tmp_path, capsys, encoding, word):
    (tmp_path / "t.csv").write_text(f"id,a\n1,{word}\n", "utf-8")
    assert read_table(tmp_path / "t.csv", encoding=encoding)["a"].tolist() == [word]
    assert ("is UTF-8, so table_encoding" in capsys.readouterr().out) == (word != "plain")


def test_damaged_utf8_with_a_bom_is_not_read_in_the_named_encoding(tmp_path):
    (tmp_path / "t.csv").write_bytes(codecs.BOM_UTF8 + "id,a\n1,é\n".encode() + b"2,\xe9\n")
    with pytest.raises(UsageError, match="line 3: not UTF-8"):
        read_table(tmp_path / "t.csv", encoding="cp1252")


@pytest.mark.parametrize("encoding", ["klingon", "base64", "iso-2022-jp"])
def test_an_encoding_that_cannot_work_is_refused_even_for_ascii(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("id,a\n1,x\n")
    with pytest.raises(UsageError, match=f"table_encoding is '{encoding}'"):
        read_table(tmp_path / "t.csv", encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_folds_and_pseudo_labels_are_read_back_under_the_encoding_of_the_other_tables(folder, encoding):
    ids = ["ř1", "ř2", "ř3", "ř4"]
    test = pd.DataFrame({"id": ["š1", "š2"], "y": 0.25})
    pd.DataFrame({"id": ids, "y": [0.1, 0.2, 0.3, 0.4]}).to_csv("raw.csv", index=False, encoding=encoding)
    test[["id"]].to_csv("test.csv", index=False, encoding=encoding)
    test.to_csv("sample.csv", index=False, encoding=encoding)

    command = ["folds", "raw.csv", "-o", "train.csv", "--k", "2"]
    assert main(command) == 2
    assert main([*command, "--table_encoding", encoding]) == 0
    run = stage("a", pd.read_csv("train.csv"), test, table_encoding=encoding)
    assert pd.read_csv(run / "oof.csv")["id"].tolist() == ids
    assert pd.read_csv(run / "submission.csv")["id"].tolist() == ["š1", "š2"]
    pseudo = pseudo_label(run, "pseudo")[0].path
    assert read_table(pseudo, "id", encoding=encoding)["id"].tolist() == [*ids, "š1", "š2"]


def test_training_needs_the_encoding_and_another_name_for_it_trains_nothing_again(project):
    rows = pd.DataFrame({"id": [f"ř{row}" for row in range(16)], "fold": [0, 1] * 8})
    rows.assign(a=0.1, b=0.2, c=0.3, w=1.0, y=0.5).to_csv(project / "train.csv", index=False, encoding="cp1250")
    command = ["-C", "cfg_toy", "--train_df", "train.csv"]
    assert ADVICE in project.train(*command, status=2).text
    project.train(*command, "--table_encoding", "cp1250")
    (predictions,) = (project / "output").rglob("predictions_val*.csv")
    assert pd.read_csv(predictions)["id"].tolist() == rows["id"][::2].tolist()
    assert "finished already" in project.train(*command, "--table_encoding", "latin2").text
