"""How much of the gap between two scores is noise: a paired half-sample bootstrap.

Both are scored on the same random halves of the rows, or of the groups. A score varies over halves as it does over
samples drawn with replacement, and no id stands twice, so metrics that join or group by id stay right.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foldwise.predictions.judge import Judge, StockJudge
from foldwise.predictions.metrics import MeanOverRows
from foldwise.predictions.metrics.by_row import RowScores
from foldwise.predictions.scoring import mean_of_known

RESAMPLES = 200
_MOST_BLOCKS = 1024  # more rows or groups than this are dealt at random into so many blocks
_BATCHES = 20


@functools.lru_cache(maxsize=4)
def _halves(blocks: int, resamples: int) -> np.ndarray:
    half = np.arange(blocks) < blocks // 2
    return np.random.default_rng(0).permuted(np.tile(half, (resamples, 1)), axis=1)


def _deal(units: pd.Series, most_blocks: int) -> tuple[np.ndarray, int]:
    """Each row's block, and how many there are."""
    unit_of_row, names = pd.factorize(units)
    alone = unit_of_row < 0
    count = len(names) + int(alone.sum())
    unit_of_row[alone] = np.arange(len(names), count)
    blocks = min(count, most_blocks)
    block_of_unit = np.random.default_rng(1).permutation(count) % blocks
    return block_of_unit[unit_of_row], blocks


@dataclass(frozen=True)
class Bootstrap:
    block_of_row: np.ndarray
    halves: np.ndarray  # resamples x blocks; marks the blocks in each half

    @classmethod
    def over(cls, units: pd.Series, resamples: int) -> "Bootstrap":
        """`units` is each row's group or id. A row with none stands alone."""
        block_of_row, blocks = _deal(units, _MOST_BLOCKS)
        return cls(block_of_row, _halves(blocks, resamples))

    @property
    def blocks(self) -> int:
        return self.halves.shape[1]

    def scores(self, judge: Judge) -> np.ndarray:
        """The score on each half."""
        return np.array([judge.take(half[self.block_of_row]).score() for half in self.halves])

    def scores_of_rows(self, targets: list[RowScores]) -> np.ndarray:
        by_target = [self._ratios(self.block_of_row, target.earned, target.possible) for target in targets]
        return np.array([mean_of_known(list(scores)) for scores in zip(*by_target, strict=True)])

    def stock_scores(self, judge: StockJudge, values: np.ndarray) -> np.ndarray:
        if judge.mean_over_rows:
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
            by_target.append(self._ratios(blocks, mean.terms(target.beside(values))) ** mean.power)
        return np.mean(by_target, axis=0)

    def _ratios(self, blocks: np.ndarray, terms: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """For each half, the sum of its rows' terms over that of their weights, which are 1 unless given."""
        by_block = [np.bincount(blocks, values, self.blocks) for values in (terms, weights)]
        totals, rows = (self.halves @ np.column_stack(by_block)).T
        rows[rows == 0] = np.nan
        return totals / rows

    def margin(self, gaps: np.ndarray) -> float:
        """Half the width of the 95% interval of a gap, from its values on the halves. NaN if too few have one."""
        from scipy.special import stdtrit  # Student's t quantile. Imported here, since a plain listing needs none.

        known = gaps[np.isfinite(gaps)]
        if len(known) < max(2, len(gaps) / 2) or self.blocks < 2:
            return math.nan
        return float(stdtrit(self.blocks - 1, 0.975) * self._standard_error(known))

    def _standard_error(self, gaps: np.ndarray) -> float:
        half = self.blocks // 2
        return gaps.std(ddof=1) * math.sqrt(half / (self.blocks - half))


class BatchMeans(Bootstrap):
    """For a metric of the user's own on arrays, which is too slow to call on hundreds of halves.

    The rows are dealt into a few batches that stand in for the halves, so each row is scored once.
    """

    @classmethod
    def of(cls, units: pd.Series) -> "BatchMeans":
        block_of_row, blocks = _deal(units, _BATCHES)
        return cls(block_of_row, np.eye(blocks, dtype=bool))

    def _standard_error(self, gaps: np.ndarray) -> float:
        return gaps.std(ddof=1) / math.sqrt(len(gaps))
