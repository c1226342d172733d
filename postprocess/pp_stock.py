"""For any model whose output "preds" has a row per item: a value per target, or a probability per class."""

from typing import Any

import pandas as pd

import foldwise as fw


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    return fw.to_predictions(cfg, val_df, val_data["preds"], getattr(cfg, "classes", None))
