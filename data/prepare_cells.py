"""Write the cells' ids and annotations as tables, with five folds. The expression stays in the h5ad file."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import foldwise as fw
from class_labels import listed
from h5ad_cells import open_h5ad

N_FOLDS = 5


def prepare(cfg: fw.Config) -> None:
    if not cfg.h5ad:
        raise fw.UsageError(f"{cfg.train_df} does not exist. Set h5ad to the file to make it from.")
    files = {"train": cfg.h5ad} | ({"test": cfg.test_h5ad} if cfg.test_h5ad else {})
    taken = [Path(str(path)).expanduser().resolve() for path in (*files.values(), cfg.train_df)]
    if cfg.test_h5ad and (not cfg.test_df or Path(cfg.test_df).expanduser().resolve() in taken):
        raise fw.UsageError("With test_h5ad, set test_df to a new file for prepare_cells to write.")
    bar = tqdm(files.items(), "Reading cells", unit="file", disable=cfg.disable_tqdm)
    tables = {part: read_obs(path, str(cfg.id_col)) for part, path in bar}

    train = tables["train"]
    for column in filter(None, [*listed(cfg.target_cols), cfg.group_col]):
        if column not in train:
            raise fw.UsageError(f"{cfg.h5ad} has no {column} in obs, only {', '.join(train.columns[1:20])}.")
    if "fold" not in train:
        train["fold"] = make_folds(cfg, train)
    if cfg.test_h5ad:
        Path(str(cfg.test_df)).expanduser().parent.mkdir(parents=True, exist_ok=True)
        tables["test"].assign(h5ad=cfg.test_h5ad).to_csv(cfg.test_df, index=False)
    train.to_csv(cfg.train_df, index=False)


def read_obs(path: str, id_col: str) -> pd.DataFrame:
    with open_h5ad(path) as cells:
        return cells.obs.rename(columns={id_col: f"obs_{id_col}"}).rename_axis(id_col).reset_index()


def make_folds(cfg: fw.Config, table: pd.DataFrame) -> np.ndarray:
    """Stratified by the first task, and with each group, such as a donor, in one fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    labels = pd.factorize(table[listed(cfg.target_cols)[0]])[0]
    groups = pd.factorize(table[cfg.group_col])[0] if cfg.group_col else None
    if np.bincount(labels + 1).max() < N_FOLDS or (groups is not None and len(set(groups)) < N_FOLDS):
        raise fw.UsageError(f"{cfg.h5ad} has too few cells or groups for {N_FOLDS} folds. Give obs a fold column.")
    splitter = (StratifiedGroupKFold if cfg.group_col else StratifiedKFold)(N_FOLDS, shuffle=True, random_state=0)
    folds = np.zeros(len(table), dtype=int)
    with warnings.catch_warnings(action="ignore"):  # of rare classes, which `foldwise check` reports by name
        for fold, (_, rows) in enumerate(splitter.split(labels, labels, groups)):
            folds[rows] = fold
    return folds
