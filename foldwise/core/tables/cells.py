"""Split a CSV, a TSV or a sheet into cells, each the text that it is in the file."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from foldwise.core.errors import UsageError, first_few, import_extra
from foldwise.core.tables.contents import CELLS_LIMIT, Contents
from foldwise.core.tables.layout import (
    HEAD_RECORDS,
    Layout,
    QuoteError,
    Record,
    column_names,
    find_header,
    find_layout,
    long_cells,
    records,
    rows,
)
from foldwise.core.tables.values import cell_text

BLOCK_BYTES = 2**22
MAX_SHEET_CELLS = 50_000_000
SHEET_ROWS = 1_048_576

_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class Cells:
    path: Path
    columns: pa.Table  # of strings
    separator: str
    records: Callable[[], Iterator[Record]]  # from the header on

    def header(self) -> list[str]:
        """The columns' names as they are spelled."""
        with long_cells():
            header = next(self.records())
        return [cell for cell, name in zip(header.cells, column_names(self.path, header), strict=False) if name]

    def place(self, row: int) -> str:
        with long_cells():
            body = self.records()
            header = next(body)
            record = next(islice(rows(self.path, header, body), row, None))
        return f"line {record.line}"


def read_delimited(contents: Contents) -> Cells:
    with long_cells():
        layout = find_layout(contents)
        try:
            return _split(contents, layout)
        except QuoteError:
            if layout.separator == "\t":  # many programs write TSV without any quoting
                with suppress(UsageError):
                    return _split(contents, replace(layout, quoted=False))
            raise


def _split(contents: Contents, layout: Layout) -> Cells:
    columns = _split_regular(contents, layout)
    if columns is None:
        columns = _gather_rows(contents.path, records(contents, layout))
    return Cells(contents.path, columns, layout.separator, partial(records, contents, layout))


def _gather_rows(path: Path, lines: Iterator[Record]) -> pa.Table:
    """Row by row, skipping what is empty and naming the line of what is damaged."""
    header = next(lines)
    names = [name for name in column_names(path, header) if name]
    body = (record.cells for record in rows(path, header, lines))
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    parts = [schema.empty_table()]
    while True:
        batch = list(islice(body, _BATCH_ROWS))
        if not batch:
            return pa.concat_tables(parts)
        parts.append(pa.table(list(zip(*batch, strict=True)), schema=schema))


def _split_regular(contents: Contents, layout: Layout) -> pa.Table | None:
    """All rows at once, by pyarrow. None unless the file is just a header and full rows."""
    if layout != Layout(layout.separator):
        return None
    names = column_names(contents.path, next(records(contents, layout)))
    has_quotes = re.search(b'"', contents.data) is not None
    if "" in names or (has_quotes and not _quotes_close(contents.data, layout.separator)):
        return None
    try:
        # Not read_csv, which fails on a SIGTERM that the run only means to note.
        reader = pyarrow.csv.open_csv(
            pa.BufferReader(contents.data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        columns = reader.read_all().slice(1)
    except pa.ArrowInvalid:  # a short or a long row
        return None
    if _has_empty_row(columns) or (has_quotes and _may_have_lost_a_line_feed(contents.data, columns)):
        return None
    return columns


def _quotes_close(data: pa.Buffer, separator: str) -> bool:
    """pyarrow would join the rows that follow an unclosed quote into one cell."""
    ends = rf"{separator}\r\n"
    cell = rf'("([^"]|"")*"|[^"{ends}][^{ends}]*)?'
    offsets = pa.array([0, data.size], pa.int64()).buffers()[1]
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data])
    return pc.match_substring_regex(whole, rf"^{cell}([{ends}]{cell})*$")[0].as_py()


def _has_empty_row(columns: pa.Table) -> bool:
    empty = pa.scalar(True)
    for column in columns.itercolumns():
        empty = pc.and_(empty, pc.equal(pc.ascii_trim(column, " \t"), ""))
        if not pc.any(empty).as_py():
            return False
    return True


def _may_have_lost_a_line_feed(data: pa.Buffer, columns: pa.Table) -> bool:
    """pyarrow drops the LF of a CRLF that two blocks share, even between quotes."""
    joints = [data[at - 1 : at + 1].to_pybytes() for at in range(BLOCK_BYTES, data.size, BLOCK_BYTES)]
    if b"\r\n" not in joints:
        return False
    return any(pc.any(pc.match_substring(column, "\r")).as_py() for column in columns.itercolumns())


def read_workbook(contents: Contents) -> Cells:
    path = contents.path
    sheets = _filled_sheets(contents)
    tables = {title: sheet for title, sheet in sheets.items() if _is_table(sheet)}
    sheets = tables or sheets  # a sheet of notes may stand beside the table
    if not sheets:
        raise UsageError(f"{path} is empty.")
    if len(sheets) > 1:
        raise UsageError(f"{path} has several sheets ({first_few(sheets)}). Save the one that you mean by itself.")
    (sheet,) = sheets.values()
    header = find_header(sheet[:HEAD_RECORDS]) or next(record for record in sheet if record.extent)
    lines = sheet[header.line - 1 :]
    columns = _gather_rows(path, iter(lines))
    return Cells(path, columns, "\t", lambda: iter(lines))  # as between tabs, commas need no quotes


def _is_table(sheet: list[Record]) -> bool:
    return sum(record.extent > 1 for record in sheet) > 1


def _filled_sheets(contents: Contents) -> dict[str, list[Record]]:
    """By openpyxl, since pandas.read_excel takes no limit of size and turns #DIV/0! into a missing value."""
    openpyxl = import_extra("openpyxl", "tables")
    file = pa.BufferReader(contents.data)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which hold no data
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            sheets = _read_sheets(contents.path, [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"])
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise UsageError(f"{contents.path} is damaged, or is not an xlsx file: {error}") from None
    return {title: sheet for title, sheet in sheets.items() if any(record.extent for record in sheet)}


def _read_sheets(path: Path, worksheets: list[Any]) -> dict[str, list[Record]]:
    sheets = {}
    earlier_cells = 0
    characters = 0  # a workbook stores a repeated text once
    for worksheet in worksheets:
        worksheet.reset_dimensions()  # some programs write wrong ones
        sheet = []
        width = 1
        for line, row in enumerate(worksheet.iter_rows(values_only=True), 1):
            record = Record(line, [cell_text(cell) for cell in row])
            sheet.append(record)
            width = max(width, len(row))
            characters += sum(map(len, record.cells))
            CELLS_LIMIT.check(path, characters)
            if earlier_cells + line * width > MAX_SHEET_CELLS or line > SHEET_ROWS:
                limits = f"{MAX_SHEET_CELLS:,} cells or {SHEET_ROWS:,} rows"
                raise UsageError(f"{path} spans more than {limits}. Save it as CSV.")
        for record in sheet:
            record.cells.extend([""] * (width - len(record.cells)))
        earlier_cells += len(sheet) * width
        sheets[worksheet.title] = sheet
    return sheets
