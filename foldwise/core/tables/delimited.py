"""CSV and TSV. A regular file goes straight to pandas; any other is first checked and rewritten, row by row."""

import csv
import io
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import pandas as pd

from foldwise.core.errors import UsageError
from foldwise.core.tables.columns import PLAIN_INT, Table
from foldwise.core.tables.layout import Layout, QuoteError, Record, column_names, find_layout, head, records, rows
from foldwise.core.tables.numbers import read_local_numbers
from foldwise.core.tables.source import Source
from foldwise.core.tables.survey import digits, survey

# Before 3.1, pandas' exact float parser is much slower than its usual one, which keeps 12 digits or more.
EXACT_FLOATS_UP_TO_BYTES = 16 * 2**20
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))

# pandas' own list. It must be given by column, for an id `NA` to stay what it is.
MISSING = [
    *("", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"),
    *("NaN", "-NaN", "nan", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
]


def read_delimited(source: Source, exact: Collection[str], as_text: bool) -> Table:
    layout = find_layout(source)
    read = partial(_read, source, exact=exact, as_text=as_text)
    try:
        return read(layout)
    except QuoteError:
        if layout.separator == "\t":  # many programs write TSV without any quoting
            with suppress(UsageError):
                return read(replace(layout, quoted=False))
        raise


def _read(source: Source, layout: Layout, exact: Collection[str], as_text: bool) -> Table:
    df = _read_regular(source, layout, exact, as_text)
    return table_of(source.path, partial(records, source, layout), layout.separator, exact, as_text, df)


def table_of(
    path: Path,
    lines: Callable[[], Iterator[Record]],
    separator: str,
    exact: Collection[str],
    as_text: bool,
    df: pd.DataFrame | None = None,
) -> Table:
    """The table in `lines`, which starts at its header. `df` is its rows, if they are parsed already."""
    if df is None:
        df = read_records(path, lines(), exact, as_text)
    table = Table(path, df, partial(_line_of_row, path, lines), separator, is_text=True)
    if not as_text:
        read_local_numbers(table, exact, lambda names: read_records(path, lines(), names, as_text=False))
    return table


def _line_of_row(path: Path, lines: Callable[[], Iterator[Record]], row: int) -> str:
    body = lines()
    return f"line {next(islice(rows(path, next(body), body), row, None))[0]}"


def read_records(path: Path, lines: Iterable[Record], exact: Collection[str], as_text: bool) -> pd.DataFrame:
    """A header and its rows, with the types that pandas would infer from a clean file."""
    body = iter(lines)
    header = next(body)
    names = [name for name in column_names(path, header) if name]
    with io.TextIOWrapper(TemporaryFile(), encoding="utf-8", newline="") as clean:
        writer = csv.writer(clean)
        writer.writerow(range(len(names)))
        writer.writerows(cells for _, cells in rows(path, header, body))
        clean.flush()
        return _parse(clean.buffer, ",", names, names if as_text else exact)


def _read_regular(source: Source, layout: Layout, exact: Collection[str], as_text: bool) -> pd.DataFrame | None:
    if layout != Layout(layout.separator):
        return None
    header, *top = head(source, layout)
    names = column_names(source.path, header)
    if not top or top[0][0] != 2 or "" in names or any(len(cells) != len(names) for _, cells in (header, *top)):
        return None
    # Making millions of strings is slow, so ids that start out as plain integers are read as such, and then checked.
    hopeful = {
        at: name
        for at, name in enumerate(names)
        if name in exact and not as_text and all(PLAIN_INT.fullmatch(cells[at]) for _, cells in top)
    }
    texts = set(names if as_text else exact) - set(hopeful.values())
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        on_disk = getattr(source.file, "name", None) == str(
            source.path
        )  # else it is unpacked or recoded, and has no name to open again
        file = stack.enter_context(source.path.open("rb")) if on_disk else source.file
        surveyed = pool.submit(survey, file, layout.separator, len(names), list(hopeful))
        if not on_disk and surveyed.result() is None:
            return None
        try:
            df = _parse(source.file, layout.separator, names, texts)
        except (pd.errors.ParserError, pd.errors.ParserWarning):
            return None
    found = surveyed.result()
    if found is None or len(df) != found.rows:
        return None
    for at, name in hopeful.items():
        if df[name].dtype != "int64" or digits(df[name].to_numpy()) != found.column_bytes[at]:
            df[name] = _parse(source.file, layout.separator, names, [name], usecols=[name])[name]
    return df


def _parse(file: IO[bytes], separator: str, names: list[str], texts: Collection[str], **options: Any) -> pd.DataFrame:
    texts = set(texts)
    if _PANDAS < (3, 1) and file.seek(0, io.SEEK_END) <= EXACT_FLOATS_UP_TO_BYTES:
        options["float_precision"] = "round_trip"
    read = partial(
        pd.read_csv,
        file,
        sep=separator,
        header=0,
        names=names,
        index_col=False,
        dtype={name: str for name in names if name in texts},
        keep_default_na=False,
        na_values={name: MISSING for name in names if name not in texts},
        **options,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        try:
            file.seek(0)
            return read()
        except pd.errors.DtypeWarning:  # a column would hold numbers from one chunk and strings from another
            file.seek(0)
            return read(low_memory=False)
