"""What a tracker is given, and what it must do. Each is the class `Client` in a module `to_{name}`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foldwise.store.log_keys import RESULT_PREFIXES
from foldwise.store.run_folder import RunFolder


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    id: str
    step: int  # where the log stands: 0, or the step that the run resumes after


@dataclass
class Sent:
    """`sent.json`: what a tracker has got, kept for the run's next start."""

    sent: dict[str, float] = field(default_factory=dict)  # the last step of each key
    rows: int = 0  # for W&B, which numbers them


class Point(NamedTuple):
    step: float
    key: str
    value: float | str | Path

    @property
    def is_result(self) -> bool:
        """A metric of the final weights, which is no curve, and which predicting again replaces."""
        return self.key.startswith(RESULT_PREFIXES) and isinstance(self.value, float)


class Tracker(ABC):
    """`folder` is the tracker's own. `config` is the saved one, which holds no secret."""

    def __init__(self, run: TrackedRun, folder: Path, config: dict[str, Any], memory: Sent) -> None:
        self.run = run
        self.folder = folder
        self.config = config
        self.memory = memory
        self.run_name = f"{config['name']}/{run.folder.path.name}_seed{run.folder.seed}"

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def send(self, points: list[Point]) -> None: ...

    @abstractmethod
    def close(self, finished: bool) -> None: ...


def is_picture(file: Path) -> bool:
    return file.suffix.lower() in (".png", ".jpg", ".jpeg", ".gif")
