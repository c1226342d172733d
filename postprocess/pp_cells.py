from typing import Any

import pandas as pd

import foldwise as fw
from ds_parts.targets import saved_classes


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    """For each cell and task: the probabilities, the likeliest label and, if there is one, the observed label."""
    classes = saved_classes(cfg)
    probabilities = val_data["preds"]
    by_task = {task: (probabilities[task], names) for task, names in classes.items()}
    predictions = fw.to_predictions(cfg, val_df, by_task)

    labels = {}
    for task, names in classes.items():
        labels[f"predicted_{task}"] = [names[index] for index in probabilities[task].argmax(dim=1)]
        if task in val_df:
            labels[f"observed_{task}"] = val_df[task].to_numpy()
    return predictions.join(pd.DataFrame(labels).convert_dtypes().astype("string"))
