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
    """The matrix that `cfg.layer` names, and the names of its columns."""
    matrix, var = find_layer(cells, cfg.layer)
    if getattr(matrix, "format", None) == "csc":  # slow to read by rows
        matrix = sparse.csr_matrix(matrix[:])
    if not cfg.gene_col:
        return matrix, var.index.astype(str)
    if cfg.gene_col not in var:
        raise fw.UsageError(f"gene_col is {cfg.gene_col}, but var has only: {', '.join(var.columns)}.")
    return matrix, pd.Index(var[cfg.gene_col]).astype(str)


def find_layer(cells: Any, layer: str) -> tuple[Any, pd.DataFrame]:
    """Its matrix, and its table of genes."""
    if layer == "X":
        return cells.X, cells.var
    if layer == "raw" and cells.raw is not None:
        return cells.raw.X, cells.raw.var
    if layer in cells.layers:
        return cells.layers[layer], cells.var
    layers = ["X", *cells.layers]
    if cells.raw is not None:
        layers.append("raw")
    raise fw.UsageError(f"layer is {layer}, but {cells.filename} has only {', '.join(layers)}.")


def expression(matrix: Any, rows: np.ndarray, normalize: bool) -> Iterator[np.ndarray]:
    """These rows as dense blocks. With `normalize`, each cell's counts add up to 10,000."""
    size = max(1, VALUES_AT_ONCE // matrix.shape[1])
    for start in range(0, len(rows), size):
        ascending, order = np.unique(rows[start : start + size], return_inverse=True)  # as HDF5 wants them
        block = matrix[ascending]
        if sparse.issparse(block):
            block = block.toarray()
        block = np.nan_to_num(block).astype("float32")[order]
        if normalize:
            if (block < 0).any():
                raise fw.UsageError(
                    "The expression values are scaled already: some are negative. "
                    "Set normalize to False, or set layer to one that has counts."
                )
            block *= 10_000 / block.sum(axis=1, keepdims=True).clip(min=1e-9)
        yield block


def name_column(cfg: fw.Config) -> str:
    """The one that holds the cells' names: of a key such as ["h5ad", "barcode"], the last."""
    if not cfg.id_col:
        raise fw.UsageError("Set id_col to the column with the cells' names.")
    return fw.as_list(cfg.id_col)[-1]
