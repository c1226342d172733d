"""Write a table whole or not at all, in the format that its name says."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Number
from pathlib import Path
from typing import Any

import pandas as pd

from foldwise.core.errors import UsageError, import_extra
from foldwise.core.files import atomic
from foldwise.core.tables.columns import cell_text, to_json
from foldwise.core.tables.formats import SHEET_ROWS
from foldwise.core.tables.source import COMPRESSIONS, format_of

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SHEET_COLUMNS, _CELL_CHARACTERS = 16_384, 32_767


def write_table(df: pd.DataFrame, path: str | Path, *, for_spreadsheet: bool = False, separator: str = ",") -> None:
    """Write without the index. `for_spreadsheet` puts a ' before any text in a CSV or TSV that would be a formula."""
    path = Path(path)
    format = writable_format(path)
    with _told_plainly(path), atomic(path) as partial:
        if format == "xlsx":
            _write_workbook(df, partial, path)
        elif format in ("parquet", "feather"):
            _write_arrow(df.reset_index(drop=True), partial, path, format)
        elif format == "jsonl":
            with _open_text(partial, path) as file:
                for row in _plain_rows(df):
                    cells = dict(zip(map(str, df.columns), row, strict=True))
                    file.write(json.dumps(cells, ensure_ascii=False, default=to_json) + "\n")
        else:
            df = df.map(_defused).rename(columns=_defused) if for_spreadsheet else df
            with _open_text(partial, path) as file:
                separator = "\t" if format == "tsv" else separator
                df.to_csv(file, sep=separator, index=False, lineterminator="\n", quoting=_quoting(df, path))


def writable_format(path: Path) -> str:
    format = format_of(path.name)
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / 'table.csv'}.")
    if format is None or (path.suffix.lower() in COMPRESSIONS and format not in ("csv", "tsv", "jsonl")):
        raise UsageError(f"{path} must end in .csv, .tsv or .jsonl (then .gz or .zip), .parquet, .feather or .xlsx.")
    return format


@contextmanager
def _told_plainly(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _defused(cell: Any) -> Any:
    text = "" if isinstance(cell, Number) else str(cell)  # a path is written as text too
    risky = _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{cell}" if risky else cell


def _quoting(df: pd.DataFrame, path: Path) -> int:
    """Python before 3.13 leaves a lone CR unquoted, and it would then end the row. No quoting saves a NUL."""
    cells = (cell for _, column in df.items() if column.dtype.kind == "O" for cell in column.to_numpy())
    odd = [cell for cell in cells if isinstance(cell, str) and ("\r" in cell or "\0" in cell)]
    if text := next((cell for cell in odd if "\0" in cell), None):
        raise UsageError(f"{path} cannot hold the NUL character in {text[:40]!r}. Write JSON Lines or Parquet.")
    return csv.QUOTE_NONNUMERIC if odd else csv.QUOTE_MINIMAL


@contextmanager
def _open_text(partial: Path, path: Path) -> Iterator[io.TextIOWrapper]:
    """Archives carry the table's own name and no time, so that the same table gives the same bytes."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(partial.open("wb"))
        match COMPRESSIONS.get(path.suffix.lower()):
            case "gzip":
                file = gzip.GzipFile(path.name, "wb", compresslevel=6, fileobj=file, mtime=0)
            case "bz2":
                file = bz2.BZ2File(file, "wb")
            case "xz":
                file = lzma.LZMAFile(file, "wb")  # noqa: SIM115
            case "zip":
                member = zipfile.ZipInfo(path.stem if format_of(path.stem) else f"{path.stem}.csv")
                member.compress_type = zipfile.ZIP_DEFLATED
                file = stack.enter_context(zipfile.ZipFile(file, "w")).open(member, "w", force_zip64=True)
        yield stack.enter_context(io.TextIOWrapper(file, encoding="utf-8", newline=""))


def _plain_rows(df: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    return df.astype(object).where(df.notna(), None).itertuples(index=False, name=None)


def _write_arrow(df: pd.DataFrame, partial: Path, path: Path, format: str) -> None:
    arrow = import_extra("pyarrow", "tables")
    try:
        df.to_parquet(partial, index=False) if format == "parquet" else df.to_feather(partial)
    except (arrow.ArrowException, OverflowError) as error:
        raise UsageError(f"{path} cannot hold this table: {'; '.join(map(str, error.args))}.") from None


def _write_workbook(df: pd.DataFrame, partial: Path, path: Path) -> None:
    openpyxl = import_extra("openpyxl", "tables")
    if len(df) >= SHEET_ROWS or df.shape[1] > _SHEET_COLUMNS:
        raise UsageError(f"{path} cannot hold {len(df):,} rows of {df.shape[1]:,} columns. Write CSV or Parquet.")
    book = openpyxl.Workbook()
    for line, row in enumerate([tuple(map(str, df.columns)), *_plain_rows(df)], 1):
        for column, value in enumerate(row, 1):
            if value is None:
                continue
            text = cell_text(value)
            if len(text) > _CELL_CHARACTERS or re.search(r"[\x00-\x08\x0b-\x1f]", text):
                raise UsageError(f"{path} cannot hold the text {text[:40]!r} as it is. Write JSON Lines or Parquet.")
            cell = book.active.cell(line, column, value if isinstance(value, bool) else text)
            # The type is set here, for openpyxl would round floats to 16 digits and take "=..." for a formula.
            if not isinstance(value, bool):
                cell.data_type = "n" if _fits_a_sheet(value) else "s"
    book.save(partial)


def _fits_a_sheet(value: Any) -> bool:
    """Spreadsheets keep 15 digits of an integer, and know no infinity."""
    return abs(value) < (1e15 if isinstance(value, int) else float("inf")) if isinstance(value, int | float) else False
