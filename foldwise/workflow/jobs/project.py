"""The code and settings that a job runs: as they are now, frozen, or as a run saved them."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foldwise.config.loading import load_config
from foldwise.config.options import Config, as_list
from foldwise.config.plugins import search_path
from foldwise.core.console import logger
from foldwise.core.errors import UsageError
from foldwise.core.secrets import MASK, masked
from foldwise.store.describe import describe
from foldwise.store.log import RunLog
from foldwise.store.run_folder import RunFolder
from foldwise.store.sources import all_sources, place_of, reached_from
from foldwise.workflow.jobs.scratch import private_folder

_PATHS = ("train_df", "val_df", "test_df", "sample_submission", "pretrained_weights", "output_dir")


def without_secrets(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As plain data that may be saved. An override that holds a secret is left out."""
    return {key: value for key, value in masked(describe(overrides)).items() if MASK not in json.dumps(value)}


@dataclass(frozen=True)
class ProjectSpec:
    """A competition folder, a config in it, and overrides. Data paths still count from the working folder."""

    folder: Path
    config: str
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def saved_with(cls, run: RunFolder) -> "ProjectSpec":
        """What the run was started with, less its secrets."""
        manifest = run.read_manifest()
        if not manifest or not run.source.is_dir():
            raise UsageError(f"{run.source}, the source that the run saved, is missing.")
        return cls(run.source.absolute(), manifest.config, without_secrets(manifest.overrides))

    def load(self, **overrides: Any) -> Config:
        """The config, loaded quietly and fit to hand to a metric. Its plug-ins become the ones that are imported."""
        was_disabled, level, logger.disabled = logger.disabled, logger.level, True
        try:
            cfg = load_config(["-C", self.config], self.folder, {**self.overrides, **overrides})
        finally:
            logger.disabled = was_disabled
            logger.setLevel(level)
        cfg.device, cfg.neptune_run = "cpu", RunLog(None)
        return cfg


@contextmanager
def frozen(cfg: Config) -> Iterator[ProjectSpec]:
    """A private, temporary copy of the code that `cfg` was loaded from, with its overrides.

    What is not code is linked, for plug-ins that read files beside themselves.
    """
    root = cfg.project_dir
    if not (root / "train.py").is_file():
        raise UsageError(f"There is no train.py in {root}. Run this in a competition folder.")
    with private_folder("source") as copy:
        flat = [file for folder in search_path(root) for file in folder.glob("*.py") if file.is_file()]
        # With their helpers in subfolders, since a sweep may switch to any of these plug-ins.
        plugins = [file for file in reached_from(cfg, flat) if file.is_relative_to(root)]
        folders: set[Path] = set()
        for file in [*plugins, *all_sources(cfg)]:
            place = Path(place_of(cfg, file))
            (copy / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy / place)
            folders.update(place.parents)
        for folder in folders:
            for entry in (root / folder).glob("*"):
                if entry.name != "__pycache__" and not os.path.lexists(link := copy / folder / entry.name):
                    link.symlink_to(entry)
        # A path that the config builds from its own __file__ must not lead into the copy, which will be gone.
        paths = {key: getattr(cfg, key) for key in _PATHS}
        inside = {
            key: value for key, value in paths.items() if any(Path(p).is_relative_to(root) for p in as_list(value))
        }
        yield ProjectSpec(copy, cfg.config_file.stem, cfg.config_overrides | inside)
