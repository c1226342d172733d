"""The caller's side of the worker. No wait here outlasts the transfer's progress, whatever hangs there."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from foldwise.core.errors import UsageError
from foldwise.core.secrets import remember
from foldwise.sync.follower import Exited, Follower
from foldwise.sync.s3 import worker
from foldwise.sync.s3.errors import BucketError, Refused, Unreachable
from foldwise.sync.s3.operations import Operations
from foldwise.sync.s3.settings import Settings

CHECK_SECONDS = 10
_LEAST_SECONDS = 2  # a request needs time to be answered, even with s3_retry_seconds = 0
_SECONDS_TO_START = 120  # importing from a network disk can be slow, and is no outage
_NO_ANSWER = "the endpoint does not answer"

T = TypeVar("T")


class Connection:
    """To the bucket of the experiment whose folder is `root`. The worker starts on first use, and again if it died."""

    def __init__(self, settings: Settings, root: Path) -> None:
        remember(asdict(settings))
        self.settings = settings
        self._root = root
        self._worker: _Worker | None = None

    @property
    def is_open(self) -> bool:
        return self._worker is not None and self._worker.process.alive

    def send(self, message: worker.Follow | worker.FilesChanged) -> None:
        self._open().process.send(message)

    def call(self, operation: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
        """Run a method of Operations. Raises BucketError once nothing has moved for `seconds`, or s3_retry_seconds."""
        if seconds is None:
            seconds = self.settings.s3_retry_seconds
        try:
            reply = self._open().ask(worker.Request(operation, arguments), max(seconds, _LEAST_SECONDS))
        except BaseException:
            self.close()  # a download must not go on after the caller has let go of the run's lock
            raise
        if reply.error is not None:
            raise reply.error
        return reply.value

    def go_to(self, place: str) -> None:
        """From here on, work under this name in the bucket."""
        if place != self.settings.likely_place:
            self.close()  # the next call starts a worker for that name
            self._worker = None
        self.settings = replace(self.settings, place=place)

    def find_place(self, seconds: float | None = None) -> None:
        """Settle the name that the experiment is uploaded under."""
        if self.settings.place is None:
            self.go_to(self.call(Operations.place_to_write, seconds=seconds))

    def check_writable(self) -> None:
        """That the bucket exists, and takes writes with this key. It settles the experiment's name there too."""
        url = self.settings.url
        try:
            self.call(Operations.check_writable, seconds=CHECK_SECONDS)
            self.find_place(CHECK_SECONDS)
        except Refused as error:
            raise UsageError(f"Cannot write to {url}: {error}.") from None
        except BucketError as error:
            raise Unreachable(f"Cannot reach {url}: {error}. Check s3_endpoint_url and the network.") from None

    def close(self) -> None:
        if self._worker is not None:
            self._worker.process.kill()

    def _open(self) -> "_Worker":
        if self._worker is None or not self.is_open:
            self.close()
            self._worker = _Worker(self.settings, self._root)
        return self._worker


class _Worker:
    def __init__(self, settings: Settings, root: Path) -> None:
        self._replies: queue.SimpleQueue[worker.Reply] = queue.SimpleQueue()
        self._started = threading.Event()
        self._moved_at = time.monotonic()
        self._cause = _NO_ANSWER
        self.process = Follower("s3", partial(worker.main, settings, root), self._on_message)

    def ask(self, request: worker.Request, seconds: float) -> worker.Reply:
        self._cause = _NO_ANSWER
        self.process.send(request)
        self._started.wait(_SECONDS_TO_START)
        self._moved_at = time.monotonic()
        while time.monotonic() - self._moved_at < seconds:
            with suppress(queue.Empty):
                return self._replies.get(timeout=0.1)
        raise BucketError(self._cause)

    def _on_message(self, message: object) -> None:
        match message:
            case worker.Progressed():
                self._moved_at = time.monotonic()
            case worker.Retrying(cause):
                self._cause = cause
            case worker.Reply():
                self._replies.put(message)
            case Exited(status):
                self._replies.put(worker.Reply(error=BucketError(f"the transfer's process ended (status {status})")))
        self._started.set()
