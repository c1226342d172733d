"""The labelled rows that an experiment is validated on."""

import os
from functools import cached_property

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.tables import read_table
from foldwise.predictions.averaging import positions_of


class Truth:
    """Reads `val_df`, or else `train_df`, when first asked."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.key = "val_df" if cfg.val_df else "train_df"

    def _read(self, key: str, path: str) -> pd.DataFrame:
        if not os.path.exists(path := os.path.expanduser(path)):
            raise UsageError(f"{key} is {path}, which does not exist. Run this in the competition folder.")
        cfg = self.cfg
        return read_table(path, cfg.id_col, label_cols=as_list(cfg.target_cols), encoding=cfg.table_encoding)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The whole table. Of a list by fold, each file gives its own fold's rows."""
        paths = getattr(self.cfg, self.key)
        if not paths:
            raise UsageError("The config names no train_df or val_df, so there is no table of folds and targets.")
        if not isinstance(paths, list):
            return self._read(self.key, paths)
        tables = enumerate(self._read(self.key, path) for path in paths)
        rows = [table[table["fold"] == k] if "fold" in table else table.assign(fold=k) for k, table in tables]
        return pd.concat(rows, ignore_index=True)

    @cached_property
    def folds(self) -> list[int]:
        """The folds that a whole cross-validation has."""
        cfg = self.cfg
        forward = cfg.fold_mode == "forward"
        table = self.table
        if cfg.train_df and (forward or "fold" not in table):
            if isinstance(cfg.train_df, list) and not forward:
                return list(range(len(cfg.train_df)))
            table = self._read("train_df", as_list(cfg.train_df)[0])
        if "fold" not in table:
            raise UsageError(
                f"train_df has no fold column.{did_you_mean('fold', table.columns)} Add one with `foldwise folds`."
            )
        folds = sorted(int(fold) for fold in table["fold"].unique())
        return [fold for fold in folds[forward:] if fold >= 0]  # the earliest rows have no past to train on

    @cached_property
    def validated(self) -> pd.DataFrame:
        """The rows that a whole OOF has."""
        table = self.table
        if self.cfg.id_col not in table:
            raise UsageError(f"{self.key} has no column {self.cfg.id_col} (id_col) to join predictions by.")
        if "fold" not in table or (self.cfg.fold is None and self.cfg.val_df):
            return table
        return table[table["fold"].isin(self.folds)].reset_index(drop=True)

    def join(self, oof: pd.DataFrame, name: str = "the OOF") -> tuple[pd.DataFrame, pd.DataFrame]:
        """The OOF's rows and the table's, side by side in the table's order. An id's row repeats as the table's do."""
        table, id_col = self.validated, self.cfg.id_col
        positions = positions_of(table[id_col], oof[id_col])
        found = positions >= 0
        used = np.bincount(positions[found], minlength=len(oof)) > 0
        if not used.all():
            raise UsageError(f"{name} has ids that {self.key} does not validate on: {first_few(oof[id_col][~used])}.")
        rows = table if found.all() else table[found].reset_index(drop=True)
        return oof.iloc[positions[found]].reset_index(drop=True).assign(**{str(id_col): rows[id_col]}), rows
