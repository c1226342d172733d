import pandas as pd
import torch

from utils import get_logger

logger = get_logger()


def calc_metric(cfg, pp_out, val_df, pre="val"):
    grades = pd.concat(rows for _, rows in val_df)["grade"]
    error = (pp_out["preds"] - torch.tensor(grades.values)).abs().mean()
    cfg.neptune_run[f"{pre}/sentences"].append(len(grades))
    logger.info(f"{pre} error {error:.3f}")
    return error
