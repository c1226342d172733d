"""What the paths of a report stand for."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foldwise.core.errors import UsageError
from foldwise.store.migrations import read_stored
from foldwise.store.run_folder import REPLACED
from foldwise.store.runs import find_experiments
from foldwise.workflow.experiments import Experiment

_SWEEP = "sweep.json"


def find(paths: Sequence[str | Path], notes: list[str]) -> tuple[list[Path], dict[Path, dict[str, Any]]]:
    """Experiments' folders, and each sweep's summary by its folder. Of a sweep's trials, the best and running count."""
    folders: dict[Path, Path] = {}
    sweeps: dict[Path, dict[str, Any]] = {}
    for path in map(Path, paths or ["output"]):
        within = _sweep_folders(path)
        found = [folder for folder in find_experiments(path) if not set(folder.parents) & set(within)]
        if not found and not within:
            if not paths:
                raise UsageError("There is no run in output/ yet. Train one, or name an experiment's output_dir.")
            Experiment.load(path)  # says what the path is instead
        for folder in within:
            try:
                sweeps[folder] = summary = read_stored(folder / _SWEEP)
            except UsageError as error:
                notes.append(str(error))
                continue
            shown = [t for t in summary["trials"] if t["number"] in summary["best"] or t["state"] == "running"]
            found += [trial for t in shown for trial in find_experiments(folder / t["folder"])]
        folders |= {folder.resolve(): folder for folder in found}
    return list(folders.values()), sweeps


def _sweep_folders(root: Path) -> list[Path]:
    found = []
    for folder, inside, files in os.walk(root):
        if _SWEEP in files:
            found.append(Path(folder))
            inside.clear()
        inside[:] = sorted(name for name in inside if name != REPLACED and "_seed" not in name and name[0] != ".")
    return found
