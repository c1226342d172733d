"""Targets that are numbers, and may have gaps."""

import numpy as np
import pandas as pd
import torch

import foldwise as fw


def numeric_targets(df: pd.DataFrame, cfg: fw.Config, mode: str) -> torch.Tensor:
    """A column for each target, with NaN in the gaps. Only training needs the columns to be there."""
    if not cfg.target_cols:
        raise fw.UsageError("Set target_cols to the columns to predict.")
    given = df.reindex(columns=[cfg.target_cols] if isinstance(cfg.target_cols, str) else cfg.target_cols)
    numbers = given.apply(pd.to_numeric, errors="coerce").astype("float32")
    for name in given:
        if mode == "train" and given[name].isna().all():
            raise fw.UsageError(f"target_cols names {name}, but the training rows have no such values.")
        if len(bad := given[name][given[name].notna() & ~np.isfinite(numbers[name])]):
            raise fw.UsageError(f"{name} must hold finite numbers, but has '{bad.iloc[0]}'.")
    return torch.tensor(numbers.to_numpy())
