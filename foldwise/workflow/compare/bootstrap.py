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

RESAMPLES = 200
_MOST_BLOCKS = 1024  # more rows or groups than this are dealt at random into so many blocks


@functools.lru_cache(maxsize=4)
def _halves(blocks: int, resamples: int) -> np.ndarray:
    half = np.arange(blocks) < blocks // 2
    return np.random.default_rng(0).permuted(np.tile(half, (resamples, 1)), axis=1)


@dataclass(frozen=True)
class Bootstrap:
    block_of_row: np.ndarray
    halves: np.ndarray  # resamples x blocks

    @classmethod
    def over(cls, units: pd.Series, resamples: int) -> "Bootstrap":
        """`units` is each row's group or id. A row with none stands alone."""
        codes, names = pd.factorize(units)
        alone = codes < 0
        codes[alone] = len(names) + np.arange(alone.sum())
        count = len(names) + int(alone.sum())
        blocks = min(count, _MOST_BLOCKS)
        return cls(np.random.default_rng(1).permutation(count)[codes] % blocks, _halves(blocks, resamples))

    @property
    def blocks(self) -> int:
        return self.halves.shape[1]

    def scores(self, judge: AnyJudge, values: np.ndarray) -> np.ndarray:
        """The score on each half."""
        if not (isinstance(judge, StockJudge) and judge.row_terms):
            halves = (half[self.block_of_row] for half in self.halves)
            return np.array([judge.take(rows).score(values[rows]) for rows in halves])
        terms, power = judge.row_terms
        by_target = []
        for target in (target for target in judge.targets.values() if len(target.truth)):
            blocks = self.block_of_row[target.known]
            sums = [np.bincount(blocks, each, self.blocks) for each in (terms(target.column(values)), None)]
            total, count = (self.halves @ np.transpose(sums)).T
            by_target.append((total / np.where(count, count, np.nan)) ** power)
        return np.mean(by_target, axis=0)

    def margin(self, gaps: np.ndarray) -> float:
        """Half the width of the 95% interval of a gap, from its values on the halves. NaN if too few have one."""
        known, half = gaps[np.isfinite(gaps)], self.blocks // 2
        if len(known) < max(2, len(gaps) / 2) or not half:
            return math.nan
        return _t_quantile(self.blocks - 1) * float(known.std(ddof=1)) * math.sqrt(half / (self.blocks - half))


def _t_quantile(freedom: int) -> float:
    if freedom >= 30:
        return 1.96 + 2.45 / freedom  # right to 0.001, and spares the import
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))
