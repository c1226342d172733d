import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from foldwise.cli import main
from foldwise.core.errors import UsageError
from foldwise.core.tables import read_table
from foldwise.workflow.folds import balance, make_folds

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.fixture
def df():
    random, rows = np.random.default_rng(0), 600
    columns = {
        "label": random.choice(["a", "b", "c"], rows, p=[0.8, 0.15, 0.05]),
        "amount": random.lognormal(size=rows),
        "price": random.permutation(rows) * 10,
        "patient": random.integers(120, size=rows),
        **{f"tag{at}": (random.random(rows) < share) * 1 for at, share in enumerate([0.5, 0.3, 0.1, 0.05, 0.02])},
    }
    return pd.DataFrame(columns, index=random.permutation(rows))


def spread(folded, by):
    counts = pd.crosstab(folded["fold"].to_numpy(), np.asarray(by))
    return (counts.max() - counts.min()).max()


@pytest.mark.parametrize("options", [{}, {"stratify": "label"}, {"group": "patient"}])
def test_the_seed_decides_and_the_table_is_untouched(df, options):
    first, again, other = (make_folds(df, seed=seed, **options) for seed in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)
    assert first.drop(columns="fold").equals(df)
    assert first["fold"].value_counts().between(118, 122).all()


@quick
@given(st.lists(st.integers(0, 4), min_size=21, max_size=60), st.integers(2, 5))
def test_every_class_is_dealt_evenly(labels, k):
    folded = make_folds(pd.DataFrame({"y": labels}), k, stratify="y")
    assert spread(folded, labels) <= 1 and spread(folded, [0] * len(labels)) <= 1


@pytest.mark.parametrize("column", ["amount", "price"])
def test_amounts_are_balanced_by_quantile(df, column):
    assert spread(make_folds(df, stratify=column), pd.qcut(df[column], 10)) <= 1
    assert spread(make_folds(df, stratify=column, bins=3), pd.qcut(df[column], 3)) <= 1


def test_several_labels_are_balanced_in_columns_or_in_one_cell(df):
    tags = df.filter(like="tag")
    df["tags"] = [" ".join(tags.columns[row == 1]) for row in tags.to_numpy()]
    for folded in (make_folds(df, stratify=list(tags)), make_folds(df, stratify="tags", label_sep=" ")):
        assert spread(folded, df["tag4"]) <= 2
        assert max(spread(folded, df[tag]) for tag in tags) <= 5 < spread(make_folds(df), df["tag0"])


def test_groups_stay_whole_while_classes_are_balanced():
    df = pd.DataFrame({"patient": np.arange(300) % 100, "ill": np.arange(300) % 100 < 20})
    folded = make_folds(df, stratify="ill", group="patient")
    assert folded.groupby("patient")["fold"].nunique().max() == 1
    assert spread(folded, df["ill"]) == 0 < spread(make_folds(df, group="patient"), df["ill"])


@quick
@given(st.lists(st.integers(0, 12)), st.integers(2, 5))
def test_every_time_fold_has_a_past_and_no_future(times, k):
    folded = make_folds(pd.DataFrame({"t": [*times, *range(k + 1)]}), k, time="t")
    for fold in range(k):
        assert folded["t"][folded["fold"] < fold].max() < folded["t"][folded["fold"] == fold].min()
    assert set(folded["fold"]) == set(range(-1, k))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "from 2"),
        ({"stratify": "Label"}, "Did you mean label"),
        ({"group": "label"}, "3 groups, too few"),
        ({"time": "tag0"}, "2 different times"),
        ({"time": "price", "group": "patient"}, "Time alone"),
        ({"bins": 4}, "go with --stratify"),
        ({"stratify": "label", "bins": 4}, "column of numbers"),
    ],
)
def test_impossible_folds_are_refused(df, options, message):
    with pytest.raises(UsageError, match=message):
        make_folds(df, **options)


@pytest.fixture
def folds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folds(text, *flags, out="out.csv"):
        (tmp_path / "in.csv").write_text(text)
        return main(["folds", "in.csv", "-o", out, "--k", "2", *flags])

    return folds


@pytest.mark.parametrize(
    "lines",
    [
        ["id,x,y", "007,1.50,a", '1e3,"b,c",a', "NA,,b", "12345678901234567890,null,b"],
        ["id;x;y", "1;0,5;a", "2;1.000,25;a", "3;;b", "4;7;b"],
    ],
)
def test_the_command_changes_no_other_cell(folds, tmp_path, capsys, lines):
    assert folds("\n".join(lines), "--stratify", "y") == 0
    written = (tmp_path / "out.csv").read_text().splitlines()
    assert [written[0][:-5]] + [line[:-2] for line in written[1:]] == lines
    assert capsys.readouterr().out.split()[:12] == ["fold", "rows", "y=a", "y=b", *"0211", *"1211"]


@pytest.mark.parametrize(("cells", "values"), [(["0,5", "1,25"], [0.5, 1.25]), (["8,20", "3"], ["8,20", "3"])])
def test_commas_between_tabs_keep_their_meaning(folds, cells, values):
    assert folds("id\tx\n1\t{}\n2\t{}\n".format(*cells)) == 0
    assert read_table("out.csv")["x"].tolist() == values


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "xlsx"])
def test_another_format_gets_numbers_and_keeps_ids(folds, suffix):
    assert folds("id,x,n\n007,0.50,1\n8,2,2\n", out=f"a.{suffix}") == 0
    assert main(["folds", f"a.{suffix}", "-o", "b.csv", "--k", "2"]) == 0
    for name in (f"a.{suffix}", "b.csv"):
        assert read_table(name, "id").drop(columns="fold").to_numpy().tolist() == [["007", 0.5, 1], ["8", 2, 2]]


def test_time_folds_from_day_first_dates(folds, capsys):
    table = "id,day,Fold\n1,01/03/2024,\n2,02/01/2024,\n3,01/02/2024,\n"
    assert folds(table, "--time", "day") == 2
    assert folds(table, "--time", "day", "--date-order", "dmy") == 0
    assert read_table("out.csv")["fold"].tolist() == [1, -1, 0]
    assert "forward" in capsys.readouterr().out


def test_a_table_never_loses_its_own_folds(folds, tmp_path):
    table = "id,fold\n1,5\n2,6\n"
    assert folds(table, out="in.csv") == 2
    assert (tmp_path / "in.csv").read_text() == table


def test_the_balance_of_several_yes_or_no_columns_counts_the_yes():
    df = pd.DataFrame({"fold": [0, 0, 1, 1], "a": [True, False, False, False], "b": [0, 1, 1, 1]})
    assert balance(df, stratify=["a", "b"]).to_dict("list") == {"rows": [2, 2], "a=1": [1, 0], "b=1": [1, 2]}
