"""When glibc's allocator gives memory back to the system. With any other allocator, these do nothing."""

import ctypes
import os
import platform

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
