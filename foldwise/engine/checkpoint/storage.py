"""How a checkpoint is written and read: whole or not at all, and in types that load with `weights_only=True`."""

import os
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Mapping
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
    if seen is None:
        seen = {}
    if isinstance(value, Tensor):
        return _plain_tensor(value, copy, seen)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        items = {plain(key): plain(item, copy, seen) for key, item in value.items()}
        if not hasattr(value, "_metadata"):
            return items
        weights = OrderedDict(items)
        weights._metadata = value._metadata  # type: ignore[attr-defined]
        return weights
    if isinstance(value, tuple):
        return tuple(plain(item, copy, seen) for item in value)
    if isinstance(value, list | set):
        return [plain(item, copy, seen) for item in value]
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value)


def _plain_tensor(tensor: Tensor, copy: bool, seen: dict[Any, Any]) -> Tensor:
    key: Any = id(tensor)
    if not tensor.is_sparse:
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    if key not in seen:
        # With the tensor itself, so that no other takes its address.
        seen[key] = tensor, tensor.detach().as_subclass(Tensor).to("cpu", copy=copy)
    return seen[key][1]


class _Checksummed:
    """Unbuffered, so that a loader worker forked in mid-write has no buffer to flush into the file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.crc = 0

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        self.crc = zlib.crc32(rest, self.crc)
        while rest:
            written = os.write(self._descriptor, rest)
            rest = rest[written:]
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
        for chunk in iter(lambda: file.read(1 << 22), b""):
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
        return migrated(content, path)
    return content
