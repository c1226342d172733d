"""From a path to a table's bytes: unpacked within the limits of size, and in UTF-8 if they are text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from foldwise.core.console import say
from foldwise.core.errors import UsageError, did_you_mean, first_few

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
FORMATS = {
    **dict.fromkeys((".csv", ".txt"), "csv"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq", ".pqt"), "parquet"),
    **dict.fromkeys((".feather", ".arrow", ".ftr"), "feather"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".xlsx": "xlsx",
}
TEXT_FORMATS = ("csv", "tsv", "jsonl")

# Downloads are often misnamed, such as a zip file that is saved as train.csv, so these outrank the suffix.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ\0",
    "zip": rb"PK\x03\x04",
    "parquet": rb"PAR1\x15",
    "feather": rb"ARROW1\0",
}
_NOT_TABLES = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as .xlsx or CSV, without a password",
    rb"\x80[\x04\x05]\x95": "a pickle, which could run code. Save it as Parquet or CSV",
    rb"FEA1\0": "in the first version of Feather. Load it with pandas.read_feather, and save it again",
    rb"version https://git-lfs": "a Git LFS pointer, not the table. Run `git lfs pull`",
    rb"(?i)<(!doctype )?html": "a web page, not a table. Download it again",
}
_OPENERS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_ENCODING_ADVICE = "Save it as UTF-8, or set table_encoding to its encoding"

_say_once = cache(say)  # a run reads its tables several times


@dataclass(frozen=True)
class Contents:
    path: Path
    format: str
    data: pa.Buffer

    def lines(self) -> io.TextIOWrapper:
        """A text's lines from the start, with their own line ends."""
        return io.TextIOWrapper(pa.BufferReader(self.data), encoding="utf-8", newline="")


@dataclass
class SizeLimit:
    """A file may grow to `always` bytes, or to `ratio` times its size if that is more."""

    always: int
    ratio: int
    advice: str

    def check(self, path: Path, size: int) -> None:
        if size <= self.always:
            return
        limit = max(self.always, self.ratio * path.stat().st_size)
        if size > limit:
            raise UsageError(
                f"{path} unpacks to more than {limit // 2**20:,} MiB, the limit for a file of its size. "
                f"If you trust it, {self.advice}."
            )


# Real tables shrink 3 to 20 times in an archive, and a Parquet file of mostly zeros 500 times.
ARCHIVE_LIMIT = SizeLimit(512 * 2**20, 200, "unpack it yourself")
CELLS_LIMIT = SizeLimit(4 * 2**30, 1000, "save it as CSV, or as Feather without compression")


def format_of(name: str) -> str | None:
    """The format that a file's name promises, under any compression."""
    path = PurePosixPath(name.lower())
    if path.suffix in COMPRESSIONS:
        return FORMATS.get(PurePosixPath(path.stem).suffix, "csv")
    return FORMATS.get(path.suffix)


def read_contents(path: Path, encoding: str | None) -> Contents:
    check_encoding(encoding or "utf-8")
    try:
        format, data = _unpack(path, _read_bytes(path))
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be unpacked: {error}.") from None
    if not data:
        raise UsageError(f"{path} is empty.")
    for signature, what in _NOT_TABLES.items():
        if re.match(signature, data):
            raise UsageError(f"{path} is {what}.")
    if format in TEXT_FORMATS:
        data = _as_utf8(path, data, encoding).removeprefix(codecs.BOM_UTF8)
    # A copy, since pyarrow's threads abort the process if they release Python's memory while Python exits.
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return Contents(path, format, buffer)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        nearest = did_you_mean(path.name, (entry.name for entry in path.parent.glob("*")), cutoff=0.8)
        raise UsageError(f"{path} does not exist.{nearest}") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _format(name: str, data: bytes) -> str:
    for format, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return format
    return format_of(name) or "csv"


def _unpack(path: Path, data: bytes) -> tuple[str, bytes]:
    """The table's format and its bytes."""
    name = path.name
    format = _format(name, data)
    if format == "zip":
        archive = zipfile.ZipFile(io.BytesIO(data))
        ARCHIVE_LIMIT.check(path, sum(member.file_size for member in archive.infolist()))
        if "xl/workbook.xml" in archive.namelist():
            return "xlsx", data
        name = _only_table(path, archive)
        data = _read_within_limit(path, archive.open(name))
    elif format in _OPENERS:
        data = _read_within_limit(path, _OPENERS[format](io.BytesIO(data)))
    format = _format(name, data)
    if format in COMPRESSIONS.values():
        raise UsageError(f"{path} holds another archive, or a workbook. Unpack it first.")
    return format, data


def _read_within_limit(path: Path, packed: IO[bytes]) -> bytes:
    unpacked = io.BytesIO()
    while unpacked.write(packed.read(2**20)):
        ARCHIVE_LIMIT.check(path, unpacked.tell())
    return unpacked.getvalue()


def _only_table(path: Path, archive: zipfile.ZipFile) -> str:
    files = [member.filename for member in archive.infolist() if not member.is_dir()]
    names = [name for name in files if not PurePosixPath(name).name.startswith(".")]  # macOS adds ._name
    tables = [name for name in names if format_of(name) and not name.lower().endswith(".txt")] or names
    if len(tables) != 1:
        raise UsageError(f"{path} must hold one table, and holds {first_few(tables) or 'none'}. Unpack it first.")
    return tables[0]


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(f"table_encoding is {encoding!r}, which is no text encoding that Python knows.") from None
    if codecs.lookup(encoding).name.startswith(("iso2022", "utf-7", "hz")):
        raise UsageError(f"table_encoding is {encoding!r}, which cannot be told from ASCII. Save the tables as UTF-8.")


def _as_utf8(path: Path, data: bytes, encoding: str | None) -> bytes:
    """`encoding` is that of the tables that are not UTF-8, so it never garbles one that foldwise wrote."""
    if not encoding or codecs.lookup(encoding).name.startswith("utf-8") or data.startswith(codecs.BOM_UTF8):
        encoding = "UTF-8"
    if _is_utf8(data):
        if encoding != "UTF-8" and not data.isascii():
            _say_once(f"{path} is UTF-8, so table_encoding ({encoding}) does not apply to it.")
        return data
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _count_lines(data[: error.start].decode(encoding, errors="ignore"))
        raise UsageError(f"{path}, line {line}: not {encoding}. {_ENCODING_ADVICE}.") from None
    if "\0" in text:
        line = _count_lines(text.partition("\0")[0])
        raise UsageError(f"{path}, line {line}: holds a NUL, so it is damaged or is UTF-16. {_ENCODING_ADVICE}.")
    return text.encode()


def _is_utf8(data: bytes) -> bool:
    if b"\0" in data:  # UTF-16 without a BOM would decode, with a NUL beside each letter
        return False
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _count_lines(text: str) -> int:
    return 1 + text.count("\n") + text.count("\r") - text.count("\r\n")
