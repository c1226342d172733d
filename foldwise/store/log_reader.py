"""Reading a run's log: whole, its end, or as it grows. A missing log has no lines, and a damaged line is left out."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Line = dict[str, Any]

_BYTES_AT_ONCE = 1 << 18
_BYTES_OF_TAIL = 1 << 13


class LogFollower:
    """Gives each line once, when it is whole."""

    def __init__(self, path: Path, position: int = 0) -> None:
        self._path = path
        self._position = position

    def new_lines(self) -> Iterator[Line]:
        for batch in self.new_batches():
            yield from batch

    def new_batches(self) -> Iterator[list[Line]]:
        """The lines that were added since the last call, in batches that are small enough to hold."""
        while True:
            texts = self._read_whole_lines()
            if not texts:
                return
            yield _parse(texts)

    def _read_whole_lines(self) -> list[bytes]:
        try:
            with open(self._path, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                self._position = min(self._position, size)  # a resumed run cuts its log back
                file.seek(self._position)
                texts = file.readlines(_BYTES_AT_ONCE)
        except FileNotFoundError:
            return []
        if texts and not texts[-1].endswith(b"\n"):
            texts.pop()
        self._position += sum(map(len, texts))
        return texts


def read_log(path: Path) -> Iterator[Line]:
    return LogFollower(path).new_lines()


def read_tail(path: Path) -> list[Line]:
    """The last few dozen lines, however long the log is."""
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return []
    return list(LogFollower(path, max(0, size - _BYTES_OF_TAIL)).new_lines())


def _parse(texts: list[bytes]) -> list[Line]:
    import orjson  # here, so that a bundle predicts on an image that lacks it

    try:
        values = orjson.loads(b"[" + b",".join(texts) + b"]")  # quicker than line by line
    except ValueError:
        values = list(map(_parse_leniently, texts))
    return [value for value in values if type(value) is dict and type(value.get("step")) in (int, float)]


def _parse_leniently(text: bytes) -> Any:
    """With the module that wrote the line, since orjson refuses some of what that writes, such as a lone surrogate."""
    try:
        return json.loads(text)
    except ValueError:
        return None
