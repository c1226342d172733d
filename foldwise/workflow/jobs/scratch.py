"""Temporary folders that may hold secrets, and so must go even when this process is killed."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path


@cache
def lifeline() -> tuple[int, int]:
    """A pipe that nobody writes to. It closes when this process has ended, and every job that was given its end."""
    return os.pipe()


@contextmanager
def private_folder(purpose: str) -> Iterator[Path]:
    """Removed after the block, or else by a shell that waits for the lifeline to close."""
    with tempfile.TemporaryDirectory(prefix=f"foldwise-{purpose}-", ignore_cleanup_errors=True) as folder:
        command, quiet = ["/bin/sh", "-c", 'read _; rm -rf -- "$0"', folder], subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=lifeline()[0], stdout=quiet, stderr=quiet, start_new_session=True
        ) as shell:
            try:
                yield Path(folder).resolve()
            finally:
                shell.kill()
