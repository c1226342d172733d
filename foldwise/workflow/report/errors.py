"""Where experiments go wrong: confusion or predicted against true, the worst rows, and whose errors are alike."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.classes import label_text
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.target_values import TargetValues
from foldwise.predictions.truth import Truth
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.report.leaderboard import Entry
from foldwise.workflow.report.values import number, numbers, text

_MOST_EXPERIMENTS = 20
_MOST_TARGETS = 8
_MOST_CLASSES = 100
_WORST_ROWS = 25
_OTHER_COLUMNS = 4
_DOTS_IN_A_CHART = 2000
_DOTS_ON_A_PAGE = 15_000


@dataclass(frozen=True)
class _Target:
    """One experiment's out-of-fold predictions of one target, on the rows whose truth is known."""

    name: str
    values: TargetValues
    rows: pd.DataFrame
    cfg: Config

    @cached_property
    def errors(self) -> np.ndarray:
        """Predicted less true; for classes, the probability that the true one did not get."""
        truth = self.values.truth
        if self.values.classes:
            return 1 - self.values.predicted[np.arange(len(truth)), truth]
        return self.values.predicted - truth

    @cached_property
    def worst(self) -> np.ndarray:
        """The positions of the worst rows, the very worst first."""
        sizes = np.nan_to_num(np.abs(self.errors), nan=np.inf)
        return np.argsort(-sizes, kind="stable")[:_WORST_ROWS]

    @property
    def ids(self) -> pd.Series:
        return self.rows[self.cfg.id_col]


