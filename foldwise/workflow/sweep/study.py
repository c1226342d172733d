"""A sweep's Optuna study, kept so that several processes can share it and any of them can be killed."""

import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import BaseFileLock, FileLock, Timeout

from foldwise.core.errors import UsageError, first_few, import_extra
from foldwise.core.files import write_json
from foldwise.core.secrets import masked, remember, scrub
from foldwise.core.tables import write_table
from foldwise.store.identity import differences
from foldwise.store.migrations import FORMAT
from foldwise.store.run_folder import REPLACED
from foldwise.workflow.sweep.search_space import SearchSpace

optuna = import_extra("optuna", "sweep")

_STATES = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed", "RUNNING": "running"}


@dataclass(frozen=True)
class Search:
    objectives: dict[str, str]  # "max" or "min", by name
    trials: int
    prune_after: int
    startup_trials: int
    seed: int


@dataclass
class Held:
    """A trial that this process works on. Its lock goes with the process, and another may then take it up."""

    trial: Any
    folder: Path
    lock: BaseFileLock
    params: dict[str, Any]
    resumed: bool


class Study:
    """Use it under `locked()`: processes that create one SQLite file together crash."""

    def __init__(self, folder: Path, name: str, url: str | None, search: Search) -> None:
        self.folder, self.name, self.search, self._url = folder, name, search, url
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.") from None
        self._lock = FileLock(folder / ".lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with self._lock, warnings.catch_warnings(action="ignore"):  # of steps that a resumed trial reports again
                yield
        finally:
            optuna.logging.set_verbosity(verbosity)

    def open(self, definition: dict[str, Any]) -> None:
        """Create the study, or go on with it if `definition`, all that makes its trials comparable, is the same."""
        self._storage = _storage(self._url, self.folder / "journal.log")
        self._load()
        trials, before = self._study.trials, self._study.user_attrs.get("definition")
        if before is None and trials:
            raise UsageError(f"The storage has a study {self.name} that is no foldwise sweep. Give another --name.")
        if not trials and any(self.folder.glob("trial_*")) and before is None:
            optuna.delete_study(study_name=self.name, storage=self._storage)
            raise UsageError(f"{self.folder} holds the trials of another study, or of another storage. Use another -o.")
        changed = differences(before, definition) if before else {}
        if changed or (trials and all(trial.state.name == "FAIL" for trial in trials)):
            if any(t.state.name in ("COMPLETE", "PRUNED") or self._is_busy(t) for t in trials):
                raise UsageError(
                    f"The sweep in {self.folder} began with other settings: {first_few(changed.values())}. "
                    "Put them back to go on, or give another --name for a new sweep."
                )
            # No trial has come to anything, so mending the cause starts afresh.
            aside = self.folder / REPLACED / uuid.uuid4().hex[:8]
            for old in list(self.folder.glob("trial_*")):
                aside.mkdir(parents=True, exist_ok=True)
                old.rename(aside / old.name)
            optuna.delete_study(study_name=self.name, storage=self._storage)
            self._load()
        self._study.set_user_attr("definition", definition)

    def _load(self) -> None:
        directions = [f"{mode}imize" for mode in self.search.objectives.values()]
        pruner = optuna.pruners.MedianPruner(self.search.startup_trials, max(0, self.search.prune_after - 1))
        self._study = optuna.create_study(
            storage=self._storage, study_name=self.name, directions=directions, pruner=pruner, load_if_exists=True
        )

    def _trials(self) -> list[Any]:
        """Less those whose process was killed before it had drawn all their settings."""
        return [trial for trial in self._study.get_trials(deepcopy=False) if "folder" in trial.user_attrs]

    def _is_busy(self, trial: Any) -> bool:
        if trial.state.name != "RUNNING" or "folder" not in trial.user_attrs:
            return False
        if lock := self._try_lock(trial.user_attrs["folder"]):
            lock.release()
        return not lock

    def _try_lock(self, name: str) -> BaseFileLock | None:
        if not (self.folder / name).is_dir():  # it runs on a machine with a disk of its own
            return None
        lock = FileLock(self.folder / name / ".lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return None
        return lock

    def take(self, space: SearchSpace) -> Held | None:
        """A trial that a killed process left, else a new one while there are too few."""
        for left in [trial for trial in self._trials() if trial.state.name == "RUNNING"]:
            if lock := self._try_lock(left.user_attrs["folder"]):
                study_id = self._storage.get_study_id_from_name(self.name)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, left.number)
                trial = optuna.Trial(self._study, trial_id)
                return Held(trial, self.folder / left.user_attrs["folder"], lock, space.draw(trial), resumed=True)
        if len(self._trials()) >= self.search.trials:
            return None

        # A sampler that began again from one seed would repeat the first trials.
        seed = (self.search.seed * 1_000_003 + len(self._study.get_trials(deepcopy=False))) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=self.search.startup_trials, constant_liar=True
        )
        trial = self._study.ask()
        params, name = space.draw(trial), f"trial_{trial.number:03d}"
        (self.folder / name).mkdir(exist_ok=True)
        lock = self._try_lock(name)
        if lock is None:
            raise UsageError(f"A sweep with another storage is running {self.folder / name}. Use another -o.")
        trial.set_user_attr("settings", masked(params))
        trial.set_user_attr("folder", name)
        return Held(trial, self.folder / name, lock, params, resumed=False)

    def report(self, held: Held, step: int, value: float) -> bool:
        """Note an intermediate value, and say whether to prune. Optuna does neither with several objectives."""
        if len(self.search.objectives) > 1:
            return False
        with self.locked():
            held.trial.report(value, step)
            return self.search.prune_after > 0 and held.trial.should_prune()

    def end(self, held: Held, state: str, values: list[float] | None = None, message: str = "") -> None:
        states = {word: optuna.trial.TrialState[name] for name, word in _STATES.items()}
        held.trial.set_user_attr("message", message)
        self._study.tell(held.trial, values, states[state])
        held.lock.release()

    def summary(self, about: dict[str, Any]) -> dict[str, Any]:
        """Write sweep.json and trials.csv, and return the first."""
        trials = [self._describe(trial) for trial in self._trials()]
        sign = [1 if mode == "min" else -1 for mode in self.search.objectives.values()]
        front = sorted(self._study.best_trials, key=lambda t: [s * v for s, v in zip(sign, t.values, strict=True)])
        ties = {tuple(trial.values): trial.number for trial in reversed(front)}  # the earliest of equals is enough
        best = [trial.number for trial in front if trial.number in ties.values()]
        summary = {"format": FORMAT, "name": self.name, "objectives": self.search.objectives, **about}
        summary |= {"best": best, "trials": trials}
        write_json(self.folder / "sweep.json", summary)
        if trials:
            write_table(trials_table(summary), self.folder / "trials.csv", for_spreadsheet=True)
        return summary

    def _describe(self, trial: Any) -> dict[str, Any]:
        complete = trial.state.name == "COMPLETE"
        return {
            "number": trial.number,
            "state": _STATES[trial.state.name],
            "values": dict(zip(self.search.objectives, trial.values, strict=True)) if complete else {},
            "params": trial.user_attrs["settings"],
            "intermediate": [v if v == v else None for _, v in sorted(trial.intermediate_values.items())],
            "seconds": trial.duration and round(trial.duration.total_seconds(), 1),
            "folder": trial.user_attrs["folder"],
            "message": trial.user_attrs.get("message", ""),
        }

    def drop_weights(self, summary: dict[str, Any]) -> None:
        """Of the trials that were pruned or beaten. Their predictions and logs stay."""
        for trial in summary["trials"]:
            if trial["state"] in ("complete", "pruned") and trial["number"] not in summary["best"]:
                for pattern in ("*/checkpoint_*_seed*.pth", "*/best_seed*.pth", "*/resume_seed*"):
                    for entry in (self.folder / trial["folder"]).glob(pattern):
                        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def trials_table(summary: dict[str, Any]) -> pd.DataFrame:
    """A row for each trial of a sweep.json: its state, objectives and settings."""
    rows = [
        {"trial": trial["number"], "state": trial["state"]}
        | {name: trial["values"].get(name) for name in summary["objectives"]}
        | trial["params"]
        | {"seconds": trial["seconds"], "message": trial["message"]}
        for trial in summary["trials"]
    ]
    return pd.DataFrame(rows)


def _storage(url: str | None, journal: Path) -> Any:
    if url and "://" in url:
        remember(url)
        try:
            return optuna.storages.get_storage(url)
        except Exception as error:  # each database driver has errors of its own
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UsageError(scrub(f"Cannot open the storage {url}: {cause}")) from None
    journal = Path(url) if url else journal
    if journal.is_dir() or not journal.parent.is_dir() or (journal.exists() and _start(journal) not in (b"", b"{")):
        raise UsageError(f"The storage {url} is no Optuna journal file, and no URL such as sqlite:///sweeps.db.")
    return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal), _Mending(journal)))


def _start(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(1)


class _Mending:
    """The journal's write lock. It dies with its process, and cuts off a line that a kill left half written."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._lock = journal, FileLock(journal.with_name(f".{journal.name}.lock"))

    def acquire(self) -> bool:
        self._lock.acquire()
        with self._journal.open("rb+") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            if file.read(1) not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._lock.release()
