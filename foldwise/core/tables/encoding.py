"""A table's text as UTF-8."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from foldwise.core.errors import UsageError
from foldwise.core.tables.source import Source


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(f"table_encoding is {encoding!r}, which is no text encoding that Python knows.") from None


@contextmanager
def as_utf8(source: Source, encoding: str | None) -> Iterator[Source]:
    """`encoding` is that of the tables that are not UTF-8. What foldwise writes always is."""
    source.file.seek(0)
    data = source.file.read()
    if _is_utf8(data):
        yield source
        return
    advice = "Save it as UTF-8, or set table_encoding to its encoding."
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source.path}, line {line}: not {encoding or 'UTF-8'}. {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{source.path}, line {line}: holds a NUL, so it is damaged or is UTF-16. {advice}")
    file = io.BytesIO(text.encode().removeprefix(codecs.BOM_UTF8))
    yield replace(source, file=file)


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


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return b"\0" not in data
