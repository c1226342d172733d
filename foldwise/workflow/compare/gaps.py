"""Each experiment's gap to a leader, with its noise, on the rows that both have."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import FoldwiseError, UsageError
from foldwise.core.files import digest, read_json, write_text
from foldwise.predictions.judge import Judge, StockJudge
from foldwise.predictions.keys import ids_of, positions_of
from foldwise.predictions.metrics import MeanOverRows, Metric, find_metric
from foldwise.predictions.scoring import import_metric, mean_of_known, row_scores
from foldwise.predictions.table import Predictions
from foldwise.predictions.table.storage import arrays_file
from foldwise.store.summary import Summary
from foldwise.workflow.compare.bootstrap import RESAMPLES, BatchMeans, Bootstrap
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.metric_versions import metric_code, metric_name

CACHE = ".bootstrap.json"  # in each experiment's folder: its scores on the halves, which no leader changes

_Scored = tuple[float, Callable[[], np.ndarray]]  # the score on all rows, and what gives those on the halves


@dataclass(frozen=True)
class Gap:
    size: float  # an experiment's score less the leader's
    margin: float  # half the width of its 95% interval


class _NotTheStockScore(Exception):
    """Users edit metrics.py, and may keep the name."""


def store_scores(experiment: Experiment) -> None:
    """Score the halves now, if that is quick, so that `compare` need not open hundreds of OOF files."""
    summary = experiment.stored_summary
    metric = find_metric(experiment.options.metric)
    if summary and summary.pooled and metric and isinstance(metric.score, MeanOverRows):
        gaps = Gaps(experiment, summary, RESAMPLES, scorer=experiment)
        if gaps.stock_judge:
            gaps.all_rows.scores(experiment, summary)


class Gaps:
    """Scores all on the leader's table, with the metric of `scorer`. That is imported only if it is no stock one."""

    def __init__(self, leader: Experiment, summary: Summary, resamples: int, scorer: Experiment) -> None:
        self.leader = leader
        self.scorer = scorer
        self.summary = summary
        self.resamples = resamples
        oof, self.rows = leader.truth.pair(leader.read_oof())
        self.stock_judge = None
        if summary.score is not None:
            self.stock_judge = StockJudge.matching(leader.options, oof, self.rows, summary.score)
        self.all_rows = _Resampled(self, np.ones(len(self.rows), bool))

    def of(self, other: Experiment, summary: Summary) -> Gap:
        resampled = self.all_rows
        if summary.ids != self.summary.ids:
            shared = positions_of(resampled.ids, other.read_oof().ids) >= 0
            if not shared.any():
                raise UsageError("it shares no rows with the leader.")
            resampled = _Resampled(self, shared)

        metric = find_metric(self.leader.options.metric)
        if metric and metric.by_row:
            with suppress(_NotTheStockScore):
                return resampled.gap(other, summary)
        elif not has_arrays(self.leader) and not has_arrays(other):
            return resampled.gap(other, summary)
        return resampled.in_batches.gap(other, summary)

    def own_judge(self, experiment: Experiment, oof: Predictions, rows: pd.DataFrame) -> Judge:
        cfg, calc_metric = self._own_metric
        return Judge(experiment.config_for_metric(cfg), calc_metric, oof.without_folds(), rows)

    @cached_property
    def _own_metric(self) -> tuple[Config, Callable[..., Any]]:
        cfg = self.scorer.config()
        return cfg, import_metric(cfg)


