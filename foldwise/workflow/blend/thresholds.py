"""Thresholds that turn one target's predictions into labels, for metrics such as F1 and kappa."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.classes import class_column, class_indices, in_grade_order
from foldwise.predictions.judge import AnyJudge
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.table import Predictions

_MOST_LABELS = 50
# In each round a cut is tried at so many points, within such a share of the rows.
_POINTS = 17
_WINDOWS = (1, 1 / 4, 1 / 4, 1 / 32, 1 / 256)
# In each round a class's threshold is tried times each of these.
_FACTORS = ((1 / 4, 1 / 2, 2, 4), (0.7, 1.4), (0.85, 1.2))


@dataclass(frozen=True)
class Cuts:
    """Gives the label after as many cuts as a row's position reaches."""

    cuts: list[float]
    labels: list[Any]  # numbers, or classes

    @staticmethod
    def positions(values: np.ndarray) -> np.ndarray:
        """A numeric prediction, or the expected place of the class among the labels."""
        if values.shape[1] == 1:
            return values[:, 0]
        return values @ np.arange(values.shape[1]) / values.sum(axis=1)

    def choose(self, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, self.positions(values), side="right")


@dataclass(frozen=True)
class ClassThresholds:
    """Gives the class whose probability is highest against its own threshold."""

    by_class: dict[str, float]

    @property
    def labels(self) -> list[Any]:
        return list(self.by_class)

    def choose(self, values: np.ndarray) -> np.ndarray:
        return (values / list(self.by_class.values())).argmax(axis=1)


Rule = Cuts | ClassThresholds


def rule_from_json(content: Mapping[str, Any]) -> Rule:
    if "by_class" in content:
        return ClassThresholds(content["by_class"])
    return Cuts(content["cuts"], content["labels"])


def apply_thresholds(rules: Mapping[str, Rule], values: np.ndarray, columns: list[str]) -> np.ndarray:
    """The values with each rule's columns decided: a label for a numeric target, and 1 or 0 for each class."""
    if not rules:
        return values
    decided = values.copy()
    for target, rule in rules.items():
        places = _places(target, rule, columns)
        chosen = rule.choose(values[:, places])
        if target in columns:
            decided[:, places[0]] = np.array(rule.labels)[chosen]
        else:
            decided[:, places] = np.eye(len(places))[chosen]
    return decided


def _places(target: str, rule: Rule, columns: list[str]) -> list[int]:
    """Of the target's columns, in the order of the rule's labels."""
    if target in columns:
        return [columns.index(target)]
    return [columns.index(class_column(target, name)) for name in rule.labels]


@dataclass(frozen=True)
class ThresholdSearch:
    """Fits a rule for each target."""

    plain: dict[str, Rule]  # what rounding and argmax amount to
    truth: dict[str, np.ndarray]  # each row's place among the labels, or -1

    @classmethod
    def of(cls, cfg: Config, predictions: Predictions, rows: pd.DataFrame) -> "ThresholdSearch":
        metric = find_metric(cfg.metric)
        if metric and metric.wants != "labels":
            raise UsageError(f"Thresholds are for metrics on labels, such as f1 and qwk. {cfg.metric} is none.")
        if not cfg.target_cols:
            raise UsageError("Thresholds need target_cols.")

        plain: dict[str, Rule] = {}
        truth = {}
        for target in as_list(cfg.target_cols):
            if target not in rows or not predictions.has_numbers_for(target):
                raise UsageError(f"Thresholds need {target} in the table, and numbers for it in the predictions.")
            classes = predictions.classes.get(target)
            if not classes:
                numbers = _numeric_labels(rows[target])
                plain[target] = Cuts(_midpoints(np.array(numbers)), numbers)
                truth[target] = pd.Index(numbers).get_indexer(rows[target].astype(float))
            elif len(classes) <= 2 or (metric and metric.graded):
                grades = in_grade_order(classes)
                plain[target] = Cuts(_midpoints(np.arange(len(grades))), grades)
                truth[target] = class_indices(rows[target], grades)
            else:
                plain[target] = ClassThresholds(dict.fromkeys(classes, 1 / len(classes)))
        return cls(plain, truth)

    def fit(
        self, judge: AnyJudge, values: np.ndarray, chosen: np.ndarray, start: dict[str, Rule] | None = None
    ) -> dict[str, Rule]:
        """The best rules that the search finds. `judge` and `values` are of the rows that `chosen` marks."""
        rules = dict(start or self.plain)
        columns = judge.columns
        for target, rule in list(rules.items()):
            other_rules = {name: other for name, other in rules.items() if name != target}
            others_decided = apply_thresholds(other_rules, values, columns)
            loss = partial(_loss_of_rule, judge.only(target), others_decided, target)
            if isinstance(rule, ClassThresholds):
                rules[target] = _fit_class_thresholds(rule, loss)
            else:
                positions = np.sort(rule.positions(values[:, _places(target, rule, columns)]))
                rules[target] = _fit_cuts(rule, loss, positions, self.truth[target][chosen])
        return rules


def _loss_of_rule(judge: AnyJudge, values: np.ndarray, target: str, rule: Rule) -> float:
    return judge.loss(apply_thresholds({target: rule}, values, judge.columns))


def _numeric_labels(truth: pd.Series) -> list[float]:
    labels = sorted(float(label) for label in truth.dropna().unique())
    if len(labels) > _MOST_LABELS:
        raise UsageError(f"{truth.name} has {len(labels):,} different values, too many to be labels with thresholds.")
    return labels


def _midpoints(marks: np.ndarray) -> list[float]:
    return ((marks[1:] + marks[:-1]) / 2).tolist()


def _fit_cuts(rule: Cuts, loss: Callable[[Rule], float], positions: np.ndarray, truth: np.ndarray) -> Cuts:
    """`positions` are the rows', sorted. It starts from `rule`, or from cuts that give each label its true share."""
    counts = np.bincount(truth[truth >= 0], minlength=len(rule.labels))
    true_shares = counts.cumsum()[:-1] / max(counts.sum(), 1)
    best = min(rule, replace(rule, cuts=_cuts_at(true_shares, positions).tolist()), key=loss)

    for window in _WINDOWS:
        for place in range(len(rule.cuts)):
            middle = 0.5
            if window < 1:
                middle = int(np.searchsorted(positions, best.cuts[place])) / len(positions)
            shares = middle + window * np.linspace(-0.5, 0.5, _POINTS)
            candidates = [best]
            for cut in np.unique(_cuts_at(shares, positions)).tolist():
                cuts = list(best.cuts)
                cuts[place] = cut
                if cuts == sorted(cuts):
                    candidates.append(replace(rule, cuts=cuts))
            best = min(candidates, key=loss)
    return best


def _cuts_at(shares: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Cuts with these shares of the rows below them. Each is midway between two rows, so that none lies on it."""
    above = np.clip(np.round(shares * len(positions)).astype(int), 1, len(positions) - 1)
    return (positions[above - 1] + positions[above]) / 2


def _fit_class_thresholds(rule: ClassThresholds, loss: Callable[[Rule], float]) -> ClassThresholds:
    best = rule
    for factors in _FACTORS:
        for name in rule.labels:
            candidates = [best]
            for factor in factors:
                candidates.append(ClassThresholds(best.by_class | {name: best.by_class[name] * factor}))
            best = min(candidates, key=loss)
    return best
