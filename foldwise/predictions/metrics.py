"""Stock metrics, on scikit-learn and SciPy."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.predictions.table import class_columns, label_text, positive_class, rows_by_id, to_predictions


@dataclass
class Column:
    """One target's known values and their predictions.

    With `classes`, `truth` holds class numbers and `predicted` a probability per class. Classes that only the
    truth has come last, with probability 0.
    """

    truth: np.ndarray
    predicted: np.ndarray
    classes: list[str] | None = None

    @property
    def labels(self) -> np.ndarray:
        if self.classes:
            return self.predicted.argmax(axis=1)
        binary = np.isin(self.truth, (0, 1)).all() and self.predicted.max() < 1.5
        low, high = (0, 1) if binary else (self.truth.min(), self.truth.max())
        return np.clip(round_half_up(self.predicted), low, high)

    @property
    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Truth and prediction as numbers; for classes that are numbers, the expected value."""
        if not self.classes:
            return self.truth, self.predicted
        values = pd.to_numeric(pd.Series(self.classes), errors="coerce").to_numpy(float)
        if np.isnan(values).any():
            raise UsageError(f"This metric needs numbers, but the classes are {first_few(self.classes)}.")
        return values[self.truth], self.predicted @ values


def round_half_up(values: Any) -> np.ndarray:
    return np.floor(np.asarray(values) + 0.5)


def _sklearn() -> Any:
    from sklearn import metrics  # slow to import, and needed only when there is something to score

    return metrics


def _ranking(name: str) -> Callable[[Column], float]:
    """A binary score; with more classes, its mean over the classes that occur, each against the rest."""

    def score(column: Column) -> float:
        function = getattr(_sklearn(), name)
        present = np.unique(column.truth)
        if len(present) < 2:
            return math.nan
        if not column.classes:
            return function(column.truth, column.predicted)
        chosen = [positive_class(column.classes)] if len(column.classes) == 2 else present
        return float(np.mean([function(column.truth == k, column.predicted[:, k]) for k in chosen]))

    return score


def _log_loss(column: Column) -> float:
    if not column.classes:
        return _sklearn().log_loss(column.truth, column.predicted, labels=[0, 1])
    probabilities = column.predicted / column.predicted.sum(axis=1, keepdims=True)
    return _sklearn().log_loss(column.truth, probabilities, labels=range(len(column.classes)))


def _f1(column: Column) -> float:
    binary = len(column.classes) == 2 if column.classes else np.isin([column.truth, column.labels], (0, 1)).all()
    if not binary:
        return _sklearn().f1_score(column.truth, column.labels, average="macro", zero_division=0)
    positive = positive_class(column.classes) if column.classes else 1
    return _sklearn().f1_score(column.truth == positive, column.labels == positive, zero_division=0)


def _kappa(column: Column) -> float:
    truth, labels = column.truth, column.labels
    if column.classes:
        grades = pd.to_numeric(pd.Series(column.classes), errors="coerce")
        if grades.notna().all():  # else the columns' order is the order of the grades
            truth, labels = grades.to_numpy()[truth], grades.to_numpy()[labels]
    return _sklearn().cohen_kappa_score(truth, labels, weights="quadratic")


def _map_at(k: int) -> Callable[[Column], float]:
    def score(column: Column) -> float:
        if not column.classes:
            raise UsageError("map@k needs a probability column for each class.")
        hits = np.argsort(-column.predicted, axis=1, kind="stable")[:, :k] == column.truth[:, None]
        return float((hits / np.arange(1, hits.shape[1] + 1)).sum(axis=1).mean())

    return score


def _regression(name: str) -> Callable[[Column], float]:
    return lambda column: getattr(_sklearn(), name)(*column.numbers)


def _rmsle(column: Column) -> float:
    truth, predicted = column.numbers
    return _sklearn().root_mean_squared_log_error(truth, predicted.clip(min=0))


def _correlation(name: str) -> Callable[[Column], float]:
    def score(column: Column) -> float:
        from scipy import stats

        return getattr(stats, name)(*column.numbers).statistic if len(column.truth) > 1 else math.nan

    return score


@dataclass(frozen=True)
class Metric:
    score: Callable[[Column], float]
    mode: str
    wants: str  # what a submission holds for it: "labels", "probabilities", "numbers" or "ranking"
    k: int = 0


METRICS = {
    "accuracy": Metric(lambda column: _sklearn().accuracy_score(column.truth, column.labels), "max", "labels"),
    "log_loss": Metric(_log_loss, "min", "probabilities"),
    "roc_auc": Metric(_ranking("roc_auc_score"), "max", "probabilities"),
    "average_precision": Metric(_ranking("average_precision_score"), "max", "probabilities"),
    "f1": Metric(_f1, "max", "labels"),
    "qwk": Metric(_kappa, "max", "labels"),
    "mse": Metric(_regression("mean_squared_error"), "min", "numbers"),
    "rmse": Metric(_regression("root_mean_squared_error"), "min", "numbers"),
    "rmsle": Metric(_rmsle, "min", "numbers"),
    "mae": Metric(_regression("mean_absolute_error"), "min", "numbers"),
    "r2": Metric(_regression("r2_score"), "max", "numbers"),
    "pearson": Metric(_correlation("pearsonr"), "max", "numbers"),
    "spearman": Metric(_correlation("spearmanr"), "max", "numbers"),
}
_ALIASES = {"acc": "accuracy", "logloss": "log_loss", "auc": "roc_auc", "ap": "average_precision"} | {
    "kappa": "qwk",
    "quadratic_kappa": "qwk",
}


