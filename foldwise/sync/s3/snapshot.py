"""A file as it was when it was opened, though it is replaced, deleted or appended to meanwhile."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

BLOCK = 1 << 20
CLOCK_TICK = 0.05  # a file that is younger may change again and keep its time

_digests: dict[Path, tuple[tuple[int, int, int], str]] = {}


class Changed(Exception):
    """Files changed while they were copied, so the work starts over."""


class Snapshot:
    def __init__(self, file: BinaryIO, size: int, on_block: Callable[[], None] = lambda: None) -> None:
        self.file, self.size, self.on_block = file, size, on_block

    @classmethod
    def of_bytes(cls, content: bytes) -> "Snapshot":
        return cls(io.BytesIO(content), len(content))

    @classmethod
    @contextmanager
    def open(cls, path: Path, on_block: Callable[[], None] = lambda: None) -> Iterator["Snapshot"]:
        """Hold a file open, and hash it unless it is unchanged since the last time."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
            settled = abs(time.time() - status.st_mtime) > CLOCK_TICK
            snapshot = cls(file, status.st_size, on_block)
            if path in _digests and _digests[path][0] == stamp:
                snapshot.sha256 = _digests[path][1]
            elif settled:
                _digests[path] = (stamp, snapshot.sha256)
            yield snapshot

    def blocks(self, length: int) -> Iterator[bytes]:
        self.file.seek(0)
        for start in range(0, self.size, length):
            wanted = min(length, self.size - start)
            block = self.file.read(wanted)
            if len(block) < wanted:
                raise Changed("a file was cut short while it was read")
            yield block

    def read(self) -> bytes:
        return b"".join(self.blocks(BLOCK))

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks(BLOCK):
            digest.update(block)
            self.on_block()
        return digest.hexdigest()
