"""From a model's outputs to the DataFrame that a postprocess returns."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.arrays import as_cells, as_numpy
from foldwise.predictions.classes import class_column, label_text
from foldwise.predictions.keys import has_key
from foldwise.predictions.table.roles import Roles


def to_predictions(cfg: Config, df: pd.DataFrame, values: Any, classes: Iterable[Any] | None = None) -> pd.DataFrame:
    """Put a model's outputs beside the ids of `df`.

    `values` maps each target to its values, or to `(probabilities, classes)`. Or it is one array: a column per
    target, or for a single target a column per class (`classes`, else 0, 1, ...). Where each row has more than one
    dimension, or the rows come as a list of arrays, the target's column holds an array in each row.
    """
    if not isinstance(values, Mapping):
        values = _by_target(cfg, values, classes)

    columns: dict[Any, np.ndarray] = {}
    if has_key(df, cfg.id_col):
        columns = {name: df[name].to_numpy() for name in as_list(cfg.id_col)}
    recorded = {}
    for target, value in values.items():
        if isinstance(value, tuple):
            recorded[target] = [label_text(label) for label in value[1]]
            columns |= _probability_columns(target, as_numpy(value[0]), recorded[target])
        else:
            columns[target] = _column(value, len(df))
    for column in columns.values():
        if len(column) != len(df):
            raise UsageError(f"There are {len(column)} predictions for {len(df)} rows.")
    return Roles(recorded).attach_to(pd.DataFrame(columns))


def is_predictions(cfg: Config, value: Any) -> bool:
    """Whether a postprocess returned something for each id."""
    if not isinstance(value, pd.DataFrame) or not has_key(value, cfg.id_col):
        return False
    return value.shape[1] > len(as_list(cfg.id_col))


def _column(values: Any, rows: int) -> np.ndarray:
    if _are_ragged(values):
        return as_cells([as_numpy(row) for row in values])
    array = as_numpy(values)
    if len(array) == rows and array.size > rows:
        return as_cells(array)
    return array.reshape(-1)


def _are_ragged(values: Any) -> bool:
    """Whether they come as a list with an array for each row. Rows of one value each are numbers."""
    if not isinstance(values, list) or not all(getattr(row, "ndim", 0) for row in values):
        return False
    return any(math.prod(row.shape) != 1 for row in values)


def _by_target(cfg: Config, values: Any, classes: Iterable[Any] | None) -> dict[str, Any]:
    targets = as_list(cfg.target_cols)
    if _are_ragged(values) and len({row.shape for row in values}) > 1:
        return _arrays_by_target(cfg, values)
    array = as_numpy(values)
    if sum(length > 1 for length in array.shape[1:]) > 1:
        return _arrays_by_target(cfg, array)

    array = array.reshape(len(array), -1)
    width = array.shape[1]
    if len(targets) == 1 and width > 1:
        if classes is None:
            classes = range(width)
        return {targets[0]: (array, classes)}
    if width != len(targets):
        raise UsageError(f"The model gives {width} values a row, but target_cols is {cfg.target_cols}.")
    return dict(zip(targets, array.T, strict=True))


def _arrays_by_target(cfg: Config, rows: Any) -> dict[str, Any]:
    """With several targets, each takes one place along the arrays' first dimension."""
    targets = as_list(cfg.target_cols)
    if len(targets) == 1:
        return {targets[0]: rows}
    if not targets or any(len(row) != len(targets) for row in rows):
        shape = tuple(rows[0].shape)
        raise UsageError(f"The model gives an array of shape {shape} a row, but target_cols is {cfg.target_cols}.")
    return {target: [row[place] for row in rows] for place, target in enumerate(targets)}


def _probability_columns(target: str, probabilities: np.ndarray, classes: list[str]) -> dict[str, np.ndarray]:
    names = [class_column(target, name) for name in classes]
    if probabilities.shape[1] != len(names):
        raise UsageError(f"{target} has {len(names)} classes, but {probabilities.shape[1]} probabilities a row.")
    return dict(zip(names, probabilities.T, strict=True))
