"""Synthetic counts, in which each cell type and each phase raises a few marker genes. Some phases are unlabelled."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import foldwise as fw

DATA_KEYS = ["h5ad", "train_df"]
CELLS = 400
GENES = 80
MARKERS = 6  # for each class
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
    first_marker = 0
    for task, names in TASKS.items():
        for name in names:
            rates[obs[task] == name, first_marker : first_marker + MARKERS] *= 8
            first_marker += MARKERS
    obs.loc[rng.random(CELLS) < 0.2, "phase"] = None
    counts = sparse.csr_matrix(rng.poisson(rates).astype("float32"))

    obs.index = pd.Index([f"cell{number:03d}" for number in range(CELLS)], dtype=object)
    var = pd.DataFrame(index=pd.Index([f"GENE{number}" for number in range(GENES)], dtype=object))
    anndata = fw.import_extra("anndata", "cells")
    cells = anndata.AnnData(counts, obs.astype(object).astype("category"), var)
    cells[:320].copy().write_h5ad(folder / "train.h5ad")
    cells[320:].copy().write_h5ad(folder / "test.h5ad")
