"""Cells as 64-bit hashes that are the same in every table format. Stored records depend on these values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.config.options import as_list
from foldwise.core.tables import column_text
from foldwise.predictions.keys import Key

EMPTY = 0  # the hash of an empty cell
_SAMPLED_ROWS = 1000
_MOST_DIGITS = 18  # that fit an int64
_WHOLE_IN_FLOAT32 = 2.0**24
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NUMBERS_AS_OBJECTS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal")


def hash_keys(column: pd.Series) -> np.ndarray:
    """Ids or groups. 7 and "7" are one key, and "007" is another."""
    if column.dtype.kind == "f" and (column.dropna() % 1 != 0).any():
        column = column_text(column)
    return _hash_column(column, may_hold_numerals=True)


def hash_ids(table: pd.DataFrame, id_col: Key) -> np.ndarray:
    """Each row's key. Several columns may be listed in any order, and are an empty key only if all are empty."""
    columns = [hash_keys(table[name]) for name in sorted(as_list(id_col))]
    if len(columns) == 1:
        return columns[0]
    return combined(columns)


def hash_values(column: pd.Series) -> np.ndarray:
    """Any other cells, in 32 bits. 1, 1.0 and True are one value, and a fraction counts as its float32."""
    has_numerals = bool(column_text(sample_of(column)).str.isdecimal().any())
    return _hash_column(column, has_numerals).astype(np.uint32)


def combined(columns: list[np.ndarray]) -> np.ndarray:
    """One hash for each row of these columns."""
    total = np.zeros(len(columns[0]), dtype=np.uint64)
    for column in columns:
        total ^= column
        total *= _MULTIPLIER
        total ^= total >> np.uint64(32)
    return total


def is_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """By a hash table of the shorter one, where NumPy's `isin` would sort."""
    if len(others) > len(hashes):
        others = others[pd.Series(others).isin(hashes)]
    return pd.Series(hashes).isin(others).to_numpy()


def sample_of(column: pd.Series) -> pd.Series:
    """Cells from all over the column, in their order."""
    return column.iloc[:: max(1, len(column) // _SAMPLED_ROWS)]


def _hash_column(column: pd.Series, may_hold_numerals: bool) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        by_code = _hash_column(pd.Series(column.cat.categories), may_hold_numerals)
        return np.append(by_code, np.uint64(EMPTY))[column.cat.codes]  # an empty cell's code is -1
    is_empty = column.isna().to_numpy()
    if column.dtype.kind in "iub":
        hashes = _hash_integers(column.to_numpy(np.int64, na_value=0))
    elif column.dtype.kind == "f" or pd.api.types.infer_dtype(column) in _NUMBERS_AS_OBJECTS:
        hashes = _hash_floats(column.to_numpy(np.float64, na_value=0))
    else:
        hashes = _hash_texts(_as_texts(column), may_hold_numerals)
    hashes[is_empty] = EMPTY
    return hashes


def _hash_integers(integers: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(integers.view(np.uint64) ^ _MULTIPLIER)  # or 0 would hash as EMPTY


def _hash_floats(numbers: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        singles = numbers.astype(np.float32)
        is_large = np.abs(numbers) >= _WHOLE_IN_FLOAT32
        is_whole = (singles == np.rint(singles)) & (np.abs(numbers) < 2.0**63)
        integers = np.where(is_large, numbers, singles).astype(np.int64)
    fractions = singles.view(np.int32).astype(np.int64) << 32  # far from the whole numbers that tables hold
    return _hash_integers(np.where(is_whole, integers, fractions))


def _as_texts(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "M":
        times = column.dt.tz_localize(None)
        kind = pa.timestamp("s")
        if (times.isna() | (times == times.dt.normalize())).all():
            kind = pa.date32()
        return pa.array(times).cast(kind, safe=False).cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
    if pd.api.types.infer_dtype(column) != "string":
        column = column_text(column)
    return column.to_numpy(object, na_value="")


def _hash_texts(texts: np.ndarray, may_hold_numerals: bool) -> np.ndarray:
    hashes = pd.util.hash_array(texts, categorize=False)
    hashes[texts == ""] = EMPTY
    if may_hold_numerals:
        cells = pa.array(texts, pa.large_string())
        is_numeral = pc.match_substring_regex(cells, rf"^(0|-?[1-9]\d{{0,{_MOST_DIGITS - 1}}})$")
        integers = cells.filter(is_numeral).cast(pa.int64())
        hashes[np.asarray(is_numeral)] = _hash_integers(np.asarray(integers))
    return hashes
