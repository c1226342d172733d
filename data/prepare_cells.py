"""Write the cells' ids and annotations as tables, with five folds. The expression stays in the h5ad file."""

from pathlib import Path

import pandas as pd

import foldwise as fw
from ds_parts.cells_h5ad import name_column, open_h5ad
from ds_parts.targets import target_columns
from foldwise.workflow.folds import make_folds

N_FOLDS = 5


def prepare(cfg: fw.Config) -> None:
    if not cfg.h5ad:
        raise fw.UsageError(f"{cfg.train_df} does not exist. Set h5ad to the file to make it from.")
    train = read_obs(cfg.h5ad, name_column(cfg))
    for column in target_columns(cfg) + fw.as_list(cfg.group_col):
        if column not in train:
            raise fw.UsageError(f"{cfg.h5ad} has no {column} in obs, only {', '.join(train.columns[1:20])}.")
    if "fold" not in train:
        train = with_folds(cfg, train)
    if cfg.test_h5ad:
        write_test_table(cfg)
    train.to_csv(cfg.train_df, index=False)


def read_obs(path: str, id_col: str) -> pd.DataFrame:
    """With the cells' names as `id_col`."""
    with open_h5ad(path) as cells:
        obs = cells.obs.rename(columns={id_col: f"obs_{id_col}"})
    return obs.rename_axis(id_col).reset_index()


def with_folds(cfg: fw.Config, table: pd.DataFrame) -> pd.DataFrame:
    """Stratified by the first target, and with each group, such as a donor, in one fold."""
    try:
        return make_folds(table, N_FOLDS, stratify=target_columns(cfg)[0], group=cfg.group_col)
    except fw.UsageError as error:
        raise fw.UsageError(f"Cannot make folds of {cfg.h5ad}, so give its obs a fold column. {error}") from None


def write_test_table(cfg: fw.Config) -> None:
    taken = [Path(str(path)).expanduser().resolve() for path in (cfg.h5ad, cfg.test_h5ad, cfg.train_df)]
    if not cfg.test_df or Path(cfg.test_df).expanduser().resolve() in taken:
        raise fw.UsageError("With test_h5ad, set test_df to a new file for prepare_cells to write.")
    test = read_obs(cfg.test_h5ad, name_column(cfg))
    test["h5ad"] = cfg.test_h5ad
    Path(cfg.test_df).expanduser().parent.mkdir(parents=True, exist_ok=True)
    test.to_csv(cfg.test_df, index=False)
