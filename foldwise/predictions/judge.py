"""The competition's metric on fixed rows, for those who ask it many times: blends and the bootstrap.

Values are arrays with a row for each of those rows, and a column for each of the judge's `columns`.
"""

import io
import math
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.direction import as_loss, metric_mode
from foldwise.predictions.metrics import MeanOverRows, Metric, find_metric, squared_errors
from foldwise.predictions.metrics.target_values import TargetValues
from foldwise.predictions.scoring import as_scores, import_metric, mean_of_known, values_to_score
from foldwise.predictions.table import Predictions


@dataclass(frozen=True)
class Judge:
    """Calls `calc_metric`."""

    cfg: Config
    calc_metric: Callable[..., Any]
    predictions: Predictions  # lends the ids and any text to other values
    rows: pd.DataFrame

    @classmethod
    def of(cls, cfg: Config, predictions: Predictions, rows: pd.DataFrame) -> "Judge":
        return cls(cfg, import_metric(cfg), predictions.without_folds(), rows)

    @property
    def columns(self) -> list[str]:
        return self.predictions.numeric_columns

    def scores(self, values: np.ndarray | None = None) -> dict[str, float]:
        """Of `values`, or of its own predictions. The metric gets copies, since it may change them."""
        predictions = self.predictions
        if values is not None:
            predictions = predictions.with_numbers(self.columns, values)
        with redirect_stdout(io.StringIO()):
            return as_scores(self.calc_metric(self.cfg, predictions.to_frame(), self.rows.copy(), "val"))

    def score(self, values: np.ndarray | None = None) -> float:
        return self.scores(values).get("score", math.nan)

    def loss(self, values: np.ndarray) -> float:
        return as_loss(self.score(values), metric_mode(self.cfg))

    def take(self, chosen: np.ndarray) -> "Judge":
        """For the rows that a mask marks."""
        return replace(self, predictions=self.predictions.take(chosen), rows=self.rows[chosen].reset_index(drop=True))

    def only(self, target: str) -> "Judge":
        """A judge that is enough while only this target's columns change."""
        return self


@dataclass(frozen=True)
class JudgedTarget:
    places: list[int]  # of its columns among the values
    known: np.ndarray  # marks the rows that have a truth
    values: TargetValues  # of those rows; its predictions are not used

    @property
    def truth(self) -> np.ndarray:
        return self.values.truth

    @property
    def classes(self) -> list[str] | None:
        return self.values.classes

    def beside(self, values: np.ndarray) -> TargetValues:
        if len(self.truth) == len(values):
            rows: Any = slice(None)  # spares a copy
        else:
            rows = self.known
        if self.classes:
            return self.values.with_predicted(values[:, self.places][rows])
        return self.values.with_predicted(values[:, self.places[0]][rows])

    def take(self, chosen: np.ndarray) -> "JudgedTarget":
        values = replace(self.values, truth=self.truth[chosen[self.known]])
        return replace(self, known=self.known[chosen], values=values)


@dataclass(frozen=True)
class StockJudge:
    """The same answers as a `Judge` whose metric is a stock one, without DataFrames in between."""

    metric: Metric
    mode: str
    columns: list[str]
    targets: dict[str, JudgedTarget]

    @classmethod
    def matching(cls, cfg: Config, predictions: Predictions, rows: pd.DataFrame, score: float) -> "StockJudge | None":
        """None unless it gives `score`, which `calc_metric` gave: users edit metrics.py, and may keep the name."""
        metric = find_metric(cfg.metric)
        names = as_list(cfg.target_cols)
        if metric is None or metric.by_row or not all(predictions.has_numbers_for(name) for name in names):
            return None
        columns = predictions.numeric_columns
        place_of = {column: place for place, column in enumerate(columns)}
        try:
            targets = {}
            for name, values in values_to_score(cfg, metric, predictions, rows).items():
                if metric.wants == "ranking" and not values.classes:  # its predictions are labels
                    return None
                own_columns = predictions.columns_of(name)
                if values.classes and name not in predictions.classes:  # one-hot
                    own_columns = names
                places = [place_of[column] for column in own_columns]
                targets[name] = JudgedTarget(places, rows[name].notna().to_numpy(), values)
            judge = cls(metric, metric_mode(cfg), columns, targets)
            stock_score = judge.score(predictions.numbers(columns))
        except (UsageError, ValueError):  # an edited metric may take what the stock one does not
            return None
        if not math.isclose(stock_score, score, rel_tol=1e-9):
            return None
        return judge

    @property
    def mean_over_rows(self) -> MeanOverRows | None:
        if isinstance(self.metric.score, MeanOverRows):
            return self.metric.score
        return None

    @property
    def is_quadratic(self) -> bool:
        """Whether each row's term is the square of its value less its truth."""
        if any(target.classes for target in self.targets.values()):
            return False
        return self.mean_over_rows is not None and self.mean_over_rows.terms is squared_errors

    def score(self, values: np.ndarray) -> float:
        targets = [target for target in self.targets.values() if len(target.truth)]
        with warnings.catch_warnings(action="ignore"):
            return mean_of_known([self.metric.score(target.beside(values)) for target in targets])

    def loss(self, values: np.ndarray) -> float:
        return as_loss(self.score(values), self.mode)

    def take(self, chosen: np.ndarray) -> "StockJudge":
        return replace(self, targets={name: target.take(chosen) for name, target in self.targets.items()})

    def only(self, target: str) -> "StockJudge":
        return replace(self, targets={target: self.targets[target]})


AnyJudge = Judge | StockJudge
