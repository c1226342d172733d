"""Which experiments and sweeps the paths of a report stand for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foldwise.core.errors import UsageError
from foldwise.store.run_folder import REPLACED
from foldwise.store.runs import find_experiments
from foldwise.store.sweep_record import SWEEP_FILE, SweepRecord
from foldwise.workflow.experiments import Experiment


@dataclass(frozen=True)
class Subjects:
    experiments: list[Path]  # of a sweep's trials, the best and the running ones
    sweeps: dict[Path, SweepRecord]  # by folder


def find_subjects(paths: Sequence[str | Path], notes: list[str]) -> Subjects:
    """With no paths, those of output/. A sweep that cannot be read gets a note."""
    experiments = []
    sweeps = {}
    for path in map(Path, paths or ["output"]):
        sweep_folders = _sweep_folders(path)
        plain = [folder for folder in find_experiments(path) if set(folder.parents).isdisjoint(sweep_folders)]
        if not plain and not sweep_folders:
            if not paths:
                raise UsageError("There is no run in output/ yet. Train one, or name an experiment's output_dir.")
            Experiment.load(path)  # raises an error that says what the path is instead
        experiments += plain
        for folder in sweep_folders:
            try:
                sweeps[folder] = SweepRecord.read(folder)
            except UsageError as error:
                notes.append(str(error))
            else:
                experiments += _trials_shown(folder, sweeps[folder])
    each_once = {folder.resolve(): folder for folder in experiments}
    return Subjects(list(each_once.values()), sweeps)


def _sweep_folders(root: Path) -> list[Path]:
    found = []
    for folder, subfolders, files in os.walk(root):
        if SWEEP_FILE in files:
            found.append(Path(folder))
            subfolders.clear()
        subfolders[:] = sorted(filter(_may_hold_sweeps, subfolders))
    return found


def _may_hold_sweeps(name: str) -> bool:
    belongs_to_a_run = "_seed" in name
    return not (belongs_to_a_run or name == REPLACED or name.startswith("."))


def _trials_shown(folder: Path, sweep: SweepRecord) -> list[Path]:
    shown = []
    for trial in sweep.trials:
        if trial.number in sweep.best or trial.state == "running":
            shown += find_experiments(folder / trial.folder)
    return shown
