"""Times in any common spelling, as values that sort in the order of time."""

import re
import warnings

import pandas as pd

from foldwise.core.errors import UsageError
from foldwise.core.tables.columns import column_text

DATE_ORDERS = ("dmy", "mdy", "ymd")

_THREE_NUMBERS = re.compile(r"(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?!\d)(.*)")
# Without this, "May" or "10:30" would be completed from today's date.
_NAMES_A_YEAR = re.compile(r"\d{4}|\d{1,2}[ -][A-Za-z]{3,}[ -]\d{2}")


def parse_times(series: pd.Series, date_order: str | None = None) -> pd.Series:
    """Numbers (years, day counts) stay numbers; dates become UTC timestamps, those without a zone taken as UTC.

    Whether 01/02/2024 has its day or its month first is decided by the whole column, or else by `date_order`.
    """
    if date_order not in (None, *DATE_ORDERS):
        raise UsageError(f"The date order must be one of {', '.join(DATE_ORDERS)}, not {date_order!r}.")
    missing = series.isna() if series.dtype.kind in "iufMm" else column_text(series).str.strip() == ""
    if missing.any():
        raise UsageError(f"{series.name} has no time in row {missing.argmax() + 1}.")
    if series.dtype.kind in "iufm":
        return series
    if series.dtype.kind == "M":
        return pd.to_datetime(series, utc=True)

    codes, distinct = pd.factorize(column_text(series).str.strip())
    texts = pd.Series(distinct)
    times = pd.to_numeric(texts, errors="coerce")
    if times.isna().any():
        readings = {order: _read(texts, order) for order in ([date_order] if date_order else _likely_orders(texts))}
        times = min(readings.values(), key=lambda reading: reading.isna().sum())
        if times.isna().any():
            at = times.isna().argmax()
            raise UsageError(
                f"{series.name} has {texts[at]!r} in row {(codes == at).argmax() + 1}, which is not a date like the "
                "others. Write dates as 2024-01-31."
            )
        whole = {order: reading for order, reading in readings.items() if reading.notna().all()}
        for reading in whole.values():
            if (differs := reading != times).any():
                at = differs.argmax()
                raise UsageError(
                    f"{series.name} has {texts[at]!r} in row {(codes == at).argmax() + 1}, which may be "
                    f"{times[at]:%d %B %Y} or {reading[at]:%d %B %Y}. Say which with --date-order {' or '.join(whole)}."
                )
    return times.take(codes).set_axis(series.index).rename(series.name)


def _likely_orders(texts: pd.Series) -> tuple[str, ...]:
    found = [match for text in texts if (match := _THREE_NUMBERS.match(text))]
    if all(match[2] == "." and len(match[4]) == 4 for match in found):  # 01.02.2024 is nowhere month-first
        return ("dmy",)
    return DATE_ORDERS


def _read(texts: pd.Series, order: str) -> pd.Series:
    texts = texts.map(lambda text: _year_first(text, order))
    times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    if times.notna().all():
        return times
    # The lenient parser would mend 2024-31-01 by swapping month and day.
    texts = texts.where(texts.map(_NAMES_A_YEAR.search).notna() & ~texts.str.match(r"\d{4}\D(1[3-9]|[2-9]\d)\D"))
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(texts, format="mixed", utc=True, errors="coerce")


def _year_first(text: str, order: str) -> str:
    match = _THREE_NUMBERS.match(text)
    if not match:
        return text
    parts = dict(zip(order, map(int, match.group(1, 3, 4)), strict=True))
    year = parts["y"] + (0 if parts["y"] > 99 else 2000 if parts["y"] < 69 else 1900)
    return f"{year}-{parts['m']:02}-{parts['d']:02}{match[5]}" if parts["d"] <= 31 else ""
