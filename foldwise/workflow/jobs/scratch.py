"""Temporary folders that may hold secrets, and so must go even when this process is killed."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Pipe(NamedTuple):
    read_end: int
    write_end: int


@cache
def cleanup_pipe() -> Pipe:
    """Nobody writes to it. It closes once this process has ended, and every job that was given the write end."""
    return Pipe(*os.pipe())


@contextmanager
def private_folder(purpose: str) -> Iterator[Path]:
    """Removed after the block, or else by a shell that waits for `cleanup_pipe` to close."""
    with tempfile.TemporaryDirectory(prefix=f"foldwise-{purpose}-", ignore_cleanup_errors=True) as folder:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; rm -rf -- "$0"', folder],
            stdin=cleanup_pipe().read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            yield Path(folder).resolve()
        finally:
            shell.kill()
            shell.wait()
