"""A process that works for a run: for a tracker, the bucket or the history's picture.

There a library can hang, crash, print or draw random numbers, and training never notices. The two sides exchange
pickles through the follower's standard input and output, so no secret stands on a command line. The follower inherits
no other file, and with that no lock. It ignores the signals that stop a run, and ends when its input closes.
"""

import base64
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import foldwise
from foldwise.core.console import logger
from foldwise.core.signals import STOP_SIGNALS, stop_signals_blocked, unblock_stop_signals

_MARK = b"foldwise:"  # starts a message, since Python's start-up scripts may print too


@dataclass(frozen=True)
class Exited:
    """The last message of a follower that the run did not kill."""

    status: int


@dataclass(frozen=True)
class RunDied:
    """The last message that a follower gets, if the run ended without killing it."""


@dataclass(frozen=True)
class _Start:
    main: Callable[["Channel"], None]
    grace_seconds: float


@dataclass(frozen=True)
class _ConsoleLine:
    level: int
    text: str


class Follower:
    """The run's side. The process calls `main`, and may go on for `grace_seconds` after the run has died.

    `on_message` is called on a thread. What the process gives to `say` and `warn` reaches the run's console.
    """

    def __init__(
        self,
        name: str,
        main: Callable[["Channel"], None],
        on_message: Callable[[Any], None],
        grace_seconds: float = 0,
    ) -> None:
        self._on_message = on_message
        self._killed = False
        with stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-m", "foldwise.sync", name],  # the name is for ps
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_environment(),
                start_new_session=True,  # out of reach of signals to the run's process group
            )
        self.send(_Start(main, grace_seconds))
        threading.Thread(target=self._listen, name=f"follower-{name}", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: object) -> None:
        assert self._process.stdin
        _write(self._process.stdin, message)

    def kill(self) -> None:
        assert self._process.stdin
        self._killed = True
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for message in _read(output):
                if isinstance(message, _ConsoleLine):
                    logger.log(message.level, message.text)
                else:
                    self._on_message(message)
        status = self._process.wait()
        if not self._killed:
            self._on_message(Exited(status))


class Channel:
    """The follower's side."""

    def __init__(self, output: IO[bytes]) -> None:
        self._output = output
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, message: object) -> None:
        _write(self._output, message)

    def receive(self, timeout: float | None = None) -> Any:
        """The run's next message, or None if none comes in time."""
        try:
            return self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None

    def listen(self, messages: Iterator[Any], grace_seconds: float) -> None:
        """Queue the run's messages, and end this process after the last."""
        try:
            for message in messages:
                self._inbox.put(message)
            self._inbox.put(RunDied())
            time.sleep(grace_seconds)
        finally:
            os._exit(1)


class _ToTheRunsConsole(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(_ConsoleLine(record.levelno, record.getMessage()))


def serve() -> None:
    """The follower's process, from start to end."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    unblock_stop_signals()
    channel = Channel(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints is not for the run
    logger.handlers = [_ToTheRunsConsole(channel)]
    messages = _read(os.fdopen(os.dup(0), "rb"))
    status = 1
    try:
        start = next(messages)
        threading.Thread(target=channel.listen, args=(messages, start.grace_seconds), daemon=True).start()
        start.main(channel)
        status = 0
    finally:
        os._exit(status)  # no thread of a library keeps it alive


def _environment() -> dict[str, str]:
    """The follower is to import this copy of the package, not one that lies in the working folder."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(foldwise.__file__).parents[1])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONSAFEPATH": "1"}


def _write(pipe: IO[bytes], message: object) -> None:
    line = _MARK + base64.b64encode(pickle.dumps(message)) + b"\n"
    with suppress(OSError, ValueError):  # the other side has ended, which its reader finds out
        pipe.write(line)
        pipe.flush()


def _read(pipe: IO[bytes]) -> Iterator[Any]:
    for line in pipe:
        _, mark, encoded = line.partition(_MARK)
        if mark and line.endswith(b"\n"):
            yield pickle.loads(base64.b64decode(encoded))
