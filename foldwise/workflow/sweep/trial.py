"""One trial of a sweep: an ordinary run for each fold, watched through its log."""

import math
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from foldwise.core.console import warn
from foldwise.core.errors import Stopped, UploadIncomplete, UsageError, did_you_mean
from foldwise.store.log_reader import LogFollower
from foldwise.store.records import Result
from foldwise.store.run_folder import RunFolder, fold_name
from foldwise.workflow.jobs.devices import Slot
from foldwise.workflow.jobs.launch import Job

_STEPS_OF_A_FOLD = 100_000  # Optuna has one step axis, so each fold's evaluations get a stretch of it


class TrialRun:
    """Call `advance` until `state` is set: complete, pruned or failed.

    `hopeless(step, value)` hears the objective at each evaluation, and says whether to prune. Evaluations are counted,
    and not steps, so that trials with different batch sizes meet at the same point of their training.
    """

    def __init__(
        self,
        job: Job,
        slot: Slot,
        folds: Sequence[int | None],
        objectives: Sequence[str],
        hopeless: Callable[[int, float], bool],
    ) -> None:
        self.job, self._slot, self._folds, self._objectives, self._hopeless = job, slot, folds, objectives, hopeless
        self.state: str | None = None
        self.message = ""
        self._results: list[list[float]] = []  # the objectives of each finished fold
        self._started = self._pruned = False
        self._evaluated: set[int] = set()
        self._log = LogFollower(self._files.log)

    @property
    def values(self) -> list[float]:
        return [sum(column) / len(column) for column in zip(*self._results, strict=True)]

    @property
    def _files(self) -> RunFolder:
        folder = Path(self.job.overrides["output_dir"]) / fold_name(self._folds[len(self._results)])
        return RunFolder(folder, self.job.overrides["seed"])

    def advance(self) -> None:
        if not self._started:
            self._start()
            return
        status = self.job.poll()
        self._report()
        if status is None:
            return
        self._started = False
        if status in (0, UploadIncomplete.status):
            self._finish_fold(status)
        elif self._pruned:
            self.state = "pruned"
        elif status == Stopped.status:
            self.job.check()
        elif not self.job.found_run_busy:
            self.state, self.message = "failed", self.job.message

    def _start(self) -> None:
        """Once no other process has the run: that of a killed sweep trains on by itself."""
        if lock := self._files.try_lock():
            lock.release()
            self.job.overrides["fold"] = self._folds[len(self._results)]
            self.job.start(self._slot)
            self._started, self._evaluated = True, set()
            self._log = LogFollower(self._files.log)

    def _report(self) -> None:
        key = f"val_{self._objectives[0].removeprefix('val_')}"
        for line in self._log.new_lines():
            if key in line and line["step"] not in self._evaluated and not self._pruned:
                so_far = [result[0] for result in self._results] + [math.nan if line[key] is None else line[key]]
                step = len(self._results) * _STEPS_OF_A_FOLD + len(self._evaluated)
                self._evaluated.add(line["step"])
                self._pruned = self._hopeless(step, sum(so_far) / len(so_far))
                if self._pruned:
                    self.job.send(signal.SIGTERM)

    def _finish_fold(self, status: int) -> None:
        if status:
            warn(self.job.message)
        result = self._files.read_result()
        assert result
        figures = _figures(result)
        for name in self._objectives:
            if name not in figures:
                raise UsageError(
                    f"The objective is {name}, but a run gives {', '.join(figures)}."
                    + (did_you_mean(name, figures) or " Choose with --objective.")
                )
            if figures[name] is None:
                self.state, self.message = "failed", f"{name} is not a finite number."
                return
        self._results.append([figures[name] for name in self._objectives])
        if len(self._results) == len(self._folds):
            self.state = "complete"
        elif self._pruned:
            self.state = "pruned"


def _figures(result: Result) -> dict[str, Any]:
    return result.metrics | {"val_loss": result.val_loss, "train_seconds": result.training.train_seconds}
