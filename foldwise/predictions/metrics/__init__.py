"""The stock metrics. To add one, write its function here and list it in `METRICS`.

A blend's search and the bootstrap score thousands of times, so the common ones are plain NumPy, and what a metric
refuses is a function apart, which a search need not repeat. scikit-learn and SciPy are slow to import, so the metrics
that call them import them.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
import pandas as pd

from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.predictions.classes import positive_class
from foldwise.predictions.masks.overlap import dice, iou
from foldwise.predictions.metrics.by_row import ByRow, entity_f1, mask_overlap
from foldwise.predictions.metrics.grades import step_of
from foldwise.predictions.metrics.rankings import average_precisions
from foldwise.predictions.metrics.target_values import TargetValues

_EPSILON = np.finfo(float).eps
_ROUNDING_ERROR = 1e-3  # of a probability, which may be a sum in half precision


@dataclass(frozen=True)
class MeanOverRows:
    """A score that is a power of the mean of a term for each row. The bootstrap works the terms out only once."""

    terms: Callable[[TargetValues], np.ndarray]
    power: float = 1

    def __call__(self, values: TargetValues) -> float:
        return self.terms(values).mean() ** self.power


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[TargetValues], float]
    mode: Literal["max", "min"]
    wants: Literal["labels", "probabilities", "numbers", "ranking", "masks", "entities"]  # what a submission holds
    check: Callable[[TargetValues], None] | None = None  # raises a ValueError for what it cannot score
    aliases: tuple[str, ...] = ()
    order_only: bool = False  # ranks score as the predictions do
    graded: bool = False  # its classes have an order
    top_k: int = 0  # the length of a ranking
    by_row: ByRow | None = None  # scores in place of `score`, where each row holds an array

    @property
    def needs_true_probabilities(self) -> bool:
        return self.wants == "probabilities" and not self.order_only


def squared_errors(values: TargetValues) -> np.ndarray:
    truth, predicted = values.numbers()
    return np.square(truth - predicted)


def absolute_errors(values: TargetValues) -> np.ndarray:
    truth, predicted = values.numbers()
    return np.abs(truth - predicted)


def squared_log_errors(values: TargetValues) -> np.ndarray:
    truth, predicted = values.numbers()
    return np.square(np.log1p(truth) - np.log1p(predicted.clip(min=0)))


def r2(values: TargetValues) -> float:
    from sklearn.metrics import r2_score

    return r2_score(*values.numbers())


def pearson(values: TargetValues) -> float:
    from scipy.stats import pearsonr

    if len(values.truth) < 2:
        return math.nan
    return pearsonr(*values.numbers()).statistic


def spearman(values: TargetValues) -> float:
    from scipy.stats import spearmanr

    if len(values.truth) < 2:
        return math.nan
    return spearmanr(*values.numbers()).statistic


def right_labels(values: TargetValues) -> np.ndarray:
    return values.labels() == values.truth


def f1(values: TargetValues) -> float:
    """That of the positive class where there are two, and else the mean over the labels that occur."""
    labels, truth, predicted = _places_among_labels(values.truth, values.labels())
    hits = np.bincount(truth[truth == predicted], minlength=len(labels))
    counts = np.bincount(truth, minlength=len(labels)) + np.bincount(predicted, minlength=len(labels))
    by_label = 2 * hits / counts
    if values.classes and len(values.classes) == 2:
        return by_label[labels == positive_class(values.classes)].sum()
    if values.positive is not None and len(labels) <= 2:
        return by_label[labels == values.positive].sum()
    if not values.classes and set(labels) <= {0, 1}:
        return by_label[labels == 1].sum()
    return by_label.mean()


def quadratic_kappa(values: TargetValues) -> float:
    """A mistake costs the square of its distance, whichever grades occur between the two."""
    truth, predicted = _grades(values)
    cost_by_chance = truth.var() + predicted.var() + (truth.mean() - predicted.mean()) ** 2
    if cost_by_chance < _EPSILON:
        return math.nan
    return 1 - np.square(truth - predicted).mean() / cost_by_chance


def _grades(values: TargetValues) -> tuple[np.ndarray, np.ndarray]:
    """True and predicted."""
    if not values.classes:
        return values.truth, values.labels()
    if values.grades is None:
        raise ValueError(f"it needs the order of {first_few(values.classes)}: list all grades in the config's classes")
    return values.grades[values.truth], values.grades[values.labels()]


def _places_among_labels(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The labels that occur, sorted, and the places of the true and the predicted ones among them."""
    places, labels = pd.factorize(np.concatenate([truth, predicted]), sort=True)
    return labels, places[: len(truth)], places[len(truth) :]


def log_losses(values: TargetValues) -> np.ndarray:
    """The truth may be soft. As on Kaggle, a row's probabilities are scaled to sum to 1."""
    truth, predicted = values.truth, values.predicted
    if not values.classes:
        return -truth * _log(predicted) - (1 - truth) * _log(1 - predicted)
    totals = predicted.sum(axis=1)
    if truth.ndim == 2:
        return -(truth * _log(predicted / totals[:, None])).sum(axis=1)
    return -_log(predicted[np.arange(len(truth)), truth] / totals)


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(_EPSILON, 1 - _EPSILON))


def roc_auc(values: TargetValues) -> float:
    return _one_against_the_rest(_binary_auc, values)


