import csv
import io
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from pandas.testing import assert_frame_equal

from foldwise.core.errors import UsageError
from foldwise.core.tables import cells, inference, read_table, write_table

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)
texts = st.text('ab7 ,;\t|"\r\né-.', max_size=6)
ids = (
    st.integers(-(2**64), 2**64).map(str) | st.integers(0, 99).map(str) | st.text("0123+-e.NA", min_size=1, max_size=4)
)
rows = st.lists(st.tuples(ids, texts, st.floats(allow_nan=False), st.integers(-1, 4)), min_size=1, max_size=6)
NAMES = ["id", "text", "value", "fold"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def assert_holds(path, rows, encoding=None):
    df = read_table(path, "id", text_cols=["text"], encoding=encoding).astype({"id": str, "text": str})
    assert list(df) == NAMES
    assert list(df.itertuples(index=False, name=None)) == rows


@quick
@given(
    rows,
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [[]], [["Title"], []]]),
    st.sampled_from([[], [[]], [[""] * 4]]),
    st.integers(30, 120),
)
def test_any_dialect_gives_the_rows(folder, rows, separator, end, encoding, quoting, above, below, block):
    lines = []
    for row in [*above, NAMES, *rows, *below]:
        csv.writer(line := io.StringIO(), delimiter=separator, quoting=quoting).writerow(row)
        lines.append(line.getvalue()[:-2] + end)
    (folder / "t.csv").write_bytes("".join(lines).encode(encoding))
    with mock.patch.object(cells, "BLOCK_BYTES", block):
        assert_holds(folder / "t.csv", rows, encoding)


@quick
@given(rows, st.sampled_from(["csv", "tsv", "csv.gz", "zip", "jsonl", "jsonl.xz", "parquet", "feather"]))
def test_what_is_written_is_read_back(folder, rows, suffix):
    write_table(pd.DataFrame(rows, columns=NAMES), folder / f"t.{suffix}")
    assert_holds(folder / f"t.{suffix}", rows)


@quick
@given(st.lists(st.integers(-20, 20).map(str) | st.text("007-+x ", min_size=1, max_size=3), min_size=1, max_size=3))
def test_ids_are_integers_only_if_that_keeps_their_spelling(folder, spelled):
    (folder / "t.csv").write_text("id,a\n" + "".join(f"{each},x\n" for each in spelled))
    found = read_table(folder / "t.csv", "id")["id"]
    assert found.astype(str).tolist() == spelled
    plain = {str(number) for number in range(-99, 1000)}
    assert (found.dtype == "int64") == plain.issuperset(spelled)


SPELLINGS = [
    *("1", "-20", "007", "+7", " 7", "-0", "0x1F", "1_0", str(2**63), "1.0", "0.5", ".5", "1e3", "1e30"),
    *(
        "0.30000000000000004",
        " 0.30000000000000004",
        "inf",
        "-Infinity",
        "NAN",
        "nan",
        "None",
        "",
        " ",
        "NA",
        "x",
        "True",
        "false",
        "2024-01-31",
    ),
]


@settings(quick, max_examples=400)
@given(st.lists(st.sampled_from(SPELLINGS), min_size=1, max_size=3), st.sampled_from(["1", "0.5", "", "True", "x"]))
def test_other_columns_get_the_types_of_pandas(folder, odd, usual):
    """The odd cells come first in one column, and below the rows that are sampled in the other."""
    plain = [usual] * inference.SAMPLE_ROWS
    lines = [f"{at},{a},{b}\n" for at, (a, b) in enumerate(zip(odd + plain, plain + odd, strict=True))]
    (folder / "t.csv").write_text("id,a,b\n" + "".join(lines))
    expected = pd.read_csv(folder / "t.csv", float_precision="round_trip")
    found = read_table(folder / "t.csv", "id")
    assert found.dtypes.equals(expected.dtypes)
    if str(2**63) not in odd:  # beside it, pandas forgets which cells are missing
        assert_frame_equal(found, expected, check_exact=True)


def outcome(path):
    try:
        return read_table(path, as_text=True).to_dict("list")
    except UsageError as error:
        return str(error)


@settings(quick, max_examples=500)
@given(
    st.lists(st.sampled_from(["a,1\n", '"b', 'c"', '"d""\r\n",', ",", "\n", "\r\n", "\r", " ", "e", '""']), max_size=8)
)
def test_all_rows_at_once_are_what_row_by_row_gives(folder, pieces):
    (folder / "t.csv").write_bytes("".join(["id,a\n1,2\n", *pieces]).encode())
    with mock.patch.object(cells, "_split_regular", return_value=None):
        expected = outcome(folder / "t.csv")
    assert outcome(folder / "t.csv") == expected


@settings(quick, max_examples=300)
@given(
    st.sampled_from([b"", b"id,fold\n", b"id;a\n1;", b"\xff\xfe"]),
    st.lists(st.sampled_from([bytes([byte]) for byte in b'a10,,;\t""\n\n\r .\xe9']), max_size=20),
    st.booleans(),
)
def test_any_bytes_give_a_table_or_a_message(folder, start, rest, as_text):
    (folder / "t.csv").write_bytes(start + b"".join(rest))
    try:
        assert len(read_table(folder / "t.csv", "id", as_text=as_text))
    except UsageError as error:
        assert "t.csv" in str(error)
