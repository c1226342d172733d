"""Each experiment's gap to a leader, with its noise, on the rows that both have."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import FoldwiseError, UsageError
from foldwise.core.files import digest, read_json, write_text
from foldwise.predictions.averaging import line_up, positions_of
from foldwise.predictions.judge import AnyJudge, Judge, StockJudge, numeric_columns
from foldwise.predictions.metric_plugin import import_metric
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.quick_metrics import MEANS
from foldwise.workflow.compare.bootstrap import RESAMPLES, Bootstrap
from foldwise.workflow.experiments import Experiment

CACHE = ".bootstrap.json"  # in each experiment's folder: its scores on the halves, which no leader changes


def metric_code(experiment: Experiment) -> dict[str, str]:
    made_with = experiment.runs[0].manifest.predicted_with
    return {file: code for file, code in made_with.items() if file == "metrics.py" or file.startswith("metrics/")}


class Gaps:
    """Scores all with the leader's metric, on the leader's table. Its code is imported only if it is no stock one."""

    def __init__(self, leader: Experiment, summary: dict[str, Any], resamples: int) -> None:
        self.leader, self.summary, self.resamples = leader, summary, resamples
        self.cfg, self.id_col = leader.options, str(leader.options.id_col)
        self.oof, self.rows = leader.truth.join(leader.oof())
        self.stock = StockJudge.matching(self.cfg, self.oof, self.rows, summary["score"])
        self.group_col = self.cfg.group_col if self.cfg.group_col in self.rows else None
        self.whole = _Rows(self, np.ones(len(self.rows), bool))

    @cached_property
    def metric(self) -> tuple[Config, Callable[..., Any]]:
        cfg = self.leader.config()
        return cfg, import_metric(cfg)

    def of(self, other: Experiment, summary: dict[str, Any]) -> tuple[float, float]:
        """The other's score less the leader's, and half the width of that gap's 95% interval."""
        rows = self.whole
        if summary["ids"] != self.summary["ids"]:
            shared = positions_of(self.rows[self.id_col], other.oof()[self.id_col]) >= 0
            if not shared.any():
                raise UsageError("it shares no rows with the leader.")
            rows = _Rows(self, shared)
        gaps = rows.scores(other) - rows.leaders_scores
        return float(gaps[0]), rows.bootstrap.margin(gaps[1:])


def store_scores(experiment: Experiment) -> None:
    """Score the halves now, if that is quick, so that `compare` need not open hundreds of OOF files."""
    if experiment.stored_summary.get("pooled") and find_metric(experiment.options.metric) in MEANS:
        gaps = Gaps(experiment, experiment.stored_summary, RESAMPLES)
        if gaps.stock:
            gaps.whole.scores(experiment)


class _Rows:
    """Some of the leader's rows, and the halves of them."""

    def __init__(self, gaps: Gaps, chosen: np.ndarray) -> None:
        self.gaps, self.are_all = gaps, chosen.all()
        self.rows = gaps.rows if self.are_all else gaps.rows[chosen].reset_index(drop=True)
        self.ids = self.rows[gaps.id_col].drop_duplicates()
        self.bootstrap = Bootstrap.over(self.rows[gaps.group_col or gaps.id_col], gaps.resamples)
        self.stock = gaps.stock and gaps.stock.take(chosen)
        # An own metric may read any column.
        deciding = [gaps.id_col, *as_list(gaps.group_col), *as_list(gaps.cfg.target_cols)]
        table = self.rows[deciding] if self.stock else self.rows.astype(str)
        content = pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes()
        self.key = digest([digest(content), gaps.group_col, gaps.resamples, metric_code(gaps.leader)])

    @cached_property
    def leaders_scores(self) -> np.ndarray:
        return self.scores(self.gaps.leader)

    def scores(self, experiment: Experiment) -> np.ndarray:
        """The score on all these rows, and then on each half."""
        key, file = digest([self.key, experiment.records]), experiment.path / CACHE
        with suppress(OSError, UsageError, KeyError):
            if (cached := read_json(file))["key"] == key:
                return np.array(cached["scores"], float)
        judge, values = self._judged(experiment)
        scores = np.array([judge.score(values), *self.bootstrap.scores(judge, values)])
        if self.are_all or experiment is not self.gaps.leader:
            with suppress(OSError, FoldwiseError):  # a folder that may only be read
                write_text(file, json.dumps({"key": key, "scores": scores.tolist()}))
        return scores

    def _judged(self, experiment: Experiment) -> tuple[AnyJudge, np.ndarray]:
        id_col, oof = self.gaps.id_col, experiment.oof()
        if self.are_all and len(oof) == len(self.rows):
            oof = line_up(oof, self.ids, str(experiment.path), str(self.gaps.leader.path))
        else:
            oof = oof.iloc[positions_of(self.rows[id_col], oof[id_col])].reset_index(drop=True)
        columns = numeric_columns(oof, id_col)
        values = oof[columns].to_numpy(float)
        if self.stock and columns == self.stock.columns:
            return self.stock, values
        return Judge(*self.gaps.metric, oof.drop(columns="fold"), self.rows), values
