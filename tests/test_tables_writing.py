import csv
import time
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from foldwise.core.errors import UsageError
from foldwise.core.tables import read_table, write_table

RISKY = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1"]


def test_only_tables_for_spreadsheets_guard_against_formulas(tmp_path):
    df = pd.DataFrame({"=name": [*RISKY, Path("=run"), "-1.5", "a=b"], "value": -2})
    for guard, mark in ((True, "'"), (False, "")):
        write_table(df, tmp_path / "t.csv", for_spreadsheet=guard)
        with open(tmp_path / "t.csv", newline="") as file:
            texts, values = zip(*csv.reader(file), strict=True)
        assert list(texts) == [mark + text for text in ("=name", *RISKY, "=run")] + ["-1.5", "a=b"]
        assert set(values[1:]) == {"-2"}


def test_a_workbook_holds_text_as_text_and_numbers_exactly(tmp_path):
    df = pd.DataFrame({"id": [2**60 + 1, 7], "text": ["=1+1", "007"], "value": [0.1 + 0.2, 1e-9], "flag": True})
    write_table(df, tmp_path / "t.xlsx")
    assert [cell.data_type for cell in openpyxl.load_workbook(tmp_path / "t.xlsx").active[2]] == ["s", "s", "n", "b"]
    assert read_table(tmp_path / "t.xlsx", "id").to_dict("list") == df.to_dict("list")


def test_pandas_reads_our_archives(tmp_path):
    df = pd.DataFrame({"id": [1, 2], "text": ["é", "b"]})
    for name in ("t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip"):
        write_table(df, tmp_path / name)
        assert pd.read_csv(tmp_path / name).equals(df)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl.gz", "t.zip"])
def test_the_same_table_gives_the_same_archive_on_another_day(tmp_path, monkeypatch, name):
    """A run is trained again when its table's bytes change."""
    written = []
    for now in (1e9, 2e9):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        write_table(pd.DataFrame({"id": [1, 2]}), tmp_path / name)
        written.append((tmp_path / name).read_bytes())
    assert written[0] == written[1]


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv", "t.pkl"])
def test_a_refused_table_leaves_the_old_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(UsageError, match=name):
        write_table(pd.DataFrame({"mixed": [1, "a\0"]}), tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Cannot write .*t\.csv"):
        write_table(pd.DataFrame({"a": [1]}), tmp_path / "file/t.csv")
