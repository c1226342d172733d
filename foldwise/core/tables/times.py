"""Times in any common spelling, as values that sort in the order of time."""

import re
import warnings

import pandas as pd

from foldwise.core.errors import UsageError
from foldwise.core.tables.values import column_text

DATE_ORDERS = ("dmy", "mdy", "ymd")

_THREE_NUMBERS = re.compile(r"(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?!\d)(.*)")
# Without this, "May" or "10:30" would be completed from today's date.
_NAMES_A_YEAR = re.compile(r"\d{4}|\d{1,2}[ -][A-Za-z]{3,}[ -]\d{2}")
# The lenient parser would fix 2024-31-01 by swapping month and day.
_MONTH_PAST_12 = r"\d{4}\D(1[3-9]|[2-9]\d)\D"


def parse_times(series: pd.Series, date_order: str | None = None) -> pd.Series:
    """Numbers (years, day counts) stay numbers; dates become UTC timestamps, those without a zone taken as UTC.

    Whether 01/02/2024 has its day or its month first is decided by the whole column, or else by `date_order`.
    """
    if date_order not in (None, *DATE_ORDERS):
        raise UsageError(f"The date order must be one of {', '.join(DATE_ORDERS)}, not {date_order!r}.")
    if series.dtype.kind in "iufMm":
        _refuse_missing(series.isna())
        if series.dtype.kind == "M":
            return pd.to_datetime(series, utc=True)
        return series

    cells = column_text(series).str.strip().rename(series.name)
    _refuse_missing(cells == "")
    codes, distinct = pd.factorize(cells)
    texts = pd.Series(distinct)
    times = pd.to_numeric(texts, errors="coerce")
    if times.isna().any():
        times = _parse_dates(cells, texts, date_order)
    return times.take(codes).set_axis(series.index).rename(series.name)


def _refuse_missing(missing: pd.Series) -> None:
    if missing.any():
        raise UsageError(f"{missing.name} has no time in row {missing.argmax() + 1}.")


def _parse_dates(cells: pd.Series, texts: pd.Series, date_order: str | None) -> pd.Series:
    """`texts` are the different `cells`. Every order that reads them all must give the same times."""
    orders = (date_order,) if date_order else _likely_orders(texts)
    readings = {order: _read(texts, order) for order in orders}
    times = min(readings.values(), key=lambda reading: reading.isna().sum())
    if times.isna().any():
        cell = _describe(cells, texts[times.isna().argmax()])
        raise UsageError(f"{cell}, which is not a date like the others. Write dates as 2024-01-31.")
    whole = {order: reading for order, reading in readings.items() if reading.notna().all()}
    for reading in whole.values():
        differs = reading != times
        if differs.any():
            at = differs.argmax()
            raise UsageError(
                f"{_describe(cells, texts[at])}, which may be {times[at]:%d %B %Y} or {reading[at]:%d %B %Y}. "
                f"Say which with --date-order {' or '.join(whole)}."
            )
    return times


def _describe(cells: pd.Series, text: str) -> str:
    return f"{cells.name} has {text!r} in row {(cells == text).argmax() + 1}"


def _likely_orders(texts: pd.Series) -> tuple[str, ...]:
    matches = filter(None, map(_THREE_NUMBERS.match, texts))
    if all(match[2] == "." and len(match[4]) == 4 for match in matches):  # 01.02.2024 is nowhere month-first
        return ("dmy",)
    return DATE_ORDERS


def _read(texts: pd.Series, order: str) -> pd.Series:
    texts = texts.map(lambda text: _year_first(text, order))
    times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    if times.notna().all():
        return times
    names_a_year = texts.map(_NAMES_A_YEAR.search).notna()
    texts = texts.where(names_a_year & ~texts.str.match(_MONTH_PAST_12))
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(texts, format="mixed", utc=True, errors="coerce")


def _year_first(text: str, order: str) -> str:
    match = _THREE_NUMBERS.match(text)
    if not match:
        return text
    parts = dict(zip(order, map(int, match.group(1, 3, 4)), strict=True))
    if parts["d"] > 31:
        return ""
    year = parts["y"]
    if year < 69:
        year += 2000
    elif year < 100:
        year += 1900
    return f"{year}-{parts['m']:02}-{parts['d']:02}{match[5]}"
