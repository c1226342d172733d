"""The formats whose cells have types: Parquet, Feather, JSON Lines and xlsx."""

import json
import warnings
from collections.abc import Collection
from contextlib import closing

import pandas as pd

from foldwise.core.errors import UsageError, first_few, import_extra
from foldwise.core.tables.columns import Table, cell_text
from foldwise.core.tables.delimited import table_of
from foldwise.core.tables.encoding import text_of
from foldwise.core.tables.layout import HEAD_RECORDS, Record, extent, find_header
from foldwise.core.tables.source import Source

MAX_SHEET_CELLS = 50_000_000


def read_arrow(source: Source, exact: Collection[str], verbatim: bool) -> Table:
    arrow = import_extra("pyarrow", "tables")
    reader = import_extra(f"pyarrow.{source.format}", "tables")
    try:
        stored = (
            reader.ParquetFile(source.file).read() if source.format == "parquet" else reader.read_table(source.file)
        )
        df = stored.to_pandas()
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{source.path} is damaged, or is not a {source.format} file: {error}") from None
    df = df.reset_index(drop=all(name is None or name in df.columns for name in df.index.names))
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        if (verbatim or name in exact) and name in df and column.null_count and arrow.types.is_integer(column.type):
            df[name] = pd.array(column.to_pylist())  # as floats, long integers would be rounded
    return Table(source.path, df)


def read_json_lines(source: Source, exact: Collection[str], as_text: bool, verbatim: bool) -> Table:
    objects, lines = [], []
    with text_of(source) as text:
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            try:
                found = json.loads(line)
            except (ValueError, RecursionError) as error:
                found = getattr(error, "msg", error)
                raise UsageError(f"{source.path}, line {number}: not a whole JSON object ({found}).") from None
            if not isinstance(found, dict):
                raise UsageError(f"{source.path}, line {number}: JSON Lines needs one object, {{...}}, a line.")
            if floats := [name for name in (found if as_text else exact) if isinstance(found.get(name), float)]:
                spelled = json.loads(line, parse_float=str)
                found |= {name: spelled[name] for name in floats}
            objects.append(found)
            lines.append(number)
    names = dict.fromkeys(name for found in objects for name in found)
    columns = {
        name: pd.Series([found.get(name) for found in objects], dtype=object if verbatim or name in exact else None)
        for name in names
    }
    return Table(source.path, pd.DataFrame(columns), lambda row: f"line {lines[row]}")


def read_workbook(source: Source, exact: Collection[str], as_text: bool) -> Table:
    sheets = _filled_sheets(source)
    tables = {name: sheet for name, sheet in sheets.items() if sum(extent(cells) > 1 for _, cells in sheet) > 1}
    sheets = tables or sheets  # a sheet of notes may stand beside the table
    if len(sheets) != 1:
        names = f"has several sheets ({first_few(sheets)}). Save the one that you mean by itself"
        raise UsageError(f"{source.path} {names if sheets else 'is empty'}.")
    (sheet,) = sheets.values()
    header = find_header(sheet[:HEAD_RECORDS]) or next(record for record in sheet if extent(record[1]))
    lines = sheet[header[0] - 1 :]
    return table_of(source.path, lambda: iter(lines), "\t", exact, as_text)  # as with tabs, commas need no quotes


def _filled_sheets(source: Source) -> dict[str, list[Record]]:
    openpyxl = import_extra("openpyxl", "tables")
    sheets = {}
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which hold no data
            closing(openpyxl.load_workbook(source.file, read_only=True, data_only=True)) as book,
        ):
            for sheet in book.worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()  # some programs write wrong ones
                found, width = [], 1
                for row in sheet.iter_rows(values_only=True):
                    found.append(["" if cell is None else cell_text(cell) for cell in row])
                    width = max(width, len(row))
                    if len(found) * width > MAX_SHEET_CELLS:
                        raise UsageError(f"{source.path} spans more than {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
                if any(map(extent, found)):
                    sheets[sheet.title] = [(at, row + [""] * (width - len(row))) for at, row in enumerate(found, 1)]
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise UsageError(f"{source.path} is damaged, or is not an xlsx file: {error}") from None
    return sheets
