"""Overrides that several commands give to train.py."""

from pathlib import Path
from typing import Any

from foldwise.config.options import Config
from foldwise.config.plugins import import_plugin

# For a run that is thrown away: nothing of it reaches a bucket or a tracker, and no limit of the real run holds.
THROWAWAY: dict[str, Any] = {
    "s3_bucket_name": None,
    "trackers": None,
    "neptune_project": None,
    "resume": "never",
    "resume_from": None,
    "max_hours": 0,
    "global_batch_size": 0,
    "log_level": "warning",
}


def sample_settings(cfg: Config) -> dict[str, Any]:
    """The values that a recipe's sample has put on `cfg`. With them, the config needs the sample no longer."""
    sample = import_plugin(cfg, "sample_data")
    return {key: getattr(cfg, key) for key in sample.settings(Path())} if sample else {}
