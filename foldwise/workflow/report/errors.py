"""Where experiments go wrong: confusion or predicted against true, the worst rows, and whose errors are alike."""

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
from foldwise.workflow.report.leaderboard import Entry
from foldwise.workflow.report.values import number, numbers, text

_MOST_EXPERIMENTS, _MOST_TARGETS, _MOST_CLASSES = 20, 8, 100
_WORST_ROWS, _OTHER_COLUMNS = 25, 4
_DOTS, _DOTS_ON_A_PAGE = 2000, 15_000


def describe_errors(entries: list[Entry], notes: list[str]) -> dict[str, Any]:
    """For the best experiments of one leaderboard."""
    entries = [entry for entry in entries if entry.row and entry.row.summary.rows][:_MOST_EXPERIMENTS]
    views = []
    errors: dict[str, dict[str, pd.Series]] = {}  # by target and experiment
    truths: dict[str, Truth] = {}  # so that a table is read once
    for entry in entries:
        cfg = entry.experiment.options
        targets = as_list(cfg.target_cols)[:_MOST_TARGETS]
        if not targets:
            continue
        dots = min(_DOTS, _DOTS_ON_A_PAGE // (len(entries) * len(targets)))
        try:
            truth = truths.setdefault(repr([cfg.train_df, cfg.val_df, cfg.fold is None, cfg.fold_mode]), Truth(cfg))
            oof, rows = truth.pair(entry.experiment.read_oof())
            columns = {target: TargetValues.of(oof, rows, target) for target in targets}
        except (UsageError, OSError) as error:
            notes.append(f"The errors of {entry.name} are not shown: {error}")
            continue
        for target, column in columns.items():
            known = rows[target].notna().to_numpy()
            if known.any():
                table, own = rows[known].assign(fold=oof.folds[known]), _errors(column)
                view = _confusion(column) if _has_classes(cfg, column) else _scatter(cfg, column, table, own, dots)
                views.append({"experiment": entry.name, "target": target, **view, **_worst(cfg, column, table, own)})
                ids = table[cfg.id_col]
                errors.setdefault(target, {})[entry.name] = pd.Series(own, ids).groupby(level=0).mean()
    return {"errors": views, "correlation": _correlation(errors)}


def _errors(column: TargetValues) -> np.ndarray:
    """Predicted less true; for classes, the probability that the true one did not get."""
    if column.classes:
        return 1 - column.predicted[np.arange(len(column.truth)), column.truth]
    return column.predicted - column.truth


def _has_classes(cfg: Config, column: TargetValues) -> bool:
    if column.classes:
        return True
    metric = find_metric(cfg.metric)
    wants_labels = bool(metric and metric.wants == "labels") and (column.truth == column.truth.round()).all()
    return bool(np.isfinite(column.predicted).all() and (wants_labels or np.isin(column.truth, (0, 1)).all()))


def _confusion(column: TargetValues) -> dict[str, Any]:
    truth, labels, classes = column.truth, column.labels(), column.classes
    if not classes:
        values, codes = np.unique(np.concatenate([truth, labels]), return_inverse=True)
        (truth, labels), classes = np.split(codes, 2), [label_text(value) for value in values]
    mistakes = np.bincount(np.concatenate([truth, labels])[np.tile(truth != labels, 2)], minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    place = np.full(len(classes), len(shown))
    place[shown] = np.arange(len(shown))
    cells, counts = np.unique(place[truth] * (len(shown) + 1) + place[labels], return_counts=True)
    return {
        "classes": [text(classes[k]) for k in shown] + ["(all others)"] * (len(shown) < len(classes)),
        "cells": np.column_stack([*np.divmod(cells, len(shown) + 1), counts]).tolist(),  # true, predicted, rows
    }


def _scatter(cfg: Config, column: TargetValues, table: pd.DataFrame, errors: np.ndarray, dots: int) -> dict[str, Any]:
    drawn = np.random.default_rng(0).choice(len(table), min(dots, len(table)), replace=False)
    chosen = np.union1d(drawn, _worst_first(errors))
    ids = [text(id_) for id_ in table[cfg.id_col].iloc[chosen]]
    return {"ids": ids, "true": numbers(column.truth[chosen]), "predicted": numbers(column.predicted[chosen])}


def _worst_first(errors: np.ndarray) -> np.ndarray:
    return np.argsort(-np.nan_to_num(np.abs(errors), nan=np.inf), kind="stable")[:_WORST_ROWS]


def _worst(cfg: Config, column: TargetValues, table: pd.DataFrame, errors: np.ndarray) -> dict[str, Any]:
    """With a few more of the table's columns: those that hold text, or all if there are few."""
    others = [name for name in table if name not in (cfg.id_col, "fold", *as_list(cfg.target_cols))]
    if len(others) > _OTHER_COLUMNS:
        others = [name for name in others if not is_numeric_dtype(table[name])][:_OTHER_COLUMNS]
    rows = []
    for at in _worst_first(errors):
        pair: list[Any] = [column.truth[at], column.predicted[at]]
        pair = [text(column.classes[k]) for k in (pair[0], pair[1].argmax())] if column.classes else numbers(pair)
        id_, *cells = ("" if pd.isna(c := table[name].iloc[at]) else text(c) for name in (cfg.id_col, *others))
        rows.append([id_, int(table["fold"].iloc[at]), *pair, number(errors[at], 4), *cells])
    error = "1 - p(true)" if column.classes else "error"
    return {"rows": len(table), "columns": [cfg.id_col, "fold", "true", "predicted", error, *others], "worst": rows}


def _correlation(errors: dict[str, dict[str, pd.Series]]) -> dict[str, Any] | None:
    """Pearson's, on the rows that each pair shares, averaged over the targets."""
    names = list(dict.fromkeys(name for of_target in errors.values() for name in of_target))
    if len(names) < 2:
        return None
    by_target = pd.concat([pd.concat(of_target, axis=1).corr() for of_target in errors.values()])
    mean = by_target.groupby(level=0).mean().loc[names, names]
    return {"names": names, "values": [numbers(row, 4) for row in mean.to_numpy()]}
