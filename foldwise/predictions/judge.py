"""The competition's metric on fixed rows, for those who ask it many times: blends and the bootstrap."""

import io
import math
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.direction import metric_mode
from foldwise.predictions.metric_plugin import import_metric
from foldwise.predictions.metrics import METRICS, Column, Metric, as_scores, find_metric, target_column
from foldwise.predictions.quick_metrics import MEANS, quick_score
from foldwise.predictions.table import class_columns


def numeric_columns(predictions: pd.DataFrame, id_col: str | None) -> list[str]:
    return [name for name in predictions.select_dtypes(["number", "bool"]) if name not in (id_col, "fold")]


@dataclass(frozen=True)
class Judge:
    """Calls `calc_metric`. Values are arrays with a row for each of `rows`, and a column for each of `columns`."""

    cfg: Config
    calc_metric: Callable[..., Any]
    predictions: pd.DataFrame  # lends the ids, and any text
    rows: pd.DataFrame

    @classmethod
    def of(cls, cfg: Config, predictions: pd.DataFrame, rows: pd.DataFrame) -> "Judge":
        return cls(cfg, import_metric(cfg), predictions.drop(columns="fold", errors="ignore"), rows)

    @property
    def columns(self) -> list[str]:
        return numeric_columns(self.predictions, self.cfg.id_col)

    def scores(self, values: np.ndarray | None = None) -> dict[str, float]:
        predictions = self.predictions.copy()  # a metric may change what it is given
        if values is not None:
            predictions[self.columns] = values
        with redirect_stdout(io.StringIO()):
            return as_scores(self.calc_metric(self.cfg, predictions, self.rows.copy(), "val"))

    def score(self, values: np.ndarray | None = None) -> float:
        return self.scores(values).get("score", math.nan)

    def take(self, chosen: np.ndarray) -> "Judge":
        predictions, rows = (table[chosen].reset_index(drop=True) for table in (self.predictions, self.rows))
        return replace(self, predictions=predictions, rows=rows)

    def only(self, target: str) -> "Judge":
        """A judge that is enough while only this target's columns change."""
        return self


@dataclass(frozen=True)
class Target:
    places: list[int]  # of its columns among the values
    known: np.ndarray  # which rows have a truth
    truth: np.ndarray  # of those rows
    classes: list[str] | None

    def column(self, values: np.ndarray) -> Column:
        predicted = values[:, self.places] if self.classes else values[:, self.places[0]]
        predicted = predicted if len(self.truth) == len(values) else predicted[self.known]
        if self.classes and (unseen := len(self.classes) - len(self.places)):
            predicted = np.pad(predicted, ((0, 0), (0, unseen)))
        return Column(self.truth, predicted, self.classes)


@dataclass(frozen=True)
class StockJudge:
    """The same answers as a `Judge` whose metric is a stock one, without tables in between."""

    cfg: Config
    metric: Metric
    columns: list[str]
    targets: dict[str, Target]

    @classmethod
    def matching(cls, cfg: Config, predictions: pd.DataFrame, rows: pd.DataFrame, score: float) -> "StockJudge | None":
        """None unless it gives `score`, which `calc_metric` gave: users edit metrics.py, and may keep the name."""
        metric, columns, targets = find_metric(cfg.metric), numeric_columns(predictions, cfg.id_col), {}
        if metric is None:
            return None
        with suppress(UsageError, ValueError):
            for name in as_list(cfg.target_cols):
                column = target_column(cfg, predictions, rows, name)
                places = [columns.index(own) for own in class_columns(predictions, name, cfg).values() or [name]]
                targets[name] = Target(places, rows[name].notna().to_numpy(), column.truth, column.classes)
            judge = cls(cfg, metric, columns, targets)
            if math.isclose(judge.score(predictions[columns].to_numpy(float)), score, rel_tol=1e-9):
                return judge
        return None

    @property
    def row_terms(self) -> tuple[Callable[[Column], np.ndarray], float] | None:
        return MEANS.get(self.metric)

    @property
    def is_quadratic(self) -> bool:
        numeric = not any(target.classes for target in self.targets.values())
        return numeric and self.metric in (METRICS["mse"], METRICS["rmse"])

    def score(self, values: np.ndarray) -> float:
        columns = (target.column(values) for target in self.targets.values() if len(target.truth))
        with warnings.catch_warnings(action="ignore"):
            scores = [score for column in columns if not math.isnan(score := quick_score(self.metric, column))]
        return float(np.mean(scores)) if scores else math.nan

    def take(self, chosen: np.ndarray) -> "StockJudge":
        targets = {
            name: replace(target, known=target.known[chosen], truth=target.truth[chosen[target.known]])
            for name, target in self.targets.items()
        }
        return replace(self, targets=targets)

    def only(self, target: str) -> "StockJudge":
        return replace(self, targets={target: self.targets[target]})


AnyJudge = Judge | StockJudge


def as_loss(cfg: Config, score: float) -> float:
    """Lower is better, and no score at all is worst."""
    return math.inf if math.isnan(score) else score if metric_mode(cfg) == "min" else -score


def finite(value: float | None) -> float | None:
    """A figure as JSON holds it."""
    return float(value) if value is not None and math.isfinite(value) else None
