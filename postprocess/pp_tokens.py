from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw
from ds_parts.tokens_tags import saved_tags, tag_column


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame) -> pd.DataFrame:
    """For each document, words x tags and the tags' names. Neither depends on the tokenizer, so any models blend."""
    target = tag_column(cfg)
    word_counts = [len(fw.split_words(cell)) for cell in val_df[cfg.words_col]]
    predictions = val_df[fw.as_list(cfg.id_col)].copy()
    predictions[target] = fw.array_column(cfg, val_data["preds"].split(word_counts))
    predictions[f"{target}_classes"] = fw.array_column(cfg, [np.array(saved_tags(cfg))] * len(val_df))
    return predictions


def to_submission(cfg: fw.Config, predictions: pd.DataFrame) -> pd.DataFrame:
    """A row for each entity. Its words are counted from 0, and `end` is the one after its last."""
    keys = fw.as_list(cfg.id_col)
    documents = predictions[keys].itertuples(index=False)
    rows = []
    for key, tags in zip(documents, fw.predicted_tags(cfg, predictions, tag_column(cfg)), strict=True):
        for span in fw.entity_spans(tags):
            rows.append([*key, span.type, span.start, span.end])
    return pd.DataFrame(rows, columns=[*keys, "type", "start", "end"])