def describe_errors(ranking: list[Entry], notes: list[str]) -> dict[str, Any]:
    """For the best experiments of one ranking."""
    entries = [entry for entry in ranking if _has_errors_to_show(entry)][:_MOST_EXPERIMENTS]
    views = []
    errors_by_id: dict[str, dict[str, pd.Series]] = {}  # by target and experiment
    truths: dict[str, Truth] = {}
    for entry in entries:
        names = as_list(entry.experiment.options.target_cols)[:_MOST_TARGETS]
        if not names:
            continue
        try:
            targets = _read_targets(entry.experiment, names, truths)
        except (UsageError, OSError) as error:
            notes.append(f"The errors of {entry.name} are not shown: {error}")
            continue
        dots = min(_DOTS_IN_A_CHART, _DOTS_ON_A_PAGE // (len(entries) * len(names)))
        for target in targets:
            views.append({"experiment": entry.name, "target": target.name} | _chart(target, dots) | _worst_rows(target))
            by_id = pd.Series(target.errors, index=target.ids).groupby(level=0).mean()
            errors_by_id.setdefault(target.name, {})[entry.name] = by_id
    return {"errors": views, "correlation": _correlation(errors_by_id)}


def _has_errors_to_show(entry: Entry) -> bool:
    return entry.row is not None and entry.row.summary.rows > 0 and not entry.row.summary.no_score


def _read_targets(experiment: Experiment, names: list[str], truths: dict[str, Truth]) -> list[_Target]:
    """`truths` keeps the tables that were read, for the experiments that share them."""
    cfg = experiment.options
    key = repr([cfg.train_df, cfg.val_df, cfg.fold is None, cfg.fold_mode])
    truth = truths.setdefault(key, Truth(cfg))
    oof, rows = truth.pair(experiment.read_oof())
    targets = []
    for name in names:
        values = TargetValues.of(oof, rows, name)
        known = rows[name].notna().to_numpy()
        if known.any():
            targets.append(_Target(name, values, rows[known].assign(fold=oof.folds[known]), cfg))
    return targets


def _chart(target: _Target, dots: int) -> dict[str, Any]:
    values = target.values
    if values.classes:
        return _confusion(values.truth, values.labels(), values.classes)
    if _holds_labels(target):
        both = np.concatenate([values.truth, values.labels()])
        labels, codes = np.unique(both, return_inverse=True)
        truth, predicted = np.split(codes, 2)
        return _confusion(truth, predicted, [label_text(label) for label in labels])
    return _scatter(target, dots)


def _holds_labels(target: _Target) -> bool:
    """Whether its numbers stand for classes: 0 and 1, or whole numbers under a metric on labels."""
    truth = target.values.truth
    if not np.isfinite(target.values.predicted).all():
        return False
    if np.isin(truth, (0, 1)).all():
        return True
    metric = find_metric(target.cfg.metric)
    return metric is not None and metric.wants == "labels" and bool((truth == truth.round()).all())


def _confusion(truth: np.ndarray, predicted: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """`truth` and `predicted` are places among `classes`. The classes with the fewest mistakes may be lumped."""
    wrong = truth != predicted
    mistakes = np.bincount(np.concatenate([truth[wrong], predicted[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    names = [text(classes[index]) for index in shown]
    if len(shown) < len(classes):
        names.append("(all others)")
    place = np.full(len(classes), len(shown))
    place[shown] = np.arange(len(shown))

    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (place[truth], place[predicted]), 1)
    true_places, predicted_places = counts.nonzero()
    cells = np.column_stack([true_places, predicted_places, counts[true_places, predicted_places]])
    return {"classes": names, "cells": cells.tolist()}


def _scatter(target: _Target, dots: int) -> dict[str, Any]:
    """A sample of the rows, and the worst ones."""
    count = len(target.rows)
    sample = np.random.default_rng(0).choice(count, min(dots, count), replace=False)
    chosen = np.union1d(sample, target.worst)
    return {
        "ids": [text(value) for value in target.ids.iloc[chosen]],
        "true": numbers(target.values.truth[chosen]),
        "predicted": numbers(target.values.predicted[chosen]),
    }


def _worst_rows(target: _Target) -> dict[str, Any]:
    others = _other_columns(target)
    lines = []
    for position in target.worst:
        id_text = _cell_text(target.ids.iloc[position])
        fold = int(target.rows["fold"].iloc[position])
        error = number(target.errors[position], digits=4)
        cells = [_cell_text(target.rows[name].iloc[position]) for name in others]
        lines.append([id_text, fold, *_true_and_predicted(target.values, position), error, *cells])
    error_title = "error"
    if target.values.classes:
        error_title = "1 - p(true)"
    columns = [target.cfg.id_col, "fold", "true", "predicted", error_title, *others]
    return {"rows": len(target.rows), "columns": columns, "worst": lines}


def _other_columns(target: _Target) -> list[str]:
    """A few more of the table's columns: those that hold text, or all if there are few."""
    shown_anyway = (target.cfg.id_col, "fold", *as_list(target.cfg.target_cols))
    others = [name for name in target.rows if name not in shown_anyway]
    if len(others) <= _OTHER_COLUMNS:
        return others
    return [name for name in others if not is_numeric_dtype(target.rows[name])][:_OTHER_COLUMNS]


def _true_and_predicted(values: TargetValues, position: int) -> list[Any]:
    truth = values.truth[position]
    predicted = values.predicted[position]
    if values.classes:
        return [text(values.classes[truth]), text(values.classes[predicted.argmax()])]
    return numbers([truth, predicted])


def _cell_text(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return text(cell)


def _correlation(errors_by_id: dict[str, dict[str, pd.Series]]) -> dict[str, Any] | None:
    """Pearson's, on the rows that each pair shares, averaged over the targets."""
    names: list[str] = []
    for by_experiment in errors_by_id.values():
        names += [name for name in by_experiment if name not in names]
    if len(names) < 2:
        return None
    matrices = [pd.concat(by_experiment, axis=1).corr() for by_experiment in errors_by_id.values()]
    mean = pd.concat(matrices).groupby(level=0).mean().loc[names, names]
    return {"names": names, "values": [numbers(row, digits=4) for row in mean.to_numpy()]}
