"""Synthetic counts, in which each cell type and each phase raises a few marker genes. Some phases are unlabelled."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import foldwise as fw

DATA_KEYS = ["h5ad", "train_df"]
CELLS, GENES, MARKERS = 400, 80, 6
TASKS = {"cell_type": ["B", "T", "NK", "monocyte"], "phase": ["G1", "S", "G2M"]}


def settings(folder: Path) -> dict[str, Any]:
    return {
        "h5ad": folder / "train.h5ad",
        "test_h5ad": folder / "test.h5ad",
        "train_df": folder / "train.csv",
        "test_df": folder / "test.csv",
        "target_cols": list(TASKS),
        "epochs": 12,
    }


def make_sample(folder: Path) -> None:
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({task: rng.choice(names, CELLS) for task, names in TASKS.items()})
    rates = np.tile(rng.uniform(0.2, 0.8, GENES), (CELLS, 1))
    for k, (task, name) in enumerate((task, name) for task, names in TASKS.items() for name in names):
        rates[obs[task] == name, k * MARKERS : (k + 1) * MARKERS] *= 8
    obs.loc[rng.random(CELLS) < 0.2, "phase"] = None
    obs.index = pd.Index([f"cell{n:03d}" for n in range(CELLS)], dtype=object)
    var = pd.DataFrame(index=pd.Index([f"GENE{n}" for n in range(GENES)], dtype=object))
    counts = sparse.csr_matrix(rng.poisson(rates).astype("float32"))
    cells = fw.import_extra("anndata", "cells").AnnData(counts, obs.astype(object).astype("category"), var)
    cells[:320].copy().write_h5ad(folder / "train.h5ad")
    cells[320:].copy().write_h5ad(folder / "test.h5ad")
