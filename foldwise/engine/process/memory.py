"""This process's memory: its peak, and when glibc's allocator gives it back. Other allocators are left alone."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None


def keep_what_is_freed() -> None:
    """Or a step on a CPU returns its activations' pages, and the next one spends a tenth of its time getting them."""
    if _GLIBC and not os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the highest that it takes


def give_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def peak_megabytes() -> float | None:
    with suppress(OSError, IndexError):  # on Linux, getrusage would count the peak of whatever started this process
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 1024
    with suppress(ImportError):  # Windows has no such module
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
    return None
