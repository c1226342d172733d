"""Copy a table with new columns, leaving its other cells as they are."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from foldwise.core.tables.columns import cell_text, column_text, is_text
from foldwise.core.tables.read import load_table
from foldwise.core.tables.write import writable_format, write_table


def copy_table(source: str | Path, target: str | Path, columns: Mapping[str, np.ndarray]) -> None:
    to_text = writable_format(Path(target)) in ("csv", "tsv")
    with load_table(source, verbatim=True) as table:
        df = table.df
    if to_text and not table.is_text:
        df = df.apply(lambda column: column.map(cell_text) if column.dtype == object else column)
    elif table.is_text and not to_text:
        with load_table(source) as inferred:
            df = pd.DataFrame({name: _typed(df[name], inferred.df[name]) for name in df})
    # Between commas, 0,5 would no longer be a number.
    keep = table.separator == ";" or (table.separator == "\t" and _has_decimal_comma(df))
    write_table(df.assign(**columns), target, separator=table.separator if keep else ",")


def _has_decimal_comma(df: pd.DataFrame) -> bool:
    return any(is_text(df[name]) and column_text(df[name]).str.fullmatch(r"-?[\d.]+,\d+").any() for name in df)


def _typed(text: pd.Series, inferred: pd.Series) -> pd.Series:
    """The inferred values, unless they would change what may be an id, such as 007 or 1e3."""
    if inferred.dtype.kind == "b" or (inferred.dtype.kind == "f" and text.str.contains("[.,]").any()):
        return inferred
    if inferred.dtype.kind in "if":
        filled = text[text != ""]
        if filled.str.fullmatch(r"0|-?[1-9]\d{0,14}").all() or column_text(inferred).equals(text):
            return inferred
    return text.where(text != "", None)
