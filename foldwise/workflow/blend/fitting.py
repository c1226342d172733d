"""Fit a blend's weights and thresholds, on all rows and with each fold held out."""

from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from foldwise.predictions.judge import AnyJudge
from foldwise.workflow.blend.climbing import climb, equal_weights, loss_of_weights, weighted_sum
from foldwise.workflow.blend.thresholds import Rule, ThresholdSearch, apply_thresholds


@dataclass(frozen=True)
class Fit:
    weights: np.ndarray
    rules: dict[str, Rule]


@dataclass(frozen=True)
class Fitter:
    judge: AnyJudge
    stack: np.ndarray  # members x rows x columns
    climbs: bool
    thresholds: ThresholdSearch | None

    def fit(self, chosen: np.ndarray) -> Fit:
        """From the rows that `chosen` marks alone. The climb is judged under the mean's thresholds."""
        weights = equal_weights(len(self.stack))
        rules = self._fit_rules(weights, chosen)
        if self.climbs:
            weights = climb(loss_of_weights(self.judge, self.stack, chosen, rules), len(weights))
            rules = self._fit_rules(weights, chosen, start=rules)
        return Fit(weights, rules)

    def held_out(self, folds: np.ndarray) -> np.ndarray | None:
        """Each fold's rows, blended with what was fitted on the others. None if there are no others to fit on."""
        numbers = np.unique(folds)
        if len(numbers) < 2 and (self.thresholds or self.climbs):
            return None
        values = np.empty(self.stack.shape[1:])
        for fold in tqdm(numbers, "holding out each fold", disable=None, leave=False, delay=2):
            held = folds == fold
            fit = self.fit(~held)
            blended = weighted_sum(fit.weights, (member[held] for member in self.stack))
            values[held] = apply_thresholds(fit.rules, blended, self.judge.columns)
        return values

    def _fit_rules(
        self, weights: np.ndarray, chosen: np.ndarray, start: dict[str, Rule] | None = None
    ) -> dict[str, Rule]:
        if self.thresholds is None:
            return {}
        values = weighted_sum(weights, self.stack)[chosen]
        return self.thresholds.fit(self.judge.take(chosen), values, chosen, start)
