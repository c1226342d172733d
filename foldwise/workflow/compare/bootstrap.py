"""How much of the gap between two scores is noise: a paired half-sample bootstrap.

Both are scored on the same random halves of the rows, or of the groups. A score varies over halves as it does over
samples drawn with replacement, and no id stands twice, so metrics that join or group by id stay right.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foldwise.predictions.judge import AnyJudge, StockJudge
from foldwise.predictions.metrics import MeanOverRows

RESAMPLES = 200
_MOST_BLOCKS = 1024  # more rows or groups than this are dealt at random into so many blocks


@functools.lru_cache(maxsize=4)
def _halves(blocks: int, resamples: int) -> np.ndarray:
    half = np.arange(blocks) < blocks // 2
    return np.random.default_rng(0).permuted(np.tile(half, (resamples, 1)), axis=1)


@dataclass(frozen=True)
class Bootstrap:
    block_of_row: np.ndarray
    halves: np.ndarray  # resamples x blocks; marks the blocks in each half

    @classmethod
    def over(cls, units: pd.Series, resamples: int) -> "Bootstrap":
        """`units` is each row's group or id. A row with none stands alone."""
        unit_of_row, names = pd.factorize(units)
        alone = unit_of_row < 0
        count = len(names) + int(alone.sum())
        unit_of_row[alone] = np.arange(len(names), count)
        blocks = min(count, _MOST_BLOCKS)
        block_of_unit = np.random.default_rng(1).permutation(count) % blocks
        return cls(block_of_unit[unit_of_row], _halves(blocks, resamples))

    @property
    def blocks(self) -> int:
        return self.halves.shape[1]

    def scores(self, judge: AnyJudge, values: np.ndarray) -> np.ndarray:
        """The score on each half."""
        if isinstance(judge, StockJudge) and judge.mean_over_rows:
            return self._scores_from_sums(judge, judge.mean_over_rows, values)
        scores = []
        for half in self.halves:
            chosen = half[self.block_of_row]
            scores.append(judge.take(chosen).score(values[chosen]))
        return np.array(scores)

    def _scores_from_sums(self, judge: StockJudge, mean: MeanOverRows, values: np.ndarray) -> np.ndarray:
        by_target = []
        for target in judge.targets.values():
            if not len(target.truth):
                continue
            blocks = self.block_of_row[target.known]
            block_totals = np.bincount(blocks, mean.terms(target.beside(values)), self.blocks)
            block_rows = np.bincount(blocks, minlength=self.blocks)
            totals, rows = (self.halves @ np.column_stack([block_totals, block_rows])).T
            rows[rows == 0] = np.nan
            by_target.append((totals / rows) ** mean.power)
        return np.mean(by_target, axis=0)

    def margin(self, gaps: np.ndarray) -> float:
        """Half the width of the 95% interval of a gap, from its values on the halves. NaN if too few have one."""
        from scipy.special import stdtrit  # Student's t quantile. Imported here, since a plain listing needs none.

        known = gaps[np.isfinite(gaps)]
        half = self.blocks // 2
        if len(known) < max(2, len(gaps) / 2) or not half:
            return math.nan
        standard_error = known.std(ddof=1) * math.sqrt(half / (self.blocks - half))
        return float(stdtrit(self.blocks - 1, 0.975) * standard_error)
