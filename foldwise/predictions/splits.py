"""Which rows a run trains on, validates on and predicts."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foldwise.config.loading import for_fold
from foldwise.config.options import Config, as_list
from foldwise.config.plugins import submission_writer
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.tables import read_table
from foldwise.predictions.metrics import find_metric


@dataclass
class Tables:
    """A run's rows. Each is None where there are none, as for a stream."""

    train: pd.DataFrame | None
    val: pd.DataFrame | None
    test: pd.DataFrame | None
    in_sample: bool = False  # the validation rows are among the training rows

    def test_has_targets(self, cfg: Config) -> bool:
        targets = as_list(cfg.target_cols)
        if self.test is None or not targets or not set(targets) <= set(self.test.columns):
            return False
        return bool(self.test[targets].notna().any(axis=None))

    def label_range(self, cfg: Config) -> dict[str, list[float]] | None:
        """For a metric on labels: the lowest and highest label of each numeric target."""
        metric = find_metric(cfg.metric)
        if not metric or metric.wants != "labels" or self.train is None:
            return None
        targets = pd.concat(
            [rows.filter(as_list(cfg.target_cols)) for rows in (self.train, self.val) if rows is not None]
        )
        numbers = targets.select_dtypes("number").dropna(axis=1, how="all")
        return {str(name): [float(column.min()), float(column.max())] for name, column in numbers.items()} or None

    def to_evaluate(self, cfg: Config) -> dict[str, pd.DataFrame | None]:
        """The rows of each stage that this run evaluates."""
        no_tables = not cfg.train_df and not cfg.val_df and (cfg.train or not cfg.test_df)
        stages = {
            "val": (cfg.val and (self.val is not None or no_tables), self.val),
            "train_val": (cfg.train_val, self.train),
            "test": (cfg.test, self.test),
        }
        return {stage: rows for stage, (wanted, rows) in stages.items() if wanted}


def read_tables(cfg: Config) -> Tables:
    """Read the config's tables and split them by `cfg.fold`."""
    needs_train = cfg.train or cfg.train_val or (cfg.val and cfg.fold is not None and not cfg.val_df)
    # A model that takes the dataset gets the training one when it only predicts too, if that table is at hand.
    at_hand = isinstance(cfg.train_df, str) and os.path.exists(cfg.train_df)
    train = _read(cfg, "train_df") if needs_train or at_hand else None
    val = _read(cfg, "val_df") if cfg.val else None
    test = _read(cfg, "test_df") if cfg.test else None
    if cfg.create_submission and cfg.test and cfg.sample_submission:
        sample = _existing(cfg, "sample_submission")
        if cfg.train and cfg.rank == 0 and not submission_writer(cfg):
            # So that damage is told before the training, and not after it.
            read_table(sample, as_text=True, encoding=cfg.table_encoding)
    if cfg.pretrained_weights and cfg.train:
        _existing(cfg, "pretrained_weights")
    if cfg.test and cfg.train_df and not cfg.test_df and cfg.config_overrides.get("test"):
        raise UsageError("--test needs test_df.")

    same_file = val is not None and train is not None and os.path.samefile(*_paths(cfg))
    in_sample = same_file and cfg.fold in (None, -1)
    if cfg.fold is not None:
        k = max(cfg.fold, 0)
        if val is not None and "fold" in val:
            val = _rows_of_fold(val, k, "val_df")
        elif val is None and train is not None and cfg.val:
            val, in_sample = _rows_of_fold(train, k, "train_df"), cfg.fold == -1
        if train is not None and cfg.fold >= 0:
            train = _training_rows(cfg, train)
        elif not in_sample and train is not None and val is not None and cfg.id_col in val and cfg.id_col in train:
            in_sample = "fold" in val and bool(val[cfg.id_col].astype(str).isin(train[cfg.id_col].astype(str)).any())
    return Tables(_limited(cfg, train), _limited(cfg, val), _limited(cfg, test), in_sample)


def _paths(cfg: Config) -> tuple[str, str]:
    return _existing(cfg, "train_df"), _existing(cfg, "val_df")


def _existing(cfg: Config, key: str) -> str:
    path = for_fold(cfg, key) or ""
    if not os.path.exists(path):
        raise UsageError(f"{key} is {path}, which does not exist.")
    return path


def _read(cfg: Config, key: str) -> pd.DataFrame | None:
    if not getattr(cfg, key):
        return None
    targets = as_list(cfg.target_cols)
    table = read_table(_existing(cfg, key), cfg.id_col, label_cols=targets, encoding=cfg.table_encoding)
    by_lower_case = {name.lower(): name for name in table}
    for name in (*as_list(cfg.id_col), *targets):
        if name not in table and name.lower() in by_lower_case:
            warn(f"{key} has no column {name}, but has {by_lower_case[name.lower()]}. Letter case counts.")
    return table


def _folds(table: pd.DataFrame, key: str) -> pd.Series:
    if "fold" not in table:
        raise UsageError(
            f"{key} has no fold column.{did_you_mean('fold', table.columns)} Add one with `foldwise folds`, "
            "or give val_df, or train without --fold."
        )
    return table["fold"]


def _rows_of_fold(table: pd.DataFrame, k: int, key: str) -> pd.DataFrame:
    folds = _folds(table, key)
    if not (folds == k).any():
        raise UsageError(f"{key} has no rows of fold {k}. Its folds are {first_few(sorted(folds.unique()), 12)}.")
    return table[folds == k]


def _training_rows(cfg: Config, table: pd.DataFrame) -> pd.DataFrame:
    if "fold" not in table and cfg.val_df and cfg.fold_mode != "forward":
        return table  # split already
    folds = _folds(table, "train_df")
    rows = table[folds < cfg.fold] if cfg.fold_mode == "forward" else table[folds != cfg.fold]
    if rows.empty:
        raise UsageError(f"train_df leaves no rows to train on for fold {cfg.fold} with fold_mode {cfg.fold_mode}.")
    return rows


def _limited(cfg: Config, table: pd.DataFrame | None) -> pd.DataFrame | None:
    if table is None:
        return None
    if 0 < cfg.row_limit < len(table):
        # Spread out, since tables are often sorted by class; and whole ids, since an item may have several rows.
        picked = np.zeros(len(table), dtype=bool)
        picked[np.linspace(0, len(table) - 1, cfg.row_limit).astype(int)] = True
        table = table[table[cfg.id_col].isin(table[cfg.id_col][picked]) if cfg.id_col in table else picked]
    return table.reset_index(drop=True)
