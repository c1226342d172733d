"""Fit a blend's weights, thresholds and tuned keys, on all rows and with each fold held out."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
from tqdm import tqdm

from foldwise.predictions.arrays import size_in_bytes
from foldwise.predictions.direction import as_loss, metric_mode
from foldwise.predictions.judge import AnyJudge, Judge
from foldwise.predictions.table import Predictions
from foldwise.workflow.blend.climbing import Loss, climb, equal_weights, loss_of_weights, weighted_sum
from foldwise.workflow.blend.stack import Stack
from foldwise.workflow.blend.thresholds import Rule, ThresholdSearch, apply_thresholds
from foldwise.workflow.blend.tuning import Settings, Tuner, with_settings

# Each step of a search blends and scores arrays anew, so it sees only so much of each member's.
_BYTES_SEARCHED = 1 << 28
_LEAST_ROWS_SEARCHED = 32
_SMALLEST_STEP_ON_ARRAYS = 1 / 16


@dataclass(frozen=True)
class Fit:
    weights: np.ndarray
    rules: dict[str, Rule] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Fitter:
    judge: Judge
    quick_judge: AnyJudge  # for a search that changes nothing but the block of numbers
    stack: Stack
    climbs: bool
    thresholds: ThresholdSearch | None
    tuner: Tuner | None

    @property
    def has_anything_to_fit(self) -> bool:
        return bool(self.climbs or self.thresholds or self.tuner)

    def fit(self, chosen: np.ndarray) -> Fit:
        """From the rows that `chosen` marks alone. The climb is judged under the mean's thresholds and keys."""
        chosen = self._searched(chosen)
        fit = Fit(equal_weights(len(self.stack.values)))
        if self.tuner:
            fit = replace(fit, settings=self.tuner.start)
        fit = self._fit_decisions(fit, chosen, roughly=self.climbs)
        if not self.climbs:
            return fit
        if self.stack.arrays:
            weights = climb(self._loss_of_weights(fit, chosen), len(fit.weights), _SMALLEST_STEP_ON_ARRAYS)
        else:
            weights = climb(self._loss_of_weights(fit, chosen), len(fit.weights))
        return self._fit_decisions(replace(fit, weights=weights), chosen)

    def score(self, fit: Fit, blended: Predictions, chosen: np.ndarray | None = None) -> float:
        """By `calc_metric`, of what the stack gave for the fit's weights and these rows."""
        return self._judge_of(self._decided(fit, blended), fit.settings, chosen).score()

    def held_out_score(self) -> float | None:
        """Each fold's rows, blended with what was fitted on the others. None if there are no others to fit on."""
        folds = self.stack.folds
        if len(np.unique(folds)) < 2:
            return None
        parts = []
        scores = []
        for fold in tqdm(np.unique(folds), "holding out each fold", disable=None, leave=False, delay=2):
            held = folds == fold
            fit = self.fit(~held)
            blended = self.stack.blend(fit.weights, held)
            if self.tuner:  # the metric takes one value of a key at a time, so the folds cannot be pooled
                scores.append(self.score(fit, blended, held))
            else:
                parts.append(self._decided(fit, blended))
        if self.tuner:
            return float(np.average(scores, weights=np.unique(folds, return_counts=True)[1]))
        in_the_tables_order = np.argsort(np.argsort(folds, kind="stable"))
        return self._judge_of(Predictions.concat(parts).take(in_the_tables_order), {}, None).score()

    def _fit_decisions(self, fit: Fit, chosen: np.ndarray, roughly: bool = False) -> Fit:
        """The thresholds and the tuned keys, for the fit's weights."""
        if self.thresholds:
            values = weighted_sum(fit.weights, self.stack.values)[chosen]
            judge = self.quick_judge.take(chosen)
            if self.tuner or self.stack.others:
                judge = self._judge_of(self.stack.blend(fit.weights, chosen), fit.settings, chosen)
            fit = replace(fit, rules=self.thresholds.fit(judge, values, chosen, fit.rules))
        if self.tuner:
            decided = self._decided(fit, self.stack.blend(fit.weights, chosen))
            loss = partial(self._loss, decided, chosen)
            fit = replace(fit, settings=self.tuner.fit(loss, fit.settings, roughly))
        return fit

    def _loss_of_weights(self, fit: Fit, chosen: np.ndarray) -> Loss:
        if not self.tuner and not self.stack.others:
            return loss_of_weights(self.quick_judge, self.stack.values, chosen, fit.rules)

        def loss(weights: np.ndarray) -> float:
            return self._loss(self._decided(fit, self.stack.blend(weights, chosen)), chosen, fit.settings)

        return loss

    def _loss(self, decided: Predictions, chosen: np.ndarray, settings: Settings) -> float:
        judge = self._judge_of(decided, settings, chosen)
        return as_loss(judge.score(), metric_mode(judge.cfg))

    def _decided(self, fit: Fit, blended: Predictions) -> Predictions:
        if not fit.rules:
            return blended
        columns = self.stack.columns
        return blended.with_numbers(columns, apply_thresholds(fit.rules, blended.numbers(columns), columns))

    def _judge_of(self, predictions: Predictions, settings: Settings, chosen: np.ndarray | None) -> Judge:
        rows = self.judge.rows
        if chosen is not None:
            rows = rows[chosen].reset_index(drop=True)
        return with_settings(replace(self.judge, predictions=predictions, rows=rows), settings)

    def _searched(self, chosen: np.ndarray) -> np.ndarray:
        """All of those rows, or where their arrays are large, those of some ids drawn at random."""
        if not self.stack.arrays:
            return chosen
        first = self.stack.others[0]
        sizes = sum(size_in_bytes(first.frame[name]) for name in self.stack.arrays) * chosen
        if np.sum(sizes) <= _BYTES_SEARCHED:
            return chosen
        id_of_row, ids = pd.factorize(first.ids)
        turns = np.random.default_rng(0).permutation(len(ids))[id_of_row]
        last_turn = np.searchsorted(np.bincount(turns, sizes).cumsum(), _BYTES_SEARCHED)
        last_turn = max(last_turn, np.sort(turns[chosen])[:_LEAST_ROWS_SEARCHED][-1])
        return chosen & (turns <= last_turn)
