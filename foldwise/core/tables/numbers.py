"""Numbers as other countries write them: 1.234,5 and 1 234,5. What could be a list of labels, such as 1,2, stays."""

import re
from collections.abc import Callable, Collection

import pandas as pd

from foldwise.core.tables.columns import Table, first_row, is_text

_SIGN, _EXPONENT, _GAP = "[-+\u2212]?", r"(?:[eE][-+]?\d+)?", "\u00a0\u202f'\u2019"
_WITH_COMMA = rf"{_SIGN}(?:\d+|[1-9]\d{{0,2}}(?:[. {_GAP}]\d{{3}})+)(?:,\d+)?{_EXPONENT}"
_WITH_POINT = rf"{_SIGN}(?:\d+|[1-9]\d{{0,2}}(?:[,{_GAP}]\d{{3}})+)(?:\.\d+)?{_EXPONENT}"
_ACCOUNTING = r"\(\d[\d.,]*\)|\d[\d.,]*-"  # negative amounts, or else tuples and open ranges
_SAMPLE = 200


def read_local_numbers(table: Table, exact: Collection[str], reread: Callable[[list[str]], pd.DataFrame]) -> None:
    """Turn columns of such numbers into numbers. `reread` gives the table again, with some columns as text."""
    df = table.df
    texts = {
        name: cells for name in df if name not in (*exact, "fold") and (cells := _numeric_text(df[name])) is not None
    }
    commas = {
        name: cells
        for name, cells in texts.items()
        if table.separator in ";\t" and _all(cells, _WITH_COMMA) and cells.str.contains(",").any()
    }
    if table.separator == "\t":  # where lists of labels need no quotes, and are common
        commas = {name: cells for name, cells in commas.items() if cells.str.contains(",").mean() > 0.5}
    if commas:
        floats = [name for name in df if df[name].dtype.kind == "f" and name not in exact]
        spelled = reread(floats) if floats else df
        pointed = {name: spelled[name][df[name].notna()].str.strip() for name in floats}
        uses_points = any(not _all(cells, _WITH_COMMA) for cells in pointed.values())
        _refuse_thousands(table, commas, uses_points)
        others = {name: cells for name, cells in (texts | pointed).items() if _all(cells, _WITH_COMMA)}
        for name, cells in (commas if uses_points else others).items():
            df[name] = _to_numbers(cells, thousands=". ").reindex(df.index)
    for name, cells in texts.items():
        if not is_text(df[name]):
            continue
        if _all(cells, _WITH_POINT) and cells.str.contains(f"[.\u2212{_GAP}]").any():
            df[name] = _to_numbers(cells, thousands=",").reindex(df.index)
        elif _all(cells, _WITH_POINT) and cells.str.contains(",").any():
            row = first_row(cells.str.contains(","))
            table.warn(row, f"{cells[row]!r} may be a number or a list, so {name} is read as text.")
        else:
            _warn_of_strays(table, name, cells)


def _numeric_text(column: pd.Series) -> pd.Series | None:
    """The filled cells of a text column, if most of the first ones look like numbers."""
    if not is_text(column):
        return None
    first = column.head(_SAMPLE).dropna()
    first = first if len(first) else column.dropna().head(_SAMPLE)
    numbers = sum(bool(re.fullmatch(f"{_WITH_COMMA}|{_WITH_POINT}|{_ACCOUNTING}", str(cell).strip())) for cell in first)
    return column.dropna().astype(str).str.strip() if numbers > len(first) / 2 else None


def _all(cells: pd.Series, pattern: str) -> bool:
    return all(map(re.compile(pattern, re.ASCII).fullmatch, cells))


def _refuse_thousands(table: Table, commas: dict[str, pd.Series], uses_points: bool) -> None:
    """1,234 is a fraction between semicolons, or if another number shows it. Otherwise nobody can tell."""
    unclear = all(_all(cells, _WITH_POINT) for cells in commas.values())
    if unclear and (uses_points or table.separator == "\t"):
        name, cells = next(iter(commas.items()))
        row = first_row(cells.str.contains(","))
        raise table.error(
            row, f"{cells[row]!r} in {name} may have a decimal or a thousands comma. Save it without the comma."
        )


def _to_numbers(cells: pd.Series, thousands: str) -> pd.Series:
    plain = cells.str.translate(str.maketrans({",": ".", "\u2212": "-"} | dict.fromkeys(thousands + _GAP)))
    return plain.astype("int64" if _all(plain, r"[-+]?\d{1,18}") else "float64")


def _warn_of_strays(table: Table, name: str, cells: pd.Series) -> None:
    strays = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").isna()
    few = strays.sum() <= max(1, len(cells) // 100)
    if strays.any() and not strays.all() and (few or _all(cells[strays], _ACCOUNTING)):
        row = first_row(strays)
        table.warn(row, f"{cells[row][:40]!r} is not a number, so all of {name} is read as text.")
