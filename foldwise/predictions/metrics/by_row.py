"""The stock metrics on arrays. They go row by row, so that no more than a row is in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.core.errors import UsageError
from foldwise.predictions.arrays import holds_arrays
from foldwise.predictions.keys import has_key, ids_of
from foldwise.predictions.masks.overlap import mask_scores
from foldwise.predictions.metrics.entities import f1_counts, predicted_tags, read_tags


@dataclass(frozen=True)
class RowScores:
    """What each row earned, of what was possible there. Any choice of rows is scored from the two sums."""

    earned: np.ndarray
    possible: np.ndarray  # 0 for a row that does not count

    @property
    def score(self) -> float:
        if not self.possible.any():
            return math.nan
        return float(self.earned.sum() / self.possible.sum())

    @property
    def by_row(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.earned / self.possible


ByRow = Callable[[Config, pd.DataFrame, pd.DataFrame, str], RowScores]  # of predictions, the rows beside, a target


def mask_overlap(
    overlap: Callable[..., float], cfg: Config, predictions: pd.DataFrame, rows: pd.DataFrame, target: str
) -> RowScores:
    """The mean over the rows. An empty cell of the table is an empty mask, so every row counts."""
    if not holds_arrays(predictions[target]):
        raise UsageError(f"{overlap.__name__} needs an array in each row of {target}. foldwise.array_column makes one.")
    return RowScores(mask_scores(cfg, overlap, predictions[target], rows, target), np.ones(len(rows)))


def entity_f1(cfg: Config, predictions: pd.DataFrame, rows: pd.DataFrame, target: str) -> RowScores:
    if any(_is_spoilt(cell) for cell in predictions[target]):
        return RowScores(np.full(len(rows), np.nan), np.ones(len(rows)))
    counts = np.zeros((len(rows), 2))
    for row, (cell, tags) in enumerate(zip(rows[target], predicted_tags(cfg, predictions, target), strict=True)):
        true_tags = read_tags(cfg, cell, target)
        if not true_tags:
            continue
        if len(true_tags) != len(tags):
            raise UsageError(f"{_row_name(cfg, rows, row)} has {len(true_tags)} tags, but {len(tags)} are predicted.")
        counts[row] = f1_counts(true_tags, tags)
    return RowScores(*counts.T)


def _is_spoilt(cell: object) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype.kind == "f" and not np.isfinite(cell).all()


def _row_name(cfg: Config, rows: pd.DataFrame, row: int) -> str:
    if has_key(rows, cfg.id_col):
        return f"The id {ids_of(rows, cfg.id_col).iloc[row]}"
    return f"Row {row}"