class _Resampled:
    """Some of the leader's rows, and the halves of them."""

    def __init__(self, gaps: Gaps, chosen: np.ndarray, batches: bool = False) -> None:
        self.gaps = gaps
        self.chosen = chosen
        self.has_all_rows = bool(chosen.all())
        self.rows = gaps.rows
        if not self.has_all_rows:
            self.rows = gaps.rows[chosen].reset_index(drop=True)
        self.stock_judge = None
        if gaps.stock_judge:
            self.stock_judge = gaps.stock_judge.take(chosen)

        cfg = gaps.leader.options
        self.ids = ids_of(self.rows, cfg.id_col)
        self.group_col = None
        units = self.ids
        if cfg.group_col in self.rows:
            self.group_col = cfg.group_col
            units = self.rows[cfg.group_col]
        self.bootstrap = BatchMeans.of(units) if batches else Bootstrap.over(units, gaps.resamples)
        metric = [metric_name(cfg.metric), metric_code(gaps.scorer.representative)]
        self.key = digest([self._digest_of_rows(), self.group_col, "batches" if batches else gaps.resamples, metric])

    @cached_property
    def in_batches(self) -> "_Resampled":
        return _Resampled(self.gaps, self.chosen, batches=True)

    def gap(self, other: Experiment, summary: Summary) -> Gap:
        gaps = self.scores(other, summary) - self.leader_scores
        return Gap(float(gaps[0]), self.bootstrap.margin(gaps[1:]))

    @cached_property
    def leader_scores(self) -> np.ndarray:
        return self.scores(self.gaps.leader, self.gaps.summary)

    def scores(self, experiment: Experiment, summary: Summary) -> np.ndarray:
        """The score on all these rows, and then on each half."""
        key = digest([self.key, experiment.records, experiment.results_digest])
        file = experiment.path / CACHE
        stored = _stored_scores(file, key)
        if stored is not None and _is_the_score(stored[0], summary):
            return stored

        oof = experiment.read_oof().pick(self.ids, str(self.gaps.leader.path))
        whole, score_halves = self._score(experiment, summary, oof)
        if stored is not None and stored[0] == whole:  # a metric may read what the key does not hold
            return stored
        scores = np.array([whole, *score_halves()])
        if self.has_all_rows or experiment is not self.gaps.leader:  # the leader keeps those of all its rows
            with suppress(OSError, FoldwiseError):  # a folder that may only be read
                write_text(file, json.dumps({"key": key, "scores": scores.tolist()}))
        return scores

    def _score(self, experiment: Experiment, summary: Summary, oof: Predictions) -> _Scored:
        """An edited metric may give the stock one's score with the leader's settings, and another with these."""
        metric = find_metric(experiment.options.metric)
        if metric and metric.by_row and not isinstance(self.bootstrap, BatchMeans):
            return self._score_by_row(experiment, summary, oof, metric)
        stock = self.stock_judge
        if stock and stock.columns == oof.numeric_columns:
            values = oof.numbers(stock.columns)
            whole = stock.score(values)
            if not self._has_just_the_rows_of(summary) or _is_the_score(whole, summary):
                return whole, partial(self.bootstrap.stock_scores, stock, values)
        judge = self.gaps.own_judge(experiment, oof, self.rows)
        return judge.score(), partial(self.bootstrap.scores, judge)

    def _score_by_row(self, experiment: Experiment, summary: Summary, oof: Predictions, metric: Metric) -> _Scored:
        """Each mask or document is scored once, and the halves are sums of those scores."""
        cfg = experiment.options
        try:
            targets = [row_scores(cfg, metric, oof, self.rows, target) for target in as_list(cfg.target_cols)]
        except UsageError:
            raise _NotTheStockScore from None
        whole = mean_of_known([target.score for target in targets])
        if self._has_just_the_rows_of(summary):
            if not _is_the_score(whole, summary):
                raise _NotTheStockScore
        elif not math.isclose(whole, self.gaps.own_judge(experiment, oof, self.rows).score(), rel_tol=1e-9):
            raise _NotTheStockScore
        return whole, partial(self.bootstrap.scores_of_rows, targets)

    def _has_just_the_rows_of(self, summary: Summary) -> bool:
        return summary.ids == self.gaps.summary.ids and self.has_all_rows

    def _digest_of_rows(self) -> str:
        cfg = self.gaps.leader.options
        if self.stock_judge:
            deciding = self.rows[[*as_list(cfg.id_col), *as_list(self.group_col), *as_list(cfg.target_cols)]]
        else:
            deciding = self.rows.astype(str)  # an own metric may read any column
        return digest(pd.util.hash_pandas_object(deciding, index=False).to_numpy().tobytes())


def has_arrays(experiment: Experiment) -> bool:
    return arrays_file(experiment.runs[0].folder.predictions("val")).exists()


def _is_the_score(score: float, summary: Summary) -> bool:
    return summary.score is not None and math.isclose(score, summary.score, rel_tol=1e-9)


def _stored_scores(file: Path, key: str) -> np.ndarray | None:
    with suppress(OSError, UsageError, KeyError):
        stored = read_json(file)
        if stored["key"] == key:
            return np.array(stored["scores"], float)
    return None
