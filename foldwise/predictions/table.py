"""The predictions table: an id, a column per numeric target, and a `{target}_{class}` column per class."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, first_few


def to_predictions(cfg: Config, df: pd.DataFrame, values: Any, classes: Iterable[Any] | None = None) -> pd.DataFrame:
    """Put a model's outputs beside the ids of `df`.

    `values` maps each target to its numbers, or to `(probabilities, classes)`. Or it is one array: a column per
    target, or for a single target a column per class (`classes`, else 0, 1, ...).
    """
    if not isinstance(values, Mapping):
        array, targets = np.asarray(_numpy(values)), as_list(cfg.target_cols)
        array = array.reshape(len(array), -1)
        if len(targets) == 1 and array.shape[1] > 1:
            values = {targets[0]: (array, range(array.shape[1]) if classes is None else classes)}
        elif array.shape[1] == len(targets):
            values = dict(zip(targets, array.T, strict=True))
        else:
            raise UsageError(f"The model gives {array.shape[1]} values a row, but target_cols is {cfg.target_cols}.")

    columns = {cfg.id_col: df[cfg.id_col].to_numpy()} if cfg.id_col in df else {}
    for target, value in values.items():
        if isinstance(value, tuple):
            probabilities, names = _numpy(value[0]), [label_text(name) for name in value[1]]
            if probabilities.shape[1] != len(names):
                raise UsageError(
                    f"{target} has {len(names)} classes, but {probabilities.shape[1]} probabilities a row."
                )
            columns |= {f"{target}_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
        else:
            columns[target] = _numpy(value).reshape(-1)
    if lengths := {len(column) for column in columns.values()} - {len(df)}:
        raise UsageError(f"There are {lengths.pop()} predictions for {len(df)} rows.")
    return pd.DataFrame(columns)


def _numpy(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)


def is_predictions(cfg: Config, value: Any) -> bool:
    return isinstance(value, pd.DataFrame) and cfg.id_col in value and value.shape[1] > 1


def label_text(label: Any) -> str:
    """A class as column names spell it. Gaps make pandas read the label 3 as 3.0."""
    return str(int(label)) if isinstance(label, float | np.floating) and float(label).is_integer() else str(label)


def class_columns(predictions: pd.DataFrame, target: str, cfg: Config) -> dict[str, str]:
    """The probability columns of a target, by class. Empty for a numeric target."""
    if target in predictions and pd.api.types.is_numeric_dtype(predictions[target]):
        return {}
    longer = tuple(other for other in as_list(cfg.target_cols) if other.startswith(f"{target}_"))
    return {
        column.removeprefix(f"{target}_"): column
        for column in map(str, predictions.columns)
        if column.startswith(f"{target}_")
        and column not in (cfg.id_col, *longer)
        and not column.startswith(tuple(f"{other}_" for other in longer))
        and pd.api.types.is_numeric_dtype(predictions[column])
    }


def positive_class(classes: list[str]) -> int:
    """Of two classes, the one whose probability is the prediction: the later in scikit-learn's order."""
    numbers = pd.to_numeric(pd.Series(classes), errors="coerce")
    return int(np.argmax(numbers.to_numpy() if numbers.notna().all() else np.argsort(np.argsort(classes))))


def rows_by_id(predictions: pd.DataFrame, ids: pd.Series, id_col: str, what: str) -> pd.DataFrame:
    """The predictions' rows in the order of `ids`, each of which must be there exactly once."""
    have, want = predictions[id_col], ids
    if have.dtype != want.dtype:
        have, want = have.astype(str), want.astype(str)
    if len(have) == len(want) and np.array_equal(have.to_numpy(), want.to_numpy()) and have.is_unique:
        return predictions.reset_index(drop=True)
    if not have.is_unique:
        raise UsageError(f"The predictions hold these ids twice: {first_few(have[have.duplicated()].unique())}.")
    positions = pd.Index(have).get_indexer(want)
    if (positions < 0).any():
        lacking = want[positions < 0].astype(str).replace("", "an empty one")
        raise UsageError(f"The predictions lack these ids of {what}: {first_few(lacking)}.")
    return predictions.iloc[positions].reset_index(drop=True)
