from typing import Any

import pandas as pd

import foldwise as fw
from class_labels import saved_classes


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    """For each cell and task: the probabilities, the likeliest label and, if there is one, the observed label."""
    classes, probabilities = saved_classes(cfg), val_data["preds"]
    predictions = fw.to_predictions(cfg, val_df, {task: (probabilities[task], classes[task]) for task in classes})
    labels = {}
    for task, names in classes.items():
        labels[f"predicted_{task}"] = [names[k] for k in probabilities[task].argmax(dim=1)]
        if task in val_df:
            labels[f"observed_{task}"] = val_df[task].to_numpy()
    return predictions.join(pd.DataFrame(labels).convert_dtypes().astype("string"))
