"""SIGTERM and Ctrl-C. While steps are unsaved, a signal is only noted; otherwise it stops the run there and then."""

import os
import signal
import threading
from types import FrameType

from foldwise.core.errors import Stopped
from foldwise.engine.parallel.ranks import own_rank

HOW_TO_GO_ON = "Give the same command again to go on."

_signals: list[int] = []
_deferred = False


class StoppedTogether(Stopped):
    """All ranks have agreed to stop, and rank 0 is saving."""


def listen() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _on_signal)
        signal.signal(signal.SIGINT, _on_signal)


def _on_signal(number: int, _: FrameType | None) -> None:
    # torchrun passes a second Ctrl-C on as SIGTERM. A second SIGTERM is no such wish: schedulers repeat theirs.
    if _signals and signal.SIGINT in (number, _signals[0]):
        os._exit(130)
    _signals.append(number)
    if len(_signals) > 1:
        return
    if not _deferred:
        defer(False)
    elif number == signal.SIGINT and own_rank() == 0:
        os.write(2, b"\nFinishing the step and saving. Another Ctrl-C stops at once.\n")


def defer(deferred: bool) -> None:
    global _deferred
    _deferred = deferred
    if _signals and not deferred:
        _deferred = True
        raise Stopped(f"Stopped by {requested()}. {HOW_TO_GO_ON}")


def requested() -> str | None:
    if not _signals:
        return None
    return "Ctrl-C" if _signals[0] == signal.SIGINT else "SIGTERM"
