"""The unweighted mean squared error of each component. The score is their mean."""

import pandas as pd

import foldwise as fw


def calc_metric(cfg: fw.Config, pp_out: pd.DataFrame, val_df: None, pre: str = "val") -> dict[str, float]:
    errors = pp_out.astype(float).mean(skipna=False)
    metrics = {"score": errors.mean(skipna=False)}
    for component, error in errors.items():
        metrics[f"mse_{component}"] = error
    return metrics
