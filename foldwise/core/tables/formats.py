"""JSON Lines and xlsx, whose cells each have a type of their own."""

import json
import re
import warnings
from collections.abc import Collection
from contextlib import closing

import pandas as pd

from foldwise.core.errors import UsageError, first_few, import_extra
from foldwise.core.tables.columns import Table, cell_text
from foldwise.core.tables.delimited import table_of
from foldwise.core.tables.encoding import text_of
from foldwise.core.tables.layout import HEAD_RECORDS, Record, extent, find_header
from foldwise.core.tables.source import Source, check_cells

MAX_SHEET_CELLS = 50_000_000
SHEET_ROWS = 1_048_576

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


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
            if _SURROGATE.search(line) and re.search("[\ud800-\udfff]", json.dumps(found, ensure_ascii=False)):
                raise UsageError(f"{source.path}, line {number}: a text holds half of a character, such as \\ud83d.")
            if floats := [name for name in (found if as_text else exact) if isinstance(found.get(name), float)]:
                spelled = json.loads(line, parse_float=str)
                found |= {name: spelled[name] for name in floats}
            objects.append(found)
            lines.append(number)
    names = dict.fromkeys(name for found in objects for name in found)
    check_cells(source.path, 8 * len(objects) * len(names))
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
    sheets, cells, characters = {}, 0, 0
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
                    characters += sum(map(len, found[-1]))  # a workbook stores a repeated text once
                    check_cells(source.path, characters)
                    if cells + len(found) * width > MAX_SHEET_CELLS or len(found) > SHEET_ROWS:
                        limits = f"{MAX_SHEET_CELLS:,} cells or {SHEET_ROWS:,} rows"
                        raise UsageError(f"{source.path} spans more than {limits}. Save it as CSV.")
                cells += len(found) * width
                if any(map(extent, found)):
                    sheets[sheet.title] = [(at, row + [""] * (width - len(row))) for at, row in enumerate(found, 1)]
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise UsageError(f"{source.path} is damaged, or is not an xlsx file: {error}") from None
    return sheets
