from typing import Any

import pandas as pd


def post_process_pipeline(cfg: Any, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"id": val_df["id"].to_numpy(), "y": val_data["logits"][:, 0].numpy()})
