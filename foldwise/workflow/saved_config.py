"""A config outside train.py, as a metric or `to_submission` gets it from a summary, a blend or `predict`."""

import copy
from dataclasses import replace
from pathlib import Path

from foldwise.config.options import Config
from foldwise.workflow.jobs.project import ProjectSpec


def set_run_values(
    cfg: Config, run_dir: Path, assets_dir: Path, stage: str, *, seed: int | None = None, use_assets: bool = True
) -> None:
    """Put on `cfg` what plug-ins find there during a run. Assets are used if there are any."""
    cfg.run_dir = run_dir
    cfg.assets_dir = assets_dir
    cfg.use_assets = use_assets and assets_dir.is_dir()
    cfg.curr_stage = stage
    if seed is not None:
        cfg.seed = seed


def with_metric_of(own: Config, scoring: Config) -> Config:
    """For the metric's code of `scoring`, with the keys of `own`, such as a threshold, wherever it has them."""
    cfg = copy.copy(scoring)
    vars(cfg).update(vars(own), project_dir=scoring.project_dir, metric=scoring.metric)
    return cfg


def with_encoding(project: ProjectSpec, table_encoding: str | None) -> ProjectSpec:
    """As an override, it reaches the config and the jobs."""
    if not table_encoding:
        return project
    return replace(project, overrides={**project.overrides, "table_encoding": table_encoding})
