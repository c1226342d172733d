"""Copy a table with new columns, leaving its other cells as they are."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from foldwise.core.tables.columns import cell_text, column_text
from foldwise.core.tables.read import load_table
from foldwise.core.tables.write import writable_format, write_table


def copy_table(source: str | Path, target: str | Path, columns: Mapping[str, np.ndarray]) -> None:
    to_text = writable_format(Path(target)) in ("csv", "tsv")
    with load_table(source, verbatim=True) as table:
        df = table.df
    separator = ","
    if not table.is_text:
        if to_text:
            df = df.apply(lambda column: column.map(cell_text) if column.dtype == object else column)
    elif not to_text:
        inferred = _inferred(source)
        df = pd.DataFrame({name: _typed(df[name], inferred[name]) for name in df})
    elif table.separator == ";" or (table.separator == "\t" and _has_decimal_commas(df, _inferred(source))):
        separator = table.separator  # between commas, 0,5 would no longer be a number
    write_table(df.assign(**columns), target, separator=separator)


def _inferred(source: str | Path) -> pd.DataFrame:
    with load_table(source) as table:
        return table.df


def _has_decimal_commas(text: pd.DataFrame, inferred: pd.DataFrame) -> bool:
    return any(text[name].str.contains(",").any() for name in inferred.select_dtypes("number"))


def _typed(text: pd.Series, inferred: pd.Series) -> pd.Series:
    """The inferred values, unless they would change what may be an id, such as 007 or 1e3."""
    if inferred.dtype.kind == "b" or (inferred.dtype.kind == "f" and text.str.contains("[.,]").any()):
        return inferred
    if inferred.dtype.kind in "if":
        filled = text[text != ""]
        if filled.str.fullmatch(r"0|-?[1-9]\d{0,14}").all() or column_text(inferred).equals(text):
            return inferred
    return text.where(text != "", None)
