"""SIGTERM and Ctrl-C. While steps are unsaved, a signal is only noted; otherwise it stops the run there and then."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from foldwise.core.errors import Stopped

HOW_TO_GO_ON = "Give the same command again to go on."


class StoppedTogether(Stopped):
    """All ranks have agreed to stop, and rank 0 is saving."""


class Signals:
    def __init__(self) -> None:
        self._first: int | None = None
        self._must_wait: Callable[[], bool] = lambda: False
        self._speaks = False

    @property
    def received(self) -> str | None:
        """The signal's name, once one has come."""
        if self._first is None:
            return None
        if self._first == signal.SIGINT:
            return "Ctrl-C"
        return "SIGTERM"

    def listen(self, speaks: bool) -> None:
        self._speaks = speaks
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handle)
            signal.signal(signal.SIGINT, self._handle)

    def defer_while(self, condition: Callable[[], bool]) -> None:
        """A signal that comes while the condition holds is only noted."""
        self._must_wait = condition

    def stop_if_received(self) -> None:
        if self.received:
            raise Stopped(f"Stopped by {self.received}. {HOW_TO_GO_ON}")

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._first is not None:
            # torchrun passes a second Ctrl-C on as SIGTERM. A second SIGTERM is no such wish: schedulers repeat theirs.
            if signal.SIGINT in (number, self._first):
                os._exit(130)
            return
        self._first = number
        if not self._must_wait():
            self.stop_if_received()
        if number == signal.SIGINT and self._speaks:
            os.write(2, b"\nFinishing the step and saving. Another Ctrl-C stops at once.\n")
