"""Text in the encodings that spreadsheets save, turned into UTF-8."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryFile

from foldwise.core.errors import UsageError
from foldwise.core.tables.source import BLOCK_BYTES, Source, blocks

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that Windows-1252 lacks, or more accented letters in a row than a Western word has.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}")


@contextmanager
def as_utf8(source: Source) -> Iterator[Source]:
    encoding = _wide_encoding(source) or _narrow_encoding(source)
    if encoding == "utf-8":
        yield source
        return
    with TemporaryFile() as file:
        decoder = codecs.getincrementaldecoder(encoding)()
        source.file.seek(0)
        try:
            while block := source.file.read(BLOCK_BYTES):
                file.write(decoder.decode(block).encode())
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise UsageError(f"{source.path} is damaged: {error}.") from None
        recoded = replace(source, file=file)
        _refuse(recoded, re.compile(b"\0"), "holds a NUL character, so the file is damaged or is not a table")
        yield recoded


@contextmanager
def text_of(source: Source) -> Iterator[io.TextIOWrapper]:
    """A UTF-8 source's lines from the start, with their own line ends."""
    source.file.seek(0)
    text = io.TextIOWrapper(source.file, encoding="utf-8-sig", newline="")
    try:
        yield text
    finally:
        if not source.file.closed:
            text.detach()


def _wide_encoding(source: Source) -> str | None:
    source.file.seek(0)
    start = source.file.read(8)
    if re.fullmatch(rb"([^\0]\0){4}|(\0[^\0]){4}", start):
        return "utf-16-le" if start[0] else "utf-16-be"
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)


def _narrow_encoding(source: Source) -> str:
    if all(b"\0" not in block and _is_utf8(block) for block in blocks(source.file)):
        return "utf-8"
    _refuse(source, re.compile(b"\0"), "holds a NUL byte, so the file is damaged or is not a table")
    valid = invalid = 0
    for block in blocks(source.file):
        text = block.decode(errors="ignore")
        valid += len(text) - len(text.encode("ascii", errors="ignore"))
        invalid += len(block) - len(text.encode())
    if valid >= invalid or _has_utf8_line(source):
        with_lines = (line for block in blocks(source.file) for line in block.splitlines())
        number = next(number for number, line in enumerate(with_lines, 1) if not _is_utf8(line))
        raise UsageError(f"{source.path}, line {number}: not UTF-8, though other text in it is. Save it as UTF-8.")
    _refuse(source, _NOT_WESTERN, "neither UTF-8, UTF-16 nor Windows-1252. Save the file as UTF-8")
    return "cp1252"


def _has_utf8_line(source: Source) -> bool:
    """Windows-1252 text forms a UTF-8 character by chance at times, but hardly two in a line and nothing else."""
    lines = (line for block in blocks(source.file) for line in block.splitlines() if not line.isascii())
    return any(_is_utf8(line) and len(line) - len(line.decode()) >= 2 for line in lines)


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _refuse(source: Source, pattern: re.Pattern[bytes], cause: str) -> None:
    lines = 0
    for block in blocks(source.file):
        if found := pattern.search(block):
            raise UsageError(f"{source.path}, line {lines + len(block[: found.end()].splitlines())}: {cause}.")
        lines += len(block.splitlines())
