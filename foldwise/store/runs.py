"""The runs that an experiment's folder holds, as they are read back."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from foldwise.core.files import digest
from foldwise.store.records import Manifest, Result
from foldwise.store.run_folder import REPLACED, RunFolder, is_fold_name

# Beside the fingerprint and the postprocess code, these make two runs' predictions unlike.
_SHAPE_PREDICTIONS = ("post_process_pipeline", "val_df", "val_aug", "final_weights", "id_col")


@dataclass(frozen=True, eq=False)
class StoredRun:
    folder: RunFolder
    manifest: Manifest
    result: Result | None  # until it has finished

    @property
    def fold(self) -> int | None:
        return self.manifest.fold

    @property
    def seed(self) -> int:
        return self.folder.seed

    @property
    def name(self) -> str:
        return f"{self.folder.path.name} seed {self.seed}"

    @property
    def final_result(self) -> Result:
        """The result of a run that is known to have finished."""
        assert self.result, f"{self.name} has not finished"
        return self.result

    @cached_property
    def identity(self) -> str:
        """The same for runs that may be averaged."""
        shaping = {}
        for key, value in self.manifest.predicted_with.items():
            if key in _SHAPE_PREDICTIONS or key.startswith("postprocess/"):
                shaping[key] = value
        return digest([self.manifest.fingerprint, shaping])

    @property
    def record(self) -> dict[str, Any]:
        """How cv.json and blend.json name this run, and these predictions of it."""
        stamp = digest([self.manifest.id, self.manifest.predicted_with])
        return {"fold": self.fold, "seed": self.seed, "stamp": stamp}


def runs_in(path: Path) -> list[StoredRun]:
    """Every run that was started in an experiment's folder, by fold and seed."""
    folds = sorted(path.glob("fold*"), key=lambda fold: (len(fold.name), fold.name))
    runs = []
    for fold in [*folds, path / "holdout"]:
        for folder in RunFolder.all_in(fold):
            manifest = folder.read_manifest()
            if manifest:  # or it was moved aside just now
                runs.append(StoredRun(folder, manifest, folder.read_result()))
    return runs


def find_experiments(root: str | Path = "output") -> list[Path]:
    """The folders under `root` that hold runs. What lies inside one of them is not searched."""
    found = []
    for folder, inside, _ in os.walk(root):
        if any(RunFolder.all_in(Path(folder, name)) for name in inside if is_fold_name(name)):
            found.append(Path(folder))
            inside.clear()
        inside[:] = sorted(name for name in inside if name != REPLACED and not name.startswith("."))
    return found
