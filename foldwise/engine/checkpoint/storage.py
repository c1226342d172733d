"""`.pth` files that load with `weights_only=True`, written whole and in the background."""

import os
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foldwise.core.errors import UsageError
from foldwise.core.files import atomic
from foldwise.store.migrations import migrated


def plain(value: Any, copy: bool = True, seen: dict[Any, Any] | None = None) -> Any:
    """The value on the CPU, in the types that `weights_only` allows.

    Tied tensors stay tied. Calls that share `seen` share their copies, so the tensors must not change in between.
    """
    seen = {} if seen is None else seen
    if isinstance(value, Tensor):
        key = id(value) if value.is_sparse else (value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in seen:
            # With the tensor itself, so that no other takes its address.
            seen[key] = value, value.detach().as_subclass(Tensor).to("cpu", copy=copy)
        return seen[key][1]
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else plain(value.tolist())
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, Mapping):
        items = {plain(key): plain(item, copy, seen) for key, item in value.items()}
        if not hasattr(value, "_metadata"):
            return items
        weights = OrderedDict(items)
        weights._metadata = value._metadata  # type: ignore[attr-defined]
        return weights
    if isinstance(value, list | tuple | set):
        return (tuple if isinstance(value, tuple) else list)(plain(item, copy, seen) for item in value)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
        return value
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


class _Checksummed:
    """Unbuffered, so that a loader worker forked in mid-write has no buffer to flush into the file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.crc = descriptor, 0

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        self.crc, size = zlib.crc32(rest, self.crc), len(rest)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        return size

    def flush(self) -> None:
        pass


def write_checksummed(content: Any, path: Path) -> str:
    with open(path, "wb", buffering=0) as file:
        target: Any = _Checksummed(file.fileno())
        torch.save(content, target)
    return f"{target.crc:08x}"


def checksum(path: Path) -> str:
    crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def save(content: Any, path: Path) -> None:
    with atomic(path) as partial:
        write_checksummed(content, partial)


def load(path: str | Path, trust: bool = False) -> Any:
    try:
        content = torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise UsageError(
                f"{path} holds more than tensors, and loading it could run code. If you trust it, set trust_weights."
            ) from None
        raise UsageError(f"{path} is damaged, or no checkpoint ({type(error).__name__}).") from None
    if isinstance(content, dict):
        migrated(content, path)
    return content


class Writer:
    """Runs jobs in their order on a thread. A job's failure is raised by the next `wait` or `check`."""

    def __init__(self, after_each: Callable[[], None]) -> None:
        self._pool, self._after_each = ThreadPoolExecutor(1), after_each
        self._job: Future[None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        def run(before: Future[None] | None) -> None:
            if before:
                before.result()
            job()
            self._after_each()

        self._job = self._pool.submit(run, self._job)

    def wait(self) -> None:
        if job := self._job:
            job.exception()  # waits; if a signal interrupts that, the job is still there to wait for
            self._job = None
            job.result()

    def check(self) -> None:
        if self._job and self._job.done():
            self.wait()
