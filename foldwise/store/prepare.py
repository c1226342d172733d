"""Data that is made on first use: a recipe's sample, and what a `prepare` module builds from its sources."""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import import_plugin
from foldwise.config.sample import sample_folder
from foldwise.core.console import say
from foldwise.core.errors import UsageError, first_few
from foldwise.core.files import access_errors
from foldwise.store.prepared_from import PreparedFrom
from foldwise.store.run_folder import REPLACED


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

    _make_once([folder], make, is_stale=lambda: False)


def _run_prepare(cfg: Config) -> None:
    tables = [Path(os.path.expanduser(table)) for table in as_list(cfg.train_df)]
    if not tables:
        raise UsageError(f"Set train_df to the table that {cfg.prepare} is to write.")

    record = PreparedFrom(cfg, tables)

    def make() -> None:
        changes = record.changes()
        if changes:
            say(f"Preparing {tables[0]} again with {cfg.prepare}: {first_few(changes.values())}.")
        else:
            say(f"Preparing {tables[0]} with {cfg.prepare}.")
        with _earlier_tables_aside(tables), record.watching() as watched:
            import_plugin(cfg, "prepare").prepare(watched)

    _make_once(tables, make, is_stale=lambda: bool(record.changes()))
    record.adopt()


@contextmanager
def _earlier_tables_aside(tables: list[Path]) -> Iterator[None]:
    """The user may have edited them, so they are kept. They come back if no new one is written."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    moved = {}
    for table in tables:
        if table.is_file():
            (table.parent / REPLACED).mkdir(exist_ok=True)
            aside = Path(tempfile.mkdtemp(prefix=f"{stamp}-", dir=table.parent / REPLACED)) / table.name
            moved[table] = table.rename(aside)
            say(f"The earlier table is now {aside}.")
    try:
        yield
    except BaseException:
        if not any(table.exists() for table in tables):
            for table, aside in moved.items():
                aside.rename(table)
                aside.parent.rmdir()
        raise


@access_errors()
def _make_once(products: list[Path], make: Callable[[], None], is_stale: Callable[[], bool]) -> None:
    """The marker outlives a kill, so that half-made data is made again and never used."""
    unfinished = products[0].with_name(f".{products[0].name}.unfinished")

    def done() -> bool:
        return all(product.exists() for product in products) and not unfinished.exists() and not is_stale()

    if done():
        return
    products[0].parent.mkdir(parents=True, exist_ok=True)
    with FileLock(unfinished.with_suffix(".lock")):
        if done():
            return
        was_whole = all(product.exists() for product in products) and not unfinished.exists()
        earlier = _versions_of(products)
        unfinished.touch()
        random.seed(0)  # each machine must make the same data, whichever command gets there first
        np.random.seed(0)
        try:
            make()
        except BaseException:
            # With nothing written there is nothing to distrust, and a table that the user puts there is theirs.
            if not _versions_of(products) or (was_whole and _versions_of(products) == earlier):
                unfinished.unlink()
            raise
        for product in products:
            if not product.exists():
                if not _versions_of(products):
                    unfinished.unlink()
                raise UsageError(f"prepare ended without writing {product}.")
        unfinished.unlink()


def _versions_of(products: list[Path]) -> list[int]:
    return [product.stat().st_mtime_ns for product in products if product.exists()]
