"""Arrays that lie in files, and take memory only while the system has some to spare."""

import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from foldwise.core.files import NO_ACCESS, disk_errors
from foldwise.core.memory import give_back

ALIGNMENT = 64
_CHUNK_BYTES = 1 << 28
_BYTES_IN_MEMORY = 1 << 28
_MAP_NORESERVE = 0x4000  # Linux's. Without it, no file that is larger than the memory maps as a private copy.


class MappedFile(mmap.mmap):
    """Keeps its file open, so that the same bytes can be mapped again when the file has lost its name."""

    file: IO[bytes]
    folder: Path
    address: int

    __hash__ = object.__hash__


_mapped_files: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


def map_file(path: Path) -> MappedFile:
    """For reading."""
    return _map(path.open("rb"), path.absolute().parent, access=mmap.ACCESS_READ)


def _map(file: IO[bytes], folder: Path, **how: Any) -> MappedFile:
    mapped = MappedFile(file.fileno(), 0, **how)
    mapped.file = file
    mapped.folder = folder
    mapped.address = np.frombuffer(mapped, np.uint8).ctypes.data
    weakref.finalize(mapped, file.close)
    _mapped_files.add(mapped)
    return mapped


def file_of(array: np.ndarray) -> MappedFile | None:
    """The one that holds the array. By its address, since it may have come through torch."""
    address = array.ctypes.data
    for mapped in _mapped_files:
        if mapped.address <= address < mapped.address + len(mapped):
            return mapped
    return None


def private_copies(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Copies that may be changed. That of a mapped array takes memory only where it is written to."""
    copies = []
    again: dict[MappedFile, mmap.mmap] = {}
    for array in arrays:
        mapped = file_of(array)
        if mapped is None or not array.size:
            copies.append(array.copy())
            continue
        if mapped not in again:
            again[mapped] = _map_privately(mapped.file)
        offset = array.ctypes.data - mapped.address
        copies.append(np.ndarray(array.shape, array.dtype, again[mapped], offset, array.strides))
    return copies


def _map_privately(file: IO[bytes]) -> mmap.mmap:
    if sys.platform == "linux":
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


class ArraySpace:
    """Makes arrays: the first 256 MB in memory, and the rest in nameless files, which go when their arrays do.

    The files lie in `folder`, or in the temporary folder if that one cannot be written to.
    """

    def __init__(self, folder: str | Path | None = None) -> None:
        self._folder = folder
        self._memory_left = _BYTES_IN_MEMORY
        self._chunk: MappedFile | None = None
        self._used = 0

    @classmethod
    def beside(cls, array: np.ndarray) -> "ArraySpace":
        """On the disk that holds this array, which has room for such things more often than /tmp has."""
        mapped = file_of(array)
        if mapped is None:
            return cls()
        return cls(mapped.folder)

    def empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        return self._reserve(shape, dtype)()

    def copies(self, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        """The copies' headers are made last. Between a generator's tensors, each would pin a gap in the heap."""
        places = []
        for array in arrays:
            places.append(self._reserve(array.shape, array.dtype))
            places[-1]()[...] = array
        return [place() for place in places]

    def _reserve(self, shape: Sequence[int], dtype: Any) -> Callable[[], np.ndarray]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self._memory_left:
            self._memory_left -= size
            return np.empty(shape, dtype).view
        if self._chunk is None or self._used + size > len(self._chunk):
            self._chunk = self._new_file(max(size, _CHUNK_BYTES))
            self._used = 0
        chunk, offset = self._chunk, self._used
        self._used += size + -size % ALIGNMENT
        return lambda: np.ndarray(tuple(shape), dtype, chunk, offset)

    def _new_file(self, size: int) -> MappedFile:
        give_back()  # torch's aligned blocks do not fit the gaps that the caller's freed ones leave
        folder = Path(self._folder or tempfile.gettempdir())
        with disk_errors(folder):
            try:
                file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            except OSError as error:
                if error.errno not in NO_ACCESS and folder.exists():
                    raise
                folder = Path(tempfile.gettempdir())
                file = tempfile.TemporaryFile()  # noqa: SIM115
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, and no SIGBUS later
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
        return _map(file, folder)
