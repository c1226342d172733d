"""This machine's cores."""

import os


def cores_for_each(processes: int) -> int:
    """An even share of the cores that this process may use, and at least one."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return max(1, cores // processes)