def _binary_auc(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The share of pairs of a positive and a negative row that are in the right order. A tie counts half."""
    is_positive = truth == truth.max()
    positives = np.sort(predicted[is_positive])
    negatives = np.sort(predicted[~is_positive])
    below = negatives.searchsorted(positives, "left").sum()
    below_or_tied = negatives.searchsorted(positives, "right").sum()
    return (below + below_or_tied) / 2 / (len(positives) * len(negatives))


def average_precision(values: TargetValues) -> float:
    from sklearn.metrics import average_precision_score

    return _one_against_the_rest(average_precision_score, values)


def _one_against_the_rest(binary_score: Callable[[np.ndarray, np.ndarray], float], values: TargetValues) -> float:
    """With more than two classes, the mean over those that occur."""
    if values.truth.min() == values.truth.max():
        return math.nan
    if not values.classes:
        return binary_score(values.truth, values.predicted)
    if len(values.classes) == 2:
        positive = positive_class(values.classes)
        return binary_score(values.truth == positive, values.predicted[:, positive])
    places = np.unique(values.truth)
    return float(np.mean([binary_score(values.truth == place, values.predicted[:, place]) for place in places]))


def _not_on_scalars(values: TargetValues) -> float:
    raise UsageError("This metric needs an array in each row.")


def _check_finite(values: TargetValues) -> None:
    numbers = np.concatenate(values.numbers())
    _refuse(numbers[~np.isfinite(numbers)], "finite numbers")


def _check_logarithms(values: TargetValues) -> None:
    _check_finite(values)
    truth, _ = values.numbers()
    _refuse(truth[truth <= -1], "targets above -1")


def _check_labels(values: TargetValues) -> None:
    _refuse(values.truth[values.truth % 1 != 0], "classes or whole numbers as targets")


def _check_grades(values: TargetValues) -> None:
    truth, _ = _grades(values)
    if not values.classes and step_of(truth) is None:
        _refuse(truth[truth % 1 != 0], "grades in steps, such as whole or half numbers")


def _check_two_labels(values: TargetValues) -> None:
    labels = np.unique(values.truth)
    if values.classes or len(labels) < 2:
        return
    _check_labels(values)
    if len(labels) > 2:
        _refuse(labels, "two different targets, or a probability column for each class")


def _check_probabilities(values: TargetValues) -> None:
    probabilities = values.predicted
    if values.classes:
        if len(values.classes) < 2:
            _refuse(np.array(values.classes), "at least two classes")
        probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
    else:
        _refuse(
            values.truth[(values.truth < 0) | (values.truth > 1)], "targets from 0 to 1, or a column for each class"
        )
    in_range = (probabilities >= -_ROUNDING_ERROR) & (probabilities <= 1 + _ROUNDING_ERROR)
    _refuse(values.predicted[~in_range], "probabilities from 0 to 1")


def _refuse(wrong: np.ndarray, needed: str) -> None:
    if len(wrong):
        raise ValueError(f"it needs {needed}, but got {first_few(np.unique(wrong))}")


METRICS = (
    Metric("accuracy", MeanOverRows(right_labels), "max", "labels", _check_labels, aliases=("acc",)),
    Metric("log_loss", MeanOverRows(log_losses), "min", "probabilities", _check_probabilities, aliases=("logloss",)),
    Metric("roc_auc", roc_auc, "max", "probabilities", _check_two_labels, aliases=("auc",), order_only=True),
    Metric("average_precision", average_precision, "max", "probabilities", aliases=("ap",), order_only=True),
    Metric("f1", f1, "max", "labels", _check_labels),
    Metric("qwk", quadratic_kappa, "max", "labels", _check_grades, aliases=("kappa", "quadratic_kappa"), graded=True),
    Metric("mse", MeanOverRows(squared_errors), "min", "numbers", _check_finite),
    Metric("rmse", MeanOverRows(squared_errors, power=0.5), "min", "numbers", _check_finite),
    Metric("rmsle", MeanOverRows(squared_log_errors, power=0.5), "min", "numbers", _check_logarithms),
    Metric("mae", MeanOverRows(absolute_errors), "min", "numbers", _check_finite),
    Metric("r2", r2, "max", "numbers"),
    Metric("pearson", pearson, "max", "numbers"),
    Metric("spearman", spearman, "max", "numbers", order_only=True),
    Metric("dice", _not_on_scalars, "max", "masks", by_row=partial(mask_overlap, dice)),
    Metric("iou", _not_on_scalars, "max", "masks", by_row=partial(mask_overlap, iou)),
    Metric("entity_f1", _not_on_scalars, "max", "entities", by_row=entity_f1),
)


@cache  # so that every spelling gives the same object
def _map_at(k: int) -> Metric:
    return Metric(f"map@{k}", MeanOverRows(partial(average_precisions, k=k)), "max", "ranking", top_k=k)


def find_metric(name: str | None) -> Metric | None:
    name = (name or "").lower().replace("-", "_").replace(" ", "_")
    ranking = re.fullmatch(r"map@?([1-9]\d*)", name)
    if ranking:
        return _map_at(int(ranking[1]))
    for metric in METRICS:
        if name == metric.name or name in metric.aliases:
            return metric
    return None


def require_metric(name: str) -> Metric:
    metric = find_metric(name)
    if metric:
        return metric
    known = [metric.name for metric in METRICS] + ["map@3"]
    hint = did_you_mean(name, known) or f" The stock metrics are {', '.join(known)}."
    raise UsageError(f"{name} is no stock metric, and there is no metrics/{name}.py.{hint}")
