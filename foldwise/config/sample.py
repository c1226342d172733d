"""The sample that a recipe trains on while its config names no data."""

from pathlib import Path

from foldwise.config.options import Config
from foldwise.config.plugins import import_plugin


def use_sample(cfg: Config) -> None:
    """Point a config that names no data at its recipe's sample. Flags win over the sample's settings."""
    sample = import_plugin(cfg, "sample_data")
    if sample is None or any(getattr(cfg, key, None) for key in sample.DATA_KEYS):
        cfg.sample_data = None
        return
    for key, value in sample.settings(sample_folder(cfg)).items():
        if isinstance(value, Path):
            value = str(value)
        if key not in cfg.config_overrides:
            setattr(cfg, key, value)


def sample_folder(cfg: Config) -> Path:
    return Path("input") / str(cfg.sample_data)
