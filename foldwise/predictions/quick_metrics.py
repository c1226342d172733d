"""The commonest stock metrics in plain NumPy. A search scores thousands of times, which scikit-learn is slow at."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from foldwise.predictions.metrics import METRICS, Column, Metric
from foldwise.predictions.table import positive_class


def _squared(column: Column) -> np.ndarray:
    return np.square(np.subtract(*column.numbers))


def _squared_log(column: Column) -> np.ndarray:
    truth, predicted = column.numbers
    return np.square(np.log1p(truth) - np.log1p(predicted.clip(min=0)))


def _surprise(column: Column) -> np.ndarray:
    truth, predicted = column.truth, column.predicted
    if column.classes:
        chance = predicted[np.arange(len(truth)), truth] / predicted.sum(axis=1)
    else:
        chance = np.where(truth == 1, predicted, 1 - predicted)
    return -np.log(chance.clip(np.finfo(float).eps, 1 - np.finfo(float).eps))


# The stock metrics that are a mean over rows: each row's term, and the power of their mean.
MEANS: dict[Metric, tuple[Callable[[Column], np.ndarray], float]] = {
    METRICS["mse"]: (_squared, 1),
    METRICS["rmse"]: (_squared, 0.5),
    METRICS["rmsle"]: (_squared_log, 0.5),
    METRICS["mae"]: (lambda column: np.abs(np.subtract(*column.numbers)), 1),
    METRICS["accuracy"]: (lambda column: column.labels == column.truth, 1),
    METRICS["log_loss"]: (_surprise, 1),
}


def _confusion(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The labels that occur, in order, and the counts by true and predicted label."""
    codes, labels = pd.factorize(np.concatenate([column.truth, column.labels]), sort=True)
    truth, predicted = codes.reshape(2, -1)
    return labels, np.bincount(truth * len(labels) + predicted, minlength=len(labels) ** 2).reshape(len(labels), -1)


def _f1(column: Column) -> float:
    labels, counts = _confusion(column)
    by_label = 2 * counts.diagonal() / (counts.sum(axis=0) + counts.sum(axis=1))
    if len(column.classes) == 2 if column.classes else set(labels) <= {0, 1}:
        return by_label[labels == (positive_class(column.classes) if column.classes else 1)].sum()
    return by_label.mean()


def _kappa(column: Column) -> float:
    labels, counts = _confusion(column)
    grades = np.asarray(pd.to_numeric(column.classes, errors="coerce"), float)[labels] if column.classes else labels
    places = np.arange(len(labels)) if np.isnan(grades).any() else grades.argsort().argsort()
    costs = np.subtract.outer(places, places) ** 2
    by_chance = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return 1 - (costs * counts).sum() / (costs * by_chance).sum()


def _auc(column: Column) -> float:
    def against_the_rest(chosen: np.ndarray, predicted: np.ndarray) -> float:
        own, rest = np.sort(predicted[chosen]), np.sort(predicted[~chosen])
        wins = sum(rest.searchsorted(own, side).sum() for side in ("left", "right")) / 2  # a tie is half a win
        return wins / (len(own) * len(rest))

    if column.truth.min() == column.truth.max():
        return math.nan
    if not column.classes:
        return against_the_rest(column.truth == column.truth.max(), column.predicted)
    classes = [positive_class(column.classes)] if len(column.classes) == 2 else np.unique(column.truth)
    return float(np.mean([against_the_rest(column.truth == k, column.predicted[:, k]) for k in classes]))


_OTHERS = {METRICS["f1"]: _f1, METRICS["qwk"]: _kappa, METRICS["roc_auc"]: _auc}


def quick_score(metric: Metric, column: Column) -> float:
    if metric in MEANS:
        terms, power = MEANS[metric]
        return terms(column).mean() ** power
    return _OTHERS.get(metric, metric.score)(column)
