"""From a path to the bytes of a table: what is packed is unpacked, within a limit, and the format is named."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any

from foldwise.core.errors import UsageError, did_you_mean, first_few

# An archive may unpack to the larger of these. Real tables shrink 3 to 20 times.
ALWAYS_UNPACKED_BYTES = 512 * 2**20
MAX_UNPACKED_RATIO = 200
# And a table's cells may fill the larger of these in memory. A Parquet file of mostly zeros shrinks 500 times.
ALWAYS_CELL_BYTES = 4 * 2**30
MAX_CELLS_RATIO = 1000

BLOCK_BYTES = 2**19
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
FORMATS = {
    **dict.fromkeys((".csv", ".txt"), "csv"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq", ".pqt"), "parquet"),
    **dict.fromkeys((".feather", ".arrow", ".ftr"), "feather"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".xlsx": "xlsx",
}

_STREAMS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0": "feather"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as .xlsx or CSV, without a password",
    **{b"\x80%c\x95" % protocol: "a pickle, which could run code. Save it as Parquet or CSV" for protocol in (4, 5)},
    b"version https://git-lfs": "a Git LFS pointer, not the table. Run `git lfs pull`",
    b"<!doctype html": "a web page, not a table. Download it again",
    b"<html": "a web page, not a table. Download it again",
}


@dataclass(frozen=True)
class Source:
    path: Path
    file: IO[bytes]
    format: str


def format_of(name: str) -> str | None:
    """The format that a file's name promises, under any compression."""
    path = PurePosixPath(name.lower())
    if path.suffix in COMPRESSIONS:
        return FORMATS.get(PurePosixPath(path.stem).suffix, "csv")
    return FORMATS.get(path.suffix)


def blocks(file: IO[bytes], start: int = 0) -> Iterator[bytes]:
    """The file in pieces that fit the processor's cache and end where a line does."""
    file.seek(start)
    while block := file.read(BLOCK_BYTES):
        yield block + file.readline()


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    with ExitStack() as stack:
        file = stack.enter_context(_open(path))
        try:
            file, name = _unpack(path, file, stack)
        except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} cannot be unpacked: {error}.") from None
        start = _start(file)
        if not start:
            raise UsageError(f"{path} is empty.")
        for signature, what in _REFUSED.items():
            if start.lower().startswith(signature):
                raise UsageError(f"{path} is {what}.")
        by_content = next((format for signature, format in _SIGNATURES.items() if start.startswith(signature)), None)
        yield Source(path, file, by_content or format_of(name) or "csv")


def _open(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except FileNotFoundError:
        nearest = did_you_mean(path.name, (entry.name for entry in path.parent.glob("*")), cutoff=0.8)
        raise UsageError(f"{path} does not exist.{nearest}") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    return start


def _unpack(path: Path, file: IO[bytes], stack: ExitStack) -> tuple[IO[bytes], str]:
    """The table's bytes, and the name that tells its format."""
    start, name = _start(file), path.name
    if start.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        _check_size(path, sum(member.file_size for member in archive.infolist()))
        if "xl/workbook.xml" in archive.namelist():
            return file, "workbook.xlsx"
        name = _only_table(path, archive)
        packed = stack.enter_context(archive.open(name))
    elif opener := next((opener for magic, opener in _STREAMS.items() if start.startswith(magic)), None):
        packed = stack.enter_context(opener(file))
    else:
        return file, name
    plain = stack.enter_context(TemporaryFile())  # noqa: SIM115
    while block := packed.read(BLOCK_BYTES):
        _check_size(path, plain.tell() + len(block))
        plain.write(block)
    if _start(plain).startswith((b"PK\x03\x04", *_STREAMS)):
        raise UsageError(f"{path} holds another archive, or a workbook. Unpack it first.")
    return plain, name


def _only_table(path: Path, archive: zipfile.ZipFile) -> str:
    names = [
        member.filename
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")  # macOS adds ._name
    ]
    tables = [name for name in names if format_of(name) and not name.lower().endswith(".txt")] or names
    if len(tables) != 1:
        raise UsageError(f"{path} must hold one table, and holds {first_few(tables) or 'none'}. Unpack it first.")
    return tables[0]


def _check_size(path: Path, unpacked: int) -> None:
    _refuse_over(path, unpacked, ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO, "unpack it yourself")


def check_cells(path: Path, size: int) -> None:
    """For formats that store a repeated or missing cell in next to no bytes."""
    _refuse_over(path, size, ALWAYS_CELL_BYTES, MAX_CELLS_RATIO, "save it as CSV, or as Feather without compression")


def _refuse_over(path: Path, size: int, always: int, ratio: int, way_out: str) -> None:
    if size > always and size > (limit := max(always, ratio * path.stat().st_size)):
        raise UsageError(
            f"{path} unpacks to more than {limit // 2**20:,} MiB, the limit for a file of its size. "
            f"If you trust it, {way_out}."
        )
