"""Keep the signals that stop a run from ending its child processes while they start."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # schedulers send them to every process of a job
_CAN_BLOCK = hasattr(signal, "pthread_sigmask")


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process that is started within inherits them blocked, and so has time to set its handlers."""
    if not _CAN_BLOCK:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock_stop_signals() -> None:
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
