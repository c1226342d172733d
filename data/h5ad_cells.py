"""Read the parts of an h5ad file that the recipe needs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import foldwise as fw

VALUES_AT_ONCE = 20_000_000


@contextmanager
def open_h5ad(path: str) -> Iterator[Any]:
    """X and raw stay on the disk."""
    anndata = fw.import_extra("anndata", "cells")
    try:
        with warnings.catch_warnings(action="ignore"):  # about older layouts, which it reads all the same
            cells = anndata.read_h5ad(Path(path).expanduser(), backed="r")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise fw.UsageError(f"Cannot read {path} as an h5ad file: {error}") from None
    try:
        if not cells.obs_names.is_unique:
            twice = cells.obs_names[cells.obs_names.duplicated()][0]
            raise fw.UsageError(f"{path} has the cell {twice} twice. Use anndata's obs_names_make_unique.")
        yield cells
    finally:
        cells.file.close()


def matrix_and_genes(cells: Any, cfg: fw.Config) -> tuple[Any, pd.Index]:
    layers = ["X", *(["raw"] if cells.raw is not None else []), *cells.layers]
    if cfg.layer not in layers:
        raise fw.UsageError(f"layer is {cfg.layer}, but {cells.filename} has only {', '.join(layers)}.")
    part = cells.raw if cfg.layer == "raw" else cells
    if cfg.gene_col and cfg.gene_col not in part.var:
        raise fw.UsageError(f"gene_col is {cfg.gene_col}, but var has only: {', '.join(part.var.columns)}.")
    matrix = part.X if cfg.layer in ("X", "raw") else cells.layers[cfg.layer]
    if getattr(matrix, "format", None) == "csc":  # slow to read by rows
        matrix = sparse.csr_matrix(matrix[:])
    return matrix, pd.Index(part.var[cfg.gene_col] if cfg.gene_col else part.var.index).astype(str)


def expression(matrix: Any, rows: np.ndarray, normalize: bool) -> Iterator[np.ndarray]:
    """These rows as dense blocks. With `normalize`, each cell's counts add up to 10,000."""
    size = max(1, VALUES_AT_ONCE // matrix.shape[1])
    for start in range(0, len(rows), size):
        ascending, order = np.unique(rows[start : start + size], return_inverse=True)  # as HDF5 wants them
        block = matrix[ascending]
        block = np.nan_to_num(block.toarray() if sparse.issparse(block) else block).astype("float32")[order]
        if normalize:
            if (block < 0).any():
                raise fw.UsageError(
                    "The expression values are scaled already: some are negative. "
                    "Set normalize to False, or set layer to one that has counts."
                )
            block *= 10_000 / block.sum(axis=1, keepdims=True).clip(min=1e-9)
        yield block
