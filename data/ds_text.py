from typing import Any

import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import foldwise as fw
from class_labels import class_numbers, find_classes, listed
from numeric_targets import numeric_targets

transformers = fw.import_extra("transformers", "text")


class CustomDataset(Dataset):
    """`aug`, if any, takes a text and returns one."""

    def __init__(self, df: pd.DataFrame, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        columns = listed(cfg.text_cols)
        if len(columns) not in (1, 2) or not set(columns) <= set(df):
            raise fw.UsageError(f"text_cols is {columns}, and must be one or two of {', '.join(df.columns[:12])}.")
        self.df, self.aug = df, aug
        self.targets, self.n_outputs = read_targets(df, cfg, mode)
        self.tokenizer, self.backbone_config = load_pretrained(cfg)
        positions = getattr(self.backbone_config, "max_position_embeddings", cfg.max_length)
        self.max_length = min(cfg.max_length, self.tokenizer.model_max_length, positions)
        self.texts = [df[column].astype("string").fillna("").tolist() for column in columns]
        if cfg.group_by_length and mode == "train":
            self.lengths = [len(ids) for ids in self.tokenize(*self.texts)["input_ids"]]

    def tokenize(self, *texts: Any) -> Any:
        return self.tokenizer(*texts, truncation=True, max_length=self.max_length, return_attention_mask=True)

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, index: int) -> dict[str, Any]:
        texts = [[self.aug(column[index]) if self.aug else column[index]] for column in self.texts]
        tokens = {key: torch.tensor(rows[0], dtype=torch.long) for key, rows in self.tokenize(*texts).items()}
        return {"tokens": tokens, "pad_id": self.tokenizer.pad_token_id or 0, "target": self.targets[index]}


def collate(items: list[dict[str, Any]]) -> dict[str, Any]:
    """Pad to the batch's longest text."""
    fill = {"input_ids": items[0]["pad_id"]}
    tokens = {
        key: pad_sequence([item["tokens"][key] for item in items], batch_first=True, padding_value=fill.get(key, 0))
        for key in items[0]["tokens"]
    }
    return {"tokens": tokens, "target": torch.stack([item["target"] for item in items])}


tr_collate_fn = val_collate_fn = collate


def read_targets(df: pd.DataFrame, cfg: fw.Config, mode: str) -> tuple[torch.Tensor, int]:
    """The targets, and how many outputs they need."""
    if cfg.task == "classification":
        if len(listed(cfg.target_cols)) != 1:
            raise fw.UsageError("Classification takes one column in target_cols. For several, set task to multilabel.")
        classes = find_classes(cfg)
        return class_numbers(df, classes)[:, 0], len(*classes.values())
    if cfg.task not in ("multilabel", "regression"):
        raise fw.UsageError(f"task is {cfg.task!r}, and must be classification, multilabel or regression.")
    targets = numeric_targets(df, cfg, mode)
    if cfg.task == "multilabel" and ((targets < 0) | (targets > 1)).any():
        raise fw.UsageError("Multilabel targets must lie between 0 and 1.")
    return targets, targets.shape[1]


def load_pretrained(cfg: fw.Config) -> tuple[Any, Any]:
    """The tokenizer and the encoder's config. The run keeps a copy of both, to predict offline."""
    source = str(cfg.assets_dir if cfg.use_assets else cfg.backbone)
    try:
        config = transformers.AutoConfig.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise fw.UsageError(f"Cannot load the backbone {source}: {str(error).splitlines()[0]}") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes an empty one without a word
        raise fw.UsageError(f"The backbone {source} has no tokenizer files.")
    if cfg.rank == 0 and not cfg.use_assets:
        config.save_pretrained(cfg.assets_dir)
        tokenizer.save_pretrained(cfg.assets_dir)
    return tokenizer, config
