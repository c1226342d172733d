"""Probabilities for each image or volume at its own size, and from them a submission of run-length text."""

from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    """Nothing is thresholded here, so that folds and models are averaged as probabilities."""
    predictions = fw.to_predictions(cfg, val_df, {})  # the ids
    for place, target in enumerate(fw.as_list(cfg.target_cols)):
        if has_classes(cfg):
            arrays = (channels.half() for channels in val_data["preds"])
        else:
            arrays = (channels[place].half() for channels in val_data["preds"])
        predictions[target] = fw.array_column(cfg, arrays)
    return predictions


def to_submission(cfg: fw.Config, predictions: pd.DataFrame) -> pd.DataFrame:
    """A row for each id, and a column for each target or class."""
    rows = []
    for arrays in predictions[fw.as_list(cfg.target_cols)].itertuples(index=False):
        rows.append([fw.rle_encode(mask) for array in arrays for mask in binary_masks(cfg, array)])
    sample = None
    if cfg.sample_submission:
        sample = fw.read_table(cfg.sample_submission, as_text=True).drop(columns=cfg.id_col, errors="ignore")
    texts = pd.DataFrame(rows, predictions.index, submission_columns(cfg, sample))
    if sample is not None and sample.eq("-1").any(axis=None):  # as this competition spells an empty mask
        texts = texts.replace("", "-1")
    return predictions[fw.as_list(cfg.id_col)].join(texts)


def has_classes(cfg: fw.Config) -> bool:
    return (cfg.num_classes or 1) > 1


def binary_masks(cfg: fw.Config, probabilities: np.ndarray) -> list[np.ndarray]:
    """By the rule that the stock metrics score with."""
    mask = fw.to_mask(probabilities, cfg.threshold, cfg.min_component_size, by_class=has_classes(cfg))
    if has_classes(cfg):
        return [mask == label for label in range(1, cfg.num_classes + 1)]
    return [mask]


def submission_columns(cfg: fw.Config, sample: pd.DataFrame | None) -> list[str]:
    """The targets' own names where the sample has them, and for the others the sample's, in its order."""
    names = fw.as_list(cfg.target_cols)
    if has_classes(cfg):
        names = [f"{names[0]}_{label}" for label in range(1, cfg.num_classes + 1)]
    if sample is None:
        return names
    wanted = list(sample)
    if set(wanted) <= set(names):
        return names
    if len(wanted) != len(names):
        raise fw.UsageError(
            f"Beside id_col, {cfg.sample_submission} has the columns {wanted}, but an id has {len(names)} mask(s). "
            "Change to_submission in pp_masks.py to write this layout."
        )
    others = iter(name for name in wanted if name not in names)
    return [name if name in wanted else next(others) for name in names]
