"""Look for a run's validation rows in all that its model has learnt from, and say what is found."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.config.loading import for_fold
from foldwise.config.options import Config
from foldwise.core.errors import UsageError, first_few
from foldwise.store.leaks.hashing import EMPTY, hash_keys, is_among
from foldwise.store.leaks.overlap import shared_groups, shared_rows, shares_ids
from foldwise.store.leaks.record import Record
from foldwise.store.leaks.rows import Rows, is_numbered
from foldwise.store.leaks.time_folds import TimeFolds


class LeakRefused(UsageError):
    """The score would come from rows that the model has learnt from."""


@dataclass(frozen=True)
class Leak:
    mark: str  # a few words, for the result
    cause: str
    way_out: str

    def __str__(self) -> str:
        return f"{self.cause} {self.way_out}"

    def refusal(self) -> LeakRefused:
        return LeakRefused(f"{self} With allow_leak it goes on, and its scores are marked.")


@dataclass(frozen=True)
class Ancestor:
    """A model whose knowledge a run takes over."""

    record: Record
    kind: str  # as in "rows seen by pretrained_weights"
    name: str  # as in "a.pth trained on 14 rows"
    way_out: str


def leak_in_split(cfg: Config, train: pd.DataFrame, val: pd.DataFrame, trained: Rows | None = None) -> Leak | None:
    """Between a run's own tables. `trained` spares the hashing of `train`."""
    leak = _future_in_training(cfg, train, val) or groups_in_split(cfg, train, val)
    if leak:
        return leak
    one_table = is_one_table(cfg, train)
    if one_table and (cfg.fold_mode == "forward" or not _shared_values(train, val, cfg.id_col).any()):
        return None
    if trained is None:
        trained = Rows.of(cfg, train)
    rows = trained.alike(val, cfg.id_col)
    found = shared_rows(trained, rows, ids_recur=cfg.fold_mode == "forward", one_table=one_table)
    if not found.any():
        return None
    way_out = "Take them out of train_df, or give both tables the same fold column."
    if one_table:
        way_out = f"Remove the doubles, or make folds with `foldwise folds --group {cfg.id_col}`."
    cause = f"{_subject(cfg)} would leak: train_df has {_rows_in_words(found)}."
    if shares_ids(trained, rows.take(found)):
        ids = _examples(val[cfg.id_col], found)
        cause = f"{_subject(cfg)} shares ids with its training rows: {ids}. That leaks {_rows_in_words(found)}."
    return Leak("validation rows in train_df", cause, way_out)


def groups_in_split(cfg: Config, train: pd.DataFrame, val: pd.DataFrame) -> Leak | None:
    if cfg.fold_mode == "forward":  # the same shop or patient rightly comes back later
        return None
    found = _shared_values(train, val, cfg.group_col)
    if not found.any():
        return None
    groups = _examples(val[cfg.group_col], found)
    return Leak(
        f"groups of {cfg.group_col} on both sides",
        f"{_subject(cfg)} shares groups ({cfg.group_col}) with its training rows: {groups}.",
        f"Make folds with `foldwise folds --group {cfg.group_col}`.",
    )


def leak_from(ancestor: Ancestor, cfg: Config, val: pd.DataFrame) -> Leak | None:
    forward = cfg.fold_mode == "forward"
    for trained in ancestor.record.tables:
        rows = trained.alike(val, cfg.id_col)
        found = shared_rows(trained, rows, ids_recur=forward, one_table=False)
        if found.any():
            count = _rows_in_words(found)
            if trained.share_kept < 1:
                count = f"at least {count}"
            cause = f"{_subject(cfg)} would leak: {ancestor.name} trained on {count}{_ids(cfg, val, found)}."
            return Leak(f"validation rows seen by {ancestor.kind}", cause, ancestor.way_out)

        if forward or cfg.group_col not in val:
            continue
        groups = val[cfg.group_col]
        if shares_ids(trained, rows) and is_numbered(groups):
            continue  # other data, which counts its groups from the start as it does its rows
        found = shared_groups(trained, groups)
        if found.any():
            named = _examples(groups, found)
            cause = f"{_subject(cfg)} would leak: {ancestor.name} trained on its groups ({cfg.group_col}) {named}."
            return Leak(f"validation groups seen by {ancestor.kind}", cause, ancestor.way_out)
    return None


def is_one_table(cfg: Config, train: pd.DataFrame) -> bool:
    """Whether the training and the validation rows are two parts of one table."""
    if cfg.fold is None or "fold" not in train:
        return False
    paths = [for_fold(cfg, "train_df"), for_fold(cfg, "val_df")]
    return len({os.path.realpath(path) for path in paths if path}) <= 1


def _future_in_training(cfg: Config, train: pd.DataFrame, val: pd.DataFrame) -> Leak | None:
    path = for_fold(cfg, "val_df") or for_fold(cfg, "train_df")
    if cfg.fold is None or not path:
        return None
    time_folds = TimeFolds.beside(path)
    if time_folds is None or not time_folds.made(val, cfg.fold):
        return None
    later = time_folds.rows_in_the_future(train, cfg.fold)
    if not later:
        return None
    way_out = 'Set cfg.fold_mode = "forward".'
    if cfg.fold_mode == "forward":
        way_out = "Every fold trains on the rows under fold -1, so leave the late ones out."
    cause = (
        f"{_subject(cfg)} would train on {later:,} rows of its future: {path} has folds in the order of "
        f"{time_folds.column} (`folds --time`)."
    )
    return Leak("trained on the future", cause, way_out)


def _shared_values(train: pd.DataFrame, val: pd.DataFrame, column: str | None) -> np.ndarray:
    """For each validation row, whether a training row has its value. An empty cell is no value."""
    if column not in train or column not in val:
        return np.zeros(len(val), dtype=bool)
    known, asked = train[column], val[column]
    if not all(pd.api.types.infer_dtype(cells) == "string" for cells in (known, asked)):
        hashes = hash_keys(asked)
        return is_among(hashes, hash_keys(known)) & (hashes != EMPTY)
    # For text, pyarrow is three times as fast. Its hash table is of the second argument, so that is the shorter one.
    known_texts, asked_texts = (pa.array(cells, pa.large_string()) for cells in (known, asked))
    shared = known_texts.filter(pc.is_in(known_texts, asked_texts))
    shared = shared.filter(pc.not_equal(pc.utf8_trim_whitespace(shared), ""))
    return np.asarray(pc.is_in(asked_texts, shared, skip_nulls=True))


def _subject(cfg: Config) -> str:
    if cfg.fold is None:
        return "val_df"
    return f"Fold {cfg.fold}"


def _rows_in_words(found: np.ndarray) -> str:
    return f"{found.sum():,} of its {len(found):,} validation rows"


def _ids(cfg: Config, val: pd.DataFrame, found: np.ndarray) -> str:
    if cfg.id_col not in val:
        return ""
    return f" (ids {_examples(val[cfg.id_col], found)})"


def _examples(column: pd.Series, found: np.ndarray) -> str:
    return first_few(column[found].unique().tolist())
