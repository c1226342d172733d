from typing import Any

import pandas as pd

import foldwise as fw
from class_labels import saved_classes


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    classes = next(iter(saved_classes(cfg).values())) if cfg.task == "classification" else None
    return fw.to_predictions(cfg, val_df, val_data["preds"], classes)
