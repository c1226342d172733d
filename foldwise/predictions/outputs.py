"""From a model's outputs to the DataFrame that a postprocess returns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.classes import class_column, label_text


def to_predictions(cfg: Config, df: pd.DataFrame, values: Any, classes: Iterable[Any] | None = None) -> pd.DataFrame:
    """Put a model's outputs beside the ids of `df`.

    `values` maps each target to its numbers, or to `(probabilities, classes)`. Or it is one array: a column per
    target, or for a single target a column per class (`classes`, else 0, 1, ...).
    """
    if not isinstance(values, Mapping):
        values = _by_target(cfg, _as_numpy(values), classes)

    columns: dict[Any, np.ndarray] = {}
    if cfg.id_col in df:
        columns[cfg.id_col] = df[cfg.id_col].to_numpy()
    for target, value in values.items():
        if isinstance(value, tuple):
            columns |= _probability_columns(target, _as_numpy(value[0]), value[1])
        else:
            columns[target] = _as_numpy(value).reshape(-1)
    for column in columns.values():
        if len(column) != len(df):
            raise UsageError(f"There are {len(column)} predictions for {len(df)} rows.")
    return pd.DataFrame(columns)


def is_predictions(cfg: Config, value: Any) -> bool:
    """Whether a postprocess returned something for each id."""
    return isinstance(value, pd.DataFrame) and cfg.id_col in value and value.shape[1] > 1


def _by_target(cfg: Config, array: np.ndarray, classes: Iterable[Any] | None) -> dict[str, Any]:
    targets = as_list(cfg.target_cols)
    array = array.reshape(len(array), -1)
    width = array.shape[1]
    if len(targets) == 1 and width > 1:
        if classes is None:
            classes = range(width)
        return {targets[0]: (array, classes)}
    if width != len(targets):
        raise UsageError(f"The model gives {width} values a row, but target_cols is {cfg.target_cols}.")
    return dict(zip(targets, array.T, strict=True))


def _probability_columns(target: str, probabilities: np.ndarray, classes: Iterable[Any]) -> dict[str, np.ndarray]:
    names = [class_column(target, label_text(label)) for label in classes]
    if probabilities.shape[1] != len(names):
        raise UsageError(f"{target} has {len(names)} classes, but {probabilities.shape[1]} probabilities a row.")
    return dict(zip(names, probabilities.T, strict=True))


def _as_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor
        return values.detach().cpu().numpy()
    return np.asarray(values)
