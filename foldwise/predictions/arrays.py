"""Columns that hold a numpy array in each row: masks, volumes, or a document's token probabilities."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.core.mapped import ArraySpace, private_copies


def array_column(cfg: Config, arrays: Iterable[Any]) -> np.ndarray:
    """A column for a DataFrame, from an array or a tensor for each row.

    Give it a generator: beyond 256 MB the arrays go to the run's disk as they come, and take no memory.
    """
    space = ArraySpace(getattr(cfg, "run_dir", None))
    return as_cells(space.copies(map(as_numpy, arrays)))


def as_cells(arrays: Sequence[Any] | np.ndarray) -> np.ndarray:
    """One object for each row, also where numpy would stack them."""
    return np.fromiter(arrays, dtype=object, count=len(arrays))


def as_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor
        return values.detach().cpu().numpy()
    return np.asarray(values)


def holds_arrays(column: pd.Series) -> bool:
    """Whether each cell is an array or a tensor, of numbers or of text. A row may have None or NaN instead."""
    if column.dtype != object:
        return False
    found = False
    for cell in column.to_numpy():
        if _is_missing(cell) or (isinstance(cell, list) and not cell):
            continue
        if not getattr(cell, "ndim", 0) or isinstance(cell, pd.Series | pd.DataFrame) or cell.dtype == object:
            return False
        found = True
    return found


def tensors_as_arrays(column: pd.Series) -> np.ndarray:
    cells = column.to_numpy(copy=True)
    for row, cell in enumerate(cells):
        if _is_missing(cell):
            cells[row] = None
        else:
            cells[row] = as_numpy(cell)
    return cells


def _is_missing(cell: Any) -> bool:
    return cell is None or cell is pd.NA or (isinstance(cell, float) and math.isnan(cell))


def own_copy(column: pd.Series) -> np.ndarray:
    """The column for code that may change its arrays in place."""
    cells = column.to_numpy(copy=True)
    rows = [row for row, cell in enumerate(cells) if cell is not None]
    cells[rows] = as_cells(private_copies(cells[rows]))
    return cells


def size_in_bytes(column: pd.Series) -> np.ndarray:
    """Of each row's array."""
    return np.array([getattr(cell, "nbytes", 0) for cell in column.to_numpy()], dtype=np.int64)
