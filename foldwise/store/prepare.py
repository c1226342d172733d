"""Data that is made on first use: a recipe's sample, and what a `prepare` module builds."""

import os
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import import_plugin
from foldwise.config.sample import sample_folder
from foldwise.core.console import say
from foldwise.core.errors import UsageError
from foldwise.core.files import access_errors


def prepare_data(cfg: Config) -> None:
    """Make the data that is missing. Of processes that share the disk, one does it while the others wait."""
    if cfg.sample_data:
        _make_sample(cfg)
    if cfg.prepare and (cfg.train or cfg.train_df):
        _run_prepare(cfg)


def _make_sample(cfg: Config) -> None:
    sample = import_plugin(cfg, "sample_data")
    folder = sample_folder(cfg)
    say(f"{cfg.config_file.stem} names no data, so this uses the small sample in {folder}.")
    keys = [key for key, value in sample.settings(folder).items() if not isinstance(value, Path)]
    if keys:
        say(f"The sample sets {', '.join(keys)} in place of the config file. Flags win over both.")

    def make() -> None:
        folder.mkdir(exist_ok=True)
        sample.make_sample(folder)

    _make_once([folder], make)


def _run_prepare(cfg: Config) -> None:
    tables = [Path(os.path.expanduser(table)) for table in as_list(cfg.train_df)]
    if not tables:
        raise UsageError(f"Set train_df to the table that {cfg.prepare} is to write.")

    def make() -> None:
        say(f"Preparing {tables[0]} with {cfg.prepare}.")
        import_plugin(cfg, "prepare").prepare(cfg)

    _make_once(tables, make)


@access_errors()
def _make_once(products: list[Path], make: Callable[[], None]) -> None:
    """The marker outlives a kill, so that half-made data is made again and never used."""
    unfinished = products[0].with_name(f".{products[0].name}.unfinished")

    def done() -> bool:
        return all(product.exists() for product in products) and not unfinished.exists()

    if done():
        return
    products[0].parent.mkdir(parents=True, exist_ok=True)
    with FileLock(unfinished.with_suffix(".lock")):
        if done():
            return
        unfinished.touch()
        random.seed(0)  # each machine must make the same data, whichever command gets there first
        np.random.seed(0)
        try:
            make()
        finally:
            # With nothing written there is nothing to distrust, and a table that the user puts there is theirs.
            if not any(product.exists() for product in products):
                unfinished.unlink()
        for product in products:
            if not product.exists():
                raise UsageError(f"prepare ended without writing {product}.")
        unfinished.unlink()