def find_metric(name: str | None) -> Metric | None:
    name = (name or "").lower().replace("-", "_").replace(" ", "_")
    if match := re.fullmatch(r"map@?([1-9]\d*)", name):
        return Metric(_map_at(int(match[1])), "max", "ranking", int(match[1]))
    return METRICS.get(_ALIASES.get(name, name))


def require_metric(name: str) -> Metric:
    if metric := find_metric(name):
        return metric
    known = [*METRICS, "map@3"]
    hint = did_you_mean(name, known) or f" The stock metrics are {', '.join(known)}."
    raise UsageError(f"{name} is no stock metric, and there is no metrics/{name}.py.{hint}")


def stock_metric(cfg: Config, predictions: Any, df: pd.DataFrame) -> dict[str, float] | None:
    """`cfg.metric` as `score`, and `cfg.extra_metrics`. With several targets, each column and their mean."""
    metrics = {name: require_metric(name) for name in [*as_list(cfg.metric), *as_list(cfg.extra_metrics)]}
    if not metrics:
        return None
    targets = as_list(cfg.target_cols)
    if not targets or not isinstance(df, pd.DataFrame):
        raise UsageError("A stock metric needs target_cols, and a dataset whose df is a table that has them.")
    if isinstance(predictions, dict):
        raise UsageError("A stock metric needs predictions: set post_process_pipeline, to pp_stock for example.")
    if not isinstance(predictions, pd.DataFrame):
        predictions = to_predictions(cfg, df, predictions)
    if cfg.id_col in predictions and cfg.id_col in df and predictions[cfg.id_col].is_unique:
        predictions = rows_by_id(predictions, df[cfg.id_col], str(cfg.id_col), "the table")
    elif len(predictions) != len(df):
        raise UsageError(f"There are {len(predictions)} predictions for {len(df)} rows.")

    columns = {target: target_column(cfg, predictions, df, target) for target in targets}
    scores = {}
    for name, metric in metrics.items():
        by_target = {target: _score(metric, column) for target, column in columns.items()}
        # A column that has no score, such as an AUC with one class, stays out. A NaN prediction spoils the mean.
        counted = [s for t, s in by_target.items() if not math.isnan(s) or not np.isfinite(columns[t].predicted).all()]
        scores[name] = float(np.mean(counted)) if counted else math.nan
        if len(targets) > 1:
            scores |= {f"{name}_{target}": score for target, score in by_target.items()}
    return ({"score": scores[cfg.metric]} if cfg.metric else {}) | scores


def _score(metric: Metric, column: Column) -> float:
    if not len(column.truth) or not np.isfinite(column.predicted).all():
        return math.nan
    with warnings.catch_warnings(action="ignore"):  # they warn of what the NaN already says
        return float(metric.score(column))


def target_column(cfg: Config, predictions: pd.DataFrame, df: pd.DataFrame, target: str) -> Column:
    if target not in df:
        raise UsageError(f"The table has no column {target}.{did_you_mean(target, df.columns)}")
    known = df[target].notna().to_numpy()
    truth = df[target][known]
    by_class = class_columns(predictions, target, cfg)
    if by_class:
        probabilities = predictions[list(by_class.values())].to_numpy(float)[known]
    elif target not in predictions:
        raise UsageError(f"The predictions have no column {target} or {target}_<class>: {first_few(predictions)}.")
    elif not pd.api.types.is_numeric_dtype(predictions[target]):  # labels, spelled out
        one_hot = pd.get_dummies(predictions[target][known].map(label_text))
        by_class, probabilities = dict.fromkeys(one_hot.columns, target), one_hot.to_numpy(float)
    elif not pd.api.types.is_numeric_dtype(truth := truth.infer_objects()) and len(truth):
        raise UsageError(f"{target} holds classes such as {truth.iloc[0]!r}, so it needs columns {target}_<class>.")
    else:
        return Column(truth.to_numpy(float), predictions[target].to_numpy(float)[known])

    codes, names = pd.factorize(truth)
    names = [label_text(name) for name in names]
    if names and not by_class.keys() & names and len(by_class) > 1 and len(names) > 1:
        raise UsageError(f"{target} holds {first_few(names)}, but the predicted classes are {first_few(by_class)}.")
    classes = [*by_class, *(name for name in dict.fromkeys(names) if name not in by_class)]
    numbers = np.array([classes.index(name) for name in names], dtype=int)[codes]
    return Column(numbers, np.pad(probabilities, ((0, 0), (0, len(classes) - len(by_class)))), classes)


def as_scores(value: Any) -> dict[str, float]:
    """What a `calc_metric` returned, as numbers by name."""
    if value is None:
        return {}
    scores: dict[str, float] = {}
    for key, item in (value if isinstance(value, dict) else {"score": value}).items():
        if isinstance(item, dict):
            scores |= {f"{key}_{name}": number for name, number in as_scores(item).items()}
        elif isinstance(item, int | float) or (hasattr(item, "item") and math.prod(item.shape) == 1):
            scores[str(key)] = float(item.item() if hasattr(item, "item") else item)
        elif key == "score" and item is not None:
            raise TypeError(f"calc_metric must give a number as the score, not a {type(item).__name__}.")
    return scores
