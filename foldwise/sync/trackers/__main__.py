"""One tracker's process. It reads its job and then how the run ended from stdin, and speaks through stdout."""

import importlib
import json
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from foldwise.core.files import write_json
from foldwise.sync.trackers import Job, Point, is_last_word

_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_BETWEEN_TRIES = 20
_SECONDS_THAT_ARE_SLOW = 120
_SECONDS_AFTER_A_KILL = 30
_BYTES_AT_ONCE = 1 << 18
_NOT_CURVES = ("step", "curr_step", "batch_weight")


class Follower:
    def __init__(self) -> None:
        self._orders = open(0, closefd=False)  # noqa: SIM115
        self._voice = os.dup(1)
        os.dup2(2, 1)  # what a client prints is not for the console
        self._job = Job(**json.loads(self._orders.readline()))
        self._ended = threading.Event()
        self._outcome = ""  # "finished", "failed", or nothing when the run was killed
        self._busy_since: float | None = time.monotonic()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._watch_the_clock, daemon=True).start()

    def tell(self, kind: str, text: str) -> None:
        with suppress(OSError):
            os.write(self._voice, json.dumps([kind, text]).encode() + b"\n")

    def _listen(self) -> None:
        self._outcome = self._orders.readline().strip()
        self._ended.set()
        if not self._outcome:
            time.sleep(_SECONDS_AFTER_A_KILL)
            os._exit(1)

    def _watch_the_clock(self) -> None:
        while time.monotonic() - (self._busy_since or math.inf) < _SECONDS_THAT_ARE_SLOW:
            time.sleep(5)
        self.tell("warn", f"has not answered for {_SECONDS_THAT_ARE_SLOW} seconds")

    def follow(self) -> None:
        job = self._job
        job.home.mkdir(exist_ok=True)
        with FileLock(job.home / ".lock"):  # a killed run's tracker may still be closing
            file = job.home / "sent.json"
            memory: dict[str, Any] = {"sent": {}}
            with suppress(OSError, ValueError):
                memory = json.loads(file.read_bytes())
            module = importlib.import_module(f"foldwise.sync.trackers.to_{job.tracker}")
            tracker = module.Client(job, json.loads(job.run.config.read_bytes()), memory)
            write_json(file, memory)
            if tracker.note:
                self.tell("say", tracker.note)
            try:
                for points in self._news(dict(memory["sent"])):
                    self._send(tracker, points)
                    for step, key, _ in points:
                        memory["sent"][key] = max(step, memory["sent"].get(key, step))
                    write_json(file, memory)
            finally:
                tracker.close(self._outcome == "finished")

    def _news(self, sent_before: dict[str, float]) -> Iterator[list[Point]]:
        """The log from its start until the run ends, less what an earlier start of the run has sent."""
        position = 0
        while self._outcome or not self._ended.is_set():
            last_look, lines = self._ended.is_set(), []
            with suppress(FileNotFoundError), self._job.run.log.open("rb") as log:
                lines = _whole_lines(log, position)
            position += sum(map(len, lines))
            points = [point for line in lines for point in _points(line, self._job.run.path)]
            if news := [p for p in points if p.step > sent_before.get(p.key, -math.inf) or is_last_word(p)]:
                yield news
            if last_look and not lines:
                return
            if sum(map(len, lines)) < _BYTES_AT_ONCE // 2:
                self._busy_since = None
                self._ended.wait(_SECONDS_BETWEEN_LOOKS)

    def _send(self, tracker: Any, points: list[Point]) -> None:
        """An outage is waited out for as long as the run lasts."""
        while True:
            last_try, self._busy_since = self._ended.is_set(), time.monotonic()
            try:
                return tracker.send(points)
            except Exception as error:
                if last_try:
                    raise
                self.tell("warn", _failed(error))
                self._ended.wait(_SECONDS_BETWEEN_TRIES)


def _whole_lines(log: BinaryIO, position: int) -> list[bytes]:
    log.seek(position)
    return [line for line in log.readlines(_BYTES_AT_ONCE) if line.endswith(b"\n")]


def _points(text: bytes, folder: Path) -> Iterator[Point]:
    try:
        line = json.loads(text)
        step = float(line["step"])
    except (ValueError, TypeError, KeyError):
        return
    for key, value in line.items():
        if key in _NOT_CURVES or value is None:
            continue
        if isinstance(value, int | float):
            yield Point(step, key, float(value))
        elif isinstance(value, dict) and "file" in value:
            if (folder / value["file"]).is_file():
                yield Point(step, key, folder / value["file"])
        else:
            yield Point(step, key, value if isinstance(value, str) else json.dumps(value))


def _failed(error: Exception) -> str:
    return f"failed ({type(error).__name__}: {' '.join(str(error).split())[:300]})"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # schedulers signal every process, and this one ends with the run
    follower = Follower()
    try:
        follower.follow()
    except Exception as failure:
        follower.tell("warn", _failed(failure))
    follower.tell("done", "")
    os._exit(0)  # no thread of a client keeps the run waiting
