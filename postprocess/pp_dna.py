from typing import Any

import pandas as pd

import foldwise as fw


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    """The predictions, beside each sequence's place in the genome and what was observed."""
    predictions = fw.to_predictions(cfg, val_df, val_data["preds"])
    place = val_df.filter([name for name in ("chr", "start", "end", "strand") if name not in predictions])
    targets = [name for name in predictions if name not in fw.as_list(cfg.id_col)]
    observed = val_df.filter(targets).add_prefix("observed_")
    return pd.concat([predictions, place, observed], axis=1)
