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

_PATH_OPTIONS = ("train_df", "val_df", "test_df", "sample_submission", "pretrained_weights", "output_dir")


def without_secrets(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As plain data that may be saved. An override that holds a secret is left out."""
    plain = masked(describe(overrides))
    return {key: value for key, value in plain.items() if MASK not in json.dumps(value)}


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
        with _console_off():
            cfg = load_config(["-C", self.config], self.folder, {**self.overrides, **overrides})
        cfg.neptune_run = RunLog(None)  # a metric may log to it
        return cfg


@contextmanager
def _console_off() -> Iterator[None]:
    was_disabled = logger.disabled
    level = logger.level  # loading a config sets it
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
        logger.setLevel(level)


def require_train_script(cfg: Config) -> None:
    if not (cfg.project_dir / "train.py").is_file():
        raise UsageError(f"There is no train.py in {cfg.project_dir}. Run this in a competition folder.")


@contextmanager
def frozen(cfg: Config) -> Iterator[ProjectSpec]:
    """A private, temporary copy of the code that `cfg` was loaded from, with its overrides.

    What is not code is linked, for plug-ins that read files beside themselves.
    """
    require_train_script(cfg)
    with private_folder("source") as copy:
        folders: set[Path] = set()
        for file in [*_all_plugins(cfg), *all_sources(cfg)]:
            place = Path(place_of(cfg, file))
            (copy / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy / place)
            folders.update(place.parents)
        for folder in folders:
            _link_the_rest(cfg.project_dir / folder, copy / folder)
        yield ProjectSpec(copy, cfg.config_file.stem, cfg.config_overrides | _paths_into_project(cfg))


def _all_plugins(cfg: Config) -> list[Path]:
    """With their helpers in subfolders. Those that the config does not name count too: a sweep may switch to any."""
    modules: list[Path] = []
    for folder in search_path(cfg.project_dir):
        modules += folder.glob("*.py")
    return [file for file in reached_from(cfg, modules) if file.is_relative_to(cfg.project_dir)]


def _link_the_rest(original: Path, copy: Path) -> None:
    for entry in original.glob("*"):
        link = copy / entry.name
        if entry.name != "__pycache__" and not os.path.lexists(link):
            link.symlink_to(entry)


def _paths_into_project(cfg: Config) -> dict[str, Any]:
    """A path that the config builds from its own __file__ must not lead into the copy, which will be gone."""
    paths = {}
    for key in _PATH_OPTIONS:
        value = getattr(cfg, key)
        if any(Path(path).is_relative_to(cfg.project_dir) for path in as_list(value)):
            paths[key] = value
    return paths
