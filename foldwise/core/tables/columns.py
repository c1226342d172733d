"""What holds for the columns of every format: ids as spelled, folds as integers, and no saved index."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables.layout import INDEX

PLAIN_INT = re.compile(r"0|-?[1-9][0-9]{0,18}")
# pandas takes these for missing values, but they name classes too: no disorder, North America.
_CLASS_OR_GAP = ("None", "NA", "N/A", "n/a")

_warn_once = cache(warn)  # a run reads its table several times


@dataclass
class Table:
    """A file's rows, while the file is open."""

    path: Path
    df: pd.DataFrame
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    separator: str = ","
    is_text: bool = False  # the file has no types of its own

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
    return column.dtype.kind == "f" and column.nunique() > 20 and bool((column.dropna() % 1 != 0).any())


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
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else cell_text(value)


def column_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "iuf" or pd.api.types.infer_dtype(column) == "string":
        return column.astype(str).where(column.notna(), "")
    return pd.Series([cell_text(cell) for cell in column], index=column.index, dtype=str)


def as_ids(column: pd.Series) -> pd.Series:
    """int64 if that loses nothing of the spelling, else strings."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "i":
        return column.astype("int64")
    if not all(map(PLAIN_INT.fullmatch, map(str, column))):
        return column
    try:
        return column.astype("int64")
    except OverflowError:
        return column


def tidy_names(table: Table, exact: Collection[str]) -> None:
    df = table.df
    names = [str(name).strip() for name in df.columns]
    names = ["fold" if name.lower() == "fold" and name not in exact else name for name in names]
    if len(set(names)) < len(names):
        doubled = (repr(old) for old, new in zip(df.columns, names, strict=True) if names.count(new) > 1)
        raise UsageError(f"{table.path} has columns that cannot be told apart: {first_few(doubled)}. Rename one.")
    df.columns = names
    unnamed = INDEX in names and INDEX not in exact and len(names) > 1
    if unnamed and (as_ids(df[INDEX]).dtype == "int64" or df[INDEX].eq("").all()):
        del df[INDEX]


def are_folds(column: pd.Series) -> bool:
    return column.dtype == "int64" and column.min() >= -1 and column.max() <= 2**31


def as_folds(table: Table) -> pd.Series:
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
        raise table.error(
            row,
            f"the fold is {repr(found) if found else 'missing'}. "
            "Folds are whole numbers from 0, or -1 for rows that are only trained on.",
        )
    return folds.astype("int64")


def restore_labels(table: Table, spelled: pd.Series) -> None:
    """Put back the classes that were read as missing. `spelled` is that column as the file has it."""
    name, named = spelled.name, spelled.isin(_CLASS_OR_GAP)
    if named.any():
        table.df[name] = table.df[name].mask(named, spelled)
        row = first_row(named)
        table.warn(row, f"{spelled[row]!r} in {name} is taken as a class. If the label is missing, empty the cell.")


def refuse_totals(table: Table) -> None:
    """A spreadsheet's last row of sums would be trained on, or submitted."""
    df = table.df
    if len(df) < 3 or not re.fullmatch(r"(grand )?totals?:?|sum|summe|gesamt", str(df.iat[-1, 0]).strip().lower()):
        return
    for name in df.columns[1:]:
        numbers = pd.to_numeric(column_text(df[name]), errors="coerce")
        above = numbers.iloc[:-1]
        if np.count_nonzero(above.fillna(0)) > 1 and np.isclose(above.sum(), numbers.iloc[-1]):
            raise table.error(len(df) - 1, "this is a row of totals, not of data. Remove it.")
