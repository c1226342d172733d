"""A table's target columns as arrays: classes as their indices, and numbers as they are. Either may have gaps."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw

TASKS = ("multiclass", "multilabel", "regression")
MISSING = -100  # the class index that torch's cross entropy ignores


@dataclass
class Targets:
    values: np.ndarray  # a class index for each row, or a number for each row and target
    classes: list[Any] | None = None

    @property
    def n_outputs(self) -> int:
        if self.classes is None:
            return self.values.shape[1]
        return len(self.classes)


def read_targets(df: pd.DataFrame, cfg: fw.Config, mode: str) -> Targets:
    """The targets of `df`, as `cfg.task` means them."""
    if cfg.task not in TASKS:
        raise fw.UsageError(
            f"task is {cfg.task!r}, and must be multiclass (one column of classes), multilabel or regression."
        )
    if cfg.task == "multiclass":
        columns = target_columns(cfg)
        if len(columns) != 1:
            raise fw.UsageError("The task multiclass takes one column in target_cols. For several, use multilabel.")
        classes = find_classes(cfg)
        return Targets(class_indices(df, classes)[:, 0], classes[columns[0]])

    values = numeric_targets(df, cfg, mode)
    if cfg.task == "multilabel" and ((values < 0) | (values > 1)).any():
        raise fw.UsageError("Multilabel targets must lie between 0 and 1.")
    return Targets(values)


def target_columns(cfg: fw.Config) -> list[str]:
    if not cfg.target_cols:
        raise fw.UsageError("Set target_cols to the columns to predict.")
    return fw.as_list(cfg.target_cols)


def find_classes(cfg: fw.Config) -> dict[str, list[Any]]:
    """Each target's classes: the config's, or those of the whole training table, so that all folds agree.

    They are saved with the run, which then predicts without that table.
    """
    if cfg.use_assets:
        return saved_classes(cfg)
    classes = fw.target_classes(cfg)
    if cfg.rank == 0:
        cfg.assets_dir.mkdir(parents=True, exist_ok=True)
        (cfg.assets_dir / "classes.json").write_text(json.dumps(classes))
    return classes


def saved_classes(cfg: fw.Config) -> dict[str, list[Any]]:
    saved = json.loads((cfg.assets_dir / "classes.json").read_text())
    if isinstance(saved, list):  # as the image recipe of foldwise 0.1.0 stored them
        return {target_columns(cfg)[0]: saved}
    return saved


def class_indices(df: pd.DataFrame, classes: dict[str, list[Any]]) -> np.ndarray:
    """A column for each target. A label that is absent, or is none of the classes, is MISSING."""
    labels = df.reindex(columns=list(classes))
    columns = []
    for target, names in classes.items():
        columns.append(fw.class_indices(labels[target], names, missing=MISSING))
    return np.column_stack(columns).astype(np.int64)


def numeric_targets(df: pd.DataFrame, cfg: fw.Config, mode: str) -> np.ndarray:
    """A column for each target, with NaN in the gaps. Only training needs the columns to be there."""
    cells = df.reindex(columns=target_columns(cfg))
    numbers = cells.apply(pd.to_numeric, errors="coerce").astype("float32")
    for target in cells:
        is_given = cells[target].notna()
        if mode == "train" and not is_given.any():
            raise fw.UsageError(f"target_cols names {target}, but the training rows have no such values.")
        wrong = cells[target][is_given & ~np.isfinite(numbers[target])]
        if len(wrong):
            raise fw.UsageError(f"{target} must hold finite numbers, but has '{wrong.iloc[0]}'.")
    return numbers.to_numpy()
