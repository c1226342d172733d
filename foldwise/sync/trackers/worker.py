"""A tracker's process. It is told the run once the log is ready to be read, and later how the run ended."""

import importlib
import json
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from foldwise.core.files import write_json
from foldwise.store.log_keys import NOT_CURVES
from foldwise.store.log_reader import Line, LogFollower
from foldwise.sync.follower import Channel
from foldwise.sync.trackers.base import Point, Sent, TrackedRun, Tracker

_SECONDS_BETWEEN_READS = 2
_SECONDS_BETWEEN_TRIES = 20
_SECONDS_THAT_ARE_SLOW = 120
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class RunEnded:
    finished: bool


@dataclass(frozen=True)
class Trouble:
    what: str  # the end of a sentence that starts with the tracker's name


@dataclass(frozen=True)
class Done:
    """The tracker has closed."""


def main(name: str, channel: Channel) -> None:
    try:
        _Worker(name, channel).work()
    except Exception as error:
        channel.send(_trouble(error))
    channel.send(Done())


class _Worker:
    def __init__(self, name: str, channel: Channel) -> None:
        self._name = name
        self._channel = channel
        self._end: object = None  # RunEnded, or RunDied
        self._busy_since: float | None = time.monotonic()

    def work(self) -> None:
        threading.Thread(target=self._report_if_slow, daemon=True).start()
        module = importlib.import_module(f"foldwise.sync.trackers.to_{self._name}")  # while the run still sets up
        run = self._idle(None)
        if not isinstance(run, TrackedRun):
            return
        folder = run.folder.file(self._name)
        folder.mkdir(exist_ok=True)
        with FileLock(folder / ".lock"):  # a killed run's tracker may still be closing
            config = json.loads(run.folder.config.read_bytes())
            tracker = module.Client(run, folder, config, _read_memory(folder))
            tracker.open()
            _write_memory(tracker)
            try:
                self._follow(tracker)
            finally:
                tracker.close(self._end == RunEnded(finished=True))

    def _follow(self, tracker: Tracker) -> None:
        """Send the log from its start until the run ends."""
        log = LogFollower(tracker.run.folder.log)
        sent_before = dict(tracker.memory.sent)
        while True:
            is_last_read = self._end is not None
            for lines in log.new_batches():
                points = _new_points(lines, tracker.run.folder.path, sent_before)
                if points:
                    self._send(tracker, points)
                    _note_as_sent(tracker, points)
                if self._has_died():
                    return
            if is_last_read:
                return
            self._wait_for_the_end(_SECONDS_BETWEEN_READS)
            if self._has_died():
                return

    def _send(self, tracker: Tracker, points: list[Point]) -> None:
        """An outage is waited out for as long as the run lasts."""
        while True:
            is_last_try = self._end is not None
            self._busy_since = time.monotonic()
            try:
                tracker.send(points)
                return
            except Exception as error:
                if is_last_try:
                    raise
                self._channel.send(_trouble(error))
            self._wait_for_the_end(_SECONDS_BETWEEN_TRIES)

    def _has_died(self) -> bool:
        """Then the log is no longer this start's to read: the next one may cut it back."""
        self._wait_for_the_end(0)
        return self._end is not None and not isinstance(self._end, RunEnded)

    def _wait_for_the_end(self, seconds: float) -> None:
        if self._end is None:
            self._end = self._idle(seconds)

    def _idle(self, seconds: float | None) -> object:
        """Wait for the run's next message. That time does not count as the tracker's."""
        self._busy_since = None
        message = self._channel.receive(seconds)
        self._busy_since = time.monotonic()
        return message

    def _report_if_slow(self) -> None:
        while time.monotonic() - (self._busy_since or math.inf) < _SECONDS_THAT_ARE_SLOW:
            time.sleep(5)
        self._channel.send(Trouble(f"has not answered for {_SECONDS_THAT_ARE_SLOW} seconds"))


def _new_points(lines: list[Line], folder: Path, sent_before: dict[str, float]) -> list[Point]:
    """Less those that an earlier start of the run has sent."""
    points = []
    for line in lines:
        for point in _points(line, folder):
            if point.is_result or point.step > sent_before.get(point.key, -math.inf):
                points.append(point)
    return points


def _points(line: Line, folder: Path) -> Iterator[Point]:
    step = float(line["step"])
    for key, value in line.items():
        if key in NOT_CURVES or value is None:
            continue
        if isinstance(value, int | float):
            yield Point(step, key, float(value))
        elif isinstance(value, str):
            yield Point(step, key, value)
        elif isinstance(value, dict) and "file" in value:
            if (folder / value["file"]).is_file():
                yield Point(step, key, folder / value["file"])
        else:
            yield Point(step, key, json.dumps(value))


def _read_memory(folder: Path) -> Sent:
    try:
        return Sent(**json.loads((folder / "sent.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return Sent()


def _write_memory(tracker: Tracker) -> None:
    write_json(tracker.folder / "sent.json", asdict(tracker.memory))


def _note_as_sent(tracker: Tracker, points: list[Point]) -> None:
    sent = tracker.memory.sent
    for step, key, _ in points:
        sent[key] = max(step, sent.get(key, step))
    _write_memory(tracker)


def _trouble(error: Exception) -> Trouble:
    cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
    return Trouble(f"failed ({type(error).__name__}: {cause})")
