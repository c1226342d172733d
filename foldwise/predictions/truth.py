"""The labelled rows that an experiment is validated on."""

import os
from functools import cached_property

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.predictions.keys import has_key, ids_of, key_name, positions_of
from foldwise.predictions.splits import read_config_table, validated_folds, validation_rows
from foldwise.predictions.table import Predictions


class Truth:
    """Reads `val_df`, or else `train_df`, when first asked."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.key = "train_df"
        if cfg.val_df:
            self.key = "val_df"
        self._folds_by_path: dict[str, pd.DataFrame] = {}  # a row of each fold, for the tables that were read

    @cached_property
    def table(self) -> pd.DataFrame:
        """The whole table. Of a list by fold, each file gives its own fold's rows."""
        paths = getattr(self.cfg, self.key)
        if not paths:
            raise UsageError("The config names no train_df or val_df, so there is no table of folds and targets.")
        if not isinstance(paths, list):
            return self._read(self.key, paths)
        parts = []
        for fold, path in enumerate(paths):
            rows = validation_rows(self._read(self.key, path), fold)
            parts.append(rows.assign(fold=fold))
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def folds(self) -> list[int]:
        """The folds that a whole cross-validation has."""
        cfg = self.cfg
        forward = cfg.fold_mode == "forward"
        table = self.table
        val_df_has_folds = cfg.val_df and "fold" in table
        if cfg.train_df and (forward or not val_df_has_folds):
            table = self._folds_of_training_table(as_list(cfg.train_df)[0])
            is_split_already = cfg.val_df or "fold" not in table
            if isinstance(cfg.train_df, list) and is_split_already and not forward:
                return list(range(len(cfg.train_df)))
        if "fold" not in table:
            raise UsageError(
                f"train_df has no fold column.{did_you_mean('fold', table.columns)} Add one with `foldwise folds`."
            )
        return validated_folds(table, cfg.fold_mode)

    @cached_property
    def validated(self) -> pd.DataFrame:
        """The rows that a whole OOF has."""
        table = self.table
        if not has_key(table, self.cfg.id_col):
            raise UsageError(f"{self.key} has no column {key_name(self.cfg.id_col)} (id_col) to join predictions by.")
        is_holdout = self.cfg.fold is None and self.cfg.val_df
        if is_holdout or "fold" not in table:
            return table
        return table[table["fold"].isin(self.folds)].reset_index(drop=True)

    def pair(self, oof: Predictions) -> tuple[Predictions, pd.DataFrame]:
        """The OOF's rows and the table's, side by side in the table's order. An id's row repeats as the table's do."""
        rows = self.validated
        positions = positions_of(ids_of(rows, self.cfg.id_col), oof.ids)
        predicted = positions >= 0
        if not predicted.all():
            rows = rows[predicted].reset_index(drop=True)
            positions = positions[predicted]
        unknown = oof.ids[np.bincount(positions, minlength=len(oof)) == 0]
        if len(unknown):
            raise UsageError(f"{oof.name} has ids that {self.key} does not validate on: {first_few(unknown)}.")
        return oof.take(positions).with_keys_of(rows), rows

    def join(self, oof: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """`pair` for a notebook's DataFrame."""
        paired, rows = self.pair(Predictions.from_frame(oof, self.cfg, "the OOF"))
        return paired.roles.attach_to(paired.frame), rows

    def _folds_of_training_table(self, path: str) -> pd.DataFrame:
        """All of them, also those that a short list has no table for, so that such an experiment is never whole."""
        if path not in self._folds_by_path:
            self._read("train_df", path)
        return self._folds_by_path[path]

    def _read(self, key: str, path: str) -> pd.DataFrame:
        file = os.path.expanduser(path)
        if not os.path.exists(file):
            raise UsageError(f"{key} is {path}, which does not exist. Run this in the competition folder.")
        table = read_config_table(self.cfg, file)
        self._folds_by_path[path] = table.head(0)
        if "fold" in table:
            self._folds_by_path[path] = table.drop_duplicates("fold")
        return table
