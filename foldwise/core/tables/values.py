"""What holds for the values of every format: ids as spelled, folds as integers, no saved index and no totals."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables.layout import INDEX

# pandas takes these for missing values, but they name classes too: no disorder, North America.
_CLASS_OR_GAP = ("None", "NA", "N/A", "n/a")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt")

_warn_once = cache(warn)  # a run reads its tables several times


@dataclass
class Table:
    """A file's rows, and where they stand in it."""

    path: Path
    df: pd.DataFrame
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    separator: str | None = None  # None if the format has types of its own
    header: Sequence[str] = ()  # the names as a text file or a sheet spells them
    label_cells: dict[str, pa.ChunkedArray] = field(default_factory=dict)  # of the label columns, likewise

    def error(self, row: int, cause: str) -> UsageError:
        return UsageError(f"{self.path}, {self.place(row)}: {cause}")

    def warn(self, row: int, cause: str) -> None:
        _warn_once(str(self.error(row, cause)))


def first_row(mask: pd.Series) -> int:
    return int(mask.idxmax())


def is_text(column: pd.Series) -> bool:
    return column.dtype == object or isinstance(column.dtype, pd.StringDtype)


def is_continuous(column: pd.Series) -> bool:
    """Amounts, not classes: many different numbers, not all of them whole."""
    if column.dtype.kind != "f" or column.nunique() <= 20:
        return False
    return bool((column.dropna() % 1 != 0).any())


def cell_text(cell: Any) -> str:
    """A typed format's cell as a text file would have it."""
    if isinstance(cell, list | dict | np.ndarray):
        return json.dumps(cell, ensure_ascii=False, default=to_json)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if pd.isna(cell):
        return ""
    if isinstance(cell, datetime) and cell.time() == time() and cell.tzinfo is None:
        return cell.date().isoformat()
    return str(cell)


def to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return cell_text(value)


def column_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "iuf" or pd.api.types.infer_dtype(column) == "string":
        return column.astype(str).where(column.notna(), "")
    return pd.Series([cell_text(cell) for cell in column], index=column.index, dtype=str)


def cast_cells(cells: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Raises ArrowInvalid. pyarrow is slow to fail on many cells, so the first ones are tried by themselves."""
    cells[:100].cast(kind)
    return cells.cast(kind)


def plain_integers(cells: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """The texts as int64, if that loses nothing of their spelling, as it would of 007 or +7."""
    try:
        integers = cast_cells(cells, pa.int64())
    except pa.ArrowInvalid:
        return None
    if not integers.cast(cells.type).equals(cells):
        return None
    return integers.to_numpy()


def as_ids(column: pd.Series) -> pd.Series:
    """int64 if that loses nothing of the spelling, else strings."""
    if column.dtype == "int64":
        return column
    texts = column_text(column)
    integers = plain_integers(pa.array(texts, pa.large_string()))
    if integers is None:
        return texts
    return pd.Series(integers, column.index, copy=True)


def tidy_names(table: Table, exact: Collection[str]) -> None:
    """Strip the names, and spell `fold` in lower case."""
    names = []
    for column in table.df.columns:
        name = str(column).strip()
        if name.lower() == "fold" and name not in exact:
            name = "fold"
        names.append(name)
    doubled = table.df.columns[pd.Index(names).duplicated(keep=False)]
    if len(doubled):
        listed = first_few(map(repr, doubled))
        raise UsageError(f"{table.path} has columns that cannot be told apart: {listed}. Rename one.")
    table.df.columns = names


def drop_saved_index(df: pd.DataFrame) -> None:
    if INDEX not in df or df.shape[1] == 1:
        return
    if as_ids(df[INDEX]).dtype == "int64" or df[INDEX].eq("").all():
        del df[INDEX]


def convert_folds(table: Table) -> None:
    """Make the fold column int64, or name the cell that is no fold."""
    column = table.df["fold"]
    folds = column
    if column.dtype not in ("int64", "float64"):
        folds = pd.to_numeric(column_text(column).str.replace(r",0$", "", regex=True), errors="coerce")
    wrong = ~folds.between(-1, 2**31)
    if folds.dtype != "int64":
        wrong |= folds != folds.round()
    if wrong.any():
        row = first_row(wrong)
        found = cell_text(column[row])
        shown = repr(found) if found else "missing"
        raise table.error(
            row, f"the fold is {shown}. Folds are whole numbers from 0, or -1 for rows that are only trained on."
        )
    if column.dtype != "int64":
        table.df["fold"] = folds.astype("int64")


def restore_labels(table: Table, name: str, cells: pa.ChunkedArray) -> None:
    """In a column of words, put back the classes that were read as missing. `cells` are as the file has them."""
    column = table.df[name]
    if pd.api.types.infer_dtype(column) != "string" or not column.hasnans:
        return
    spelled = cells.to_pandas()
    is_class = spelled.isin(_CLASS_OR_GAP)
    if is_class.any():
        table.df[name] = column.mask(is_class, spelled)
        row = first_row(is_class)
        table.warn(row, f"{spelled[row]!r} in {name} is taken as a class. If the label is missing, empty the cell.")


def refuse_totals(table: Table) -> None:
    """A spreadsheet's last row of sums would be trained on, or submitted."""
    df = table.df
    if len(df) < 3 or not _TOTAL.fullmatch(str(df.iat[-1, 0]).strip().lower()):
        return
    for name in df.columns[1:]:
        numbers = pd.to_numeric(column_text(df[name]), errors="coerce")
        above = numbers.iloc[:-1]
        if np.count_nonzero(above.fillna(0)) > 1 and np.isclose(above.sum(), numbers.iloc[-1]):
            raise table.error(len(df) - 1, "this is a row of totals, not of data. Remove it.")
