from typing import Any

import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import foldwise as fw
from ds_parts.pretrained import load_pretrained
from ds_parts.targets import read_targets


class CustomDataset(Dataset):
    """`aug`, if any, takes a text and returns one."""

    def __init__(self, df: pd.DataFrame, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        columns = fw.as_list(cfg.text_cols)
        if len(columns) not in (1, 2) or not set(columns) <= set(df):
            raise fw.UsageError(f"text_cols is {columns}, and must be one or two of {', '.join(df.columns[:12])}.")
        self.df = df
        self.aug = aug
        self.targets = read_targets(df, cfg, mode)
        self.tokenizer, self.backbone_config = load_pretrained(cfg)
        positions = getattr(self.backbone_config, "max_position_embeddings", cfg.max_length)
        self.max_length = min(cfg.max_length, self.tokenizer.model_max_length, positions)
        self.texts = [df[column].astype("string").fillna("").tolist() for column in columns]
        if cfg.group_by_length and mode == "train":
            self.lengths = [len(ids) for ids in self.tokenize(self.texts)["input_ids"]]

    def tokenize(self, columns: list[list[str]]) -> Any:
        return self.tokenizer(*columns, truncation=True, max_length=self.max_length, return_attention_mask=True)

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, index: int) -> dict[str, Any]:
        texts = [column[index] for column in self.texts]
        if self.aug:
            texts = [self.aug(text) for text in texts]
        # As a batch of one, since the tokenizer would take a lone pair with an empty second text for no pair.
        encoded = self.tokenize([[text] for text in texts])
        return {
            "tokens": {key: torch.tensor(rows[0], dtype=torch.long) for key, rows in encoded.items()},
            "pad_id": self.tokenizer.pad_token_id or 0,
            "target": torch.tensor(self.targets.values[index]),
        }


def collate(items: list[dict[str, Any]]) -> dict[str, Any]:
    """Pad to the batch's longest text."""
    padding = {"input_ids": items[0]["pad_id"]}
    tokens = {}
    for key in items[0]["tokens"]:
        rows = [item["tokens"][key] for item in items]
        tokens[key] = pad_sequence(rows, batch_first=True, padding_value=padding.get(key, 0))
    return {"tokens": tokens, "target": torch.stack([item["target"] for item in items])}


tr_collate_fn = collate
val_collate_fn = collate
