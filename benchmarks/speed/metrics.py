from typing import Any

import torch
from ds_speed import DISTINCT_ITEMS


def accuracy(logits: Any) -> float:
    labels = torch.arange(len(logits)) % DISTINCT_ITEMS % 10
    return (torch.as_tensor(logits).argmax(dim=1).cpu() == labels).float().mean().item()


def calc_metric(cfg: Any, pp_out: Any, val_df: Any, pre: str) -> float:
    return accuracy(pp_out["logits"])
