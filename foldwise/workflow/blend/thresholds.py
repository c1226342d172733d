"""Thresholds that turn one target's predictions into labels, for metrics such as F1 and kappa.

A rule is plain data. `{"cuts": [...], "labels": [...]}` gives the label after as many cuts as a value reaches: the
value is a numeric prediction, or the expected place of the class among the labels. `{"by_class": {...}}` gives the
class whose probability is highest against its own threshold.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.judge import AnyJudge, as_loss
from foldwise.predictions.metrics import METRICS, find_metric
from foldwise.predictions.table import class_columns, label_text, positive_class

Rule = dict[str, Any]
_MOST_LABELS = 50
_WINDOWS, _POINTS = (1, 1 / 4, 1 / 4, 1 / 32, 1 / 256), 17  # a cut is tried at so many points in such a share of rows
_FACTORS = ((1 / 4, 1 / 2, 2, 4), (0.7, 1.4), (0.85, 1.2))


def apply_thresholds(rules: Mapping[str, Rule], values: np.ndarray, columns: list[str]) -> np.ndarray:
    """The values with each rule's columns decided: a label for a numeric target, and 1 or 0 for each class."""
    decided = values.copy() if rules else values
    for target, rule in rules.items():
        places = _places(target, rule, columns)
        if "by_class" in rule:
            chosen = (values[:, places] / list(rule["by_class"].values())).argmax(axis=1)
        else:
            chosen = np.searchsorted(rule["cuts"], _on_one_scale(values[:, places]), side="right")
        numeric = target in columns
        decided[:, places] = np.array(rule["labels"])[chosen, None] if numeric else np.eye(len(places))[chosen]
    return decided


def _places(target: str, rule: Rule, columns: list[str]) -> list[int]:
    names = [target] if target in columns else [f"{target}_{name}" for name in rule.get("by_class") or rule["labels"]]
    return [columns.index(name) for name in names]


def _on_one_scale(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values @ np.arange(values.shape[1]) / values.sum(axis=1)


@dataclass(frozen=True)
class Thresholds:
    """Fits a rule for each target. `plain` are the rules that rounding and argmax amount to."""

    plain: dict[str, Rule]
    truth: dict[str, np.ndarray]  # each row's place among the labels, or -1

    @classmethod
    def of(cls, cfg: Config, predictions: pd.DataFrame, rows: pd.DataFrame) -> "Thresholds":
        metric, truth = find_metric(cfg.metric), {}
        plain: dict[str, Rule] = {}
        if metric and metric.wants != "labels":
            raise UsageError(f"Thresholds are for metrics on labels, such as f1 and qwk. {cfg.metric} is none.")
        if not cfg.target_cols:
            raise UsageError("Thresholds need target_cols.")
        for target in as_list(cfg.target_cols):
            classes = list(class_columns(predictions, target, cfg))
            if target not in rows or not (classes or pd.api.types.is_numeric_dtype(predictions.get(target))):
                raise UsageError(f"Thresholds need {target} in the table, and numbers for it in the predictions.")
            if len(classes) > 2 and metric != METRICS["qwk"]:
                plain[target] = {"by_class": dict.fromkeys(classes, 1 / len(classes))}
                continue
            labels = _in_order(classes) if classes else _numeric_labels(rows[target])
            marks = np.arange(len(labels)) if classes else np.array(labels)
            plain[target] = {"cuts": ((marks[1:] + marks[:-1]) / 2).tolist(), "labels": labels}
            spelled = rows[target].map(label_text) if classes else rows[target].astype(float)
            truth[target] = pd.Index(labels).get_indexer(spelled)
        return cls(plain, truth)

    def fit(
        self, judge: AnyJudge, values: np.ndarray, chosen: np.ndarray, start: dict[str, Rule] | None = None
    ) -> dict[str, Rule]:
        """The best rules that the search finds. `judge` and `values` are of the rows that `chosen` marks."""
        rules, columns = dict(start or self.plain), judge.columns
        for target, rule in list(rules.items()):
            others_decided = apply_thresholds({k: v for k, v in rules.items() if k != target}, values, columns)

            def loss(rule: Rule, target: str = target, values: np.ndarray = others_decided) -> float:
                return as_loss(judge.cfg, judge.only(target).score(apply_thresholds({target: rule}, values, columns)))

            if "by_class" in rule:
                rules[target] = _fit_by_class(rule, loss)
            else:
                scale = np.sort(_on_one_scale(values[:, _places(target, rule, columns)]))
                rules[target] = _fit_cuts(rule, loss, scale, self.truth[target][chosen])
        return rules


def _in_order(classes: list[str]) -> list[str]:
    if len(classes) == 2:
        return classes if positive_class(classes) else classes[::-1]
    numbers = pd.to_numeric(pd.Series(classes), errors="coerce")
    return [classes[place] for place in np.argsort(numbers.to_numpy())] if numbers.notna().all() else classes


def _numeric_labels(truth: pd.Series) -> list[float]:
    labels = sorted(float(label) for label in truth.dropna().unique())
    if len(labels) > _MOST_LABELS:
        raise UsageError(f"{truth.name} has {len(labels):,} different values, too many to be labels with thresholds.")
    return labels


def _fit_cuts(rule: Rule, loss: Callable[[Rule], float], scale: np.ndarray, truth: np.ndarray) -> Rule:
    def cut_at(shares: np.ndarray) -> np.ndarray:
        """Midway between two sorted values, so that no row lies on a cut."""
        above = np.clip(np.round(shares * len(scale)).astype(int), 1, len(scale) - 1)
        return (scale[above - 1] + scale[above]) / 2

    counts = np.bincount(truth[truth >= 0], minlength=len(rule["labels"]))
    as_the_truth = rule | {"cuts": cut_at(counts.cumsum()[:-1] / max(counts.sum(), 1)).tolist()}
    best = min(rule, as_the_truth, key=loss)
    for window in _WINDOWS:
        for place in range(len(rule["cuts"])):
            cuts = best["cuts"]
            middle = 0.5 if window == 1 else np.searchsorted(scale, cuts[place]) / len(scale)
            tried = np.unique(cut_at(middle + window * np.linspace(-0.5, 0.5, _POINTS))).tolist()
            moved = ([*cuts[:place], cut, *cuts[place + 1 :]] for cut in tried)
            best = min([best, *(rule | {"cuts": cuts} for cuts in moved if cuts == sorted(cuts))], key=loss)
    return best


def _fit_by_class(rule: Rule, loss: Callable[[Rule], float]) -> Rule:
    for factors in _FACTORS:
        for name in list(rule["by_class"]):
            now = rule["by_class"]
            rule = min([rule, *({"by_class": now | {name: now[name] * factor}} for factor in factors)], key=loss)
    return rule
