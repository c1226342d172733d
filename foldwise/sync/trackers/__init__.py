"""Trackers follow the run's log, each in a process of its own.

There a client can hang, crash, print or draw random numbers, and training never notices. The log is the queue.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from foldwise.store.run_folder import RunFolder

LAST_WORDS = ("final_", "test_")  # prefixes of the figures that predicting again replaces


@dataclass
class Job:
    """What a tracker's process is told at its start."""

    tracker: str
    folder: str
    seed: int
    run_id: str
    step: int  # where the log stands: 0, or the step that the run resumes after

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.folder), self.seed)

    @property
    def home(self) -> Path:
        return self.run.file(self.tracker)

    @property
    def title(self) -> str:
        return f"{self.run.path.name}_seed{self.seed}"


class Point(NamedTuple):
    step: float
    key: str
    value: float | str | Path


class Tracker:
    """`config` is the saved one, which holds no secret. `memory` is kept for the run's next start."""

    note = ""  # a line for the console

    def __init__(self, job: Job, config: dict[str, Any], memory: dict[str, Any]) -> None:
        self.job, self.config, self.memory = job, config, memory
        self.name = f"{config['name']}/{job.title}"
        self.open()

    def open(self) -> None:
        raise NotImplementedError

    def send(self, points: list[Point]) -> None:
        raise NotImplementedError

    def close(self, finished: bool) -> None:
        raise NotImplementedError


def is_picture(value: object) -> bool:
    return isinstance(value, Path) and value.suffix.lower() in (".png", ".jpg", ".jpeg", ".gif")


def is_last_word(point: Point) -> bool:
    return point.key.startswith(LAST_WORDS) and isinstance(point.value, float)
