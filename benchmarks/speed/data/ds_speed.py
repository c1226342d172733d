"""Random inputs that are in memory already, so that the trainer's own work is what shows."""

from typing import Any

import torch
from torch.utils.data import Dataset, default_collate

DISTINCT_ITEMS = 256


class CustomDataset(Dataset):
    def __init__(self, df: Any, cfg: Any, aug: Any = None, mode: str = "train") -> None:
        self.df, self.rows = df, (cfg.rows if mode == "train" else cfg.val_rows) or len(df)
        shape, generator = (DISTINCT_ITEMS, *cfg.shape), torch.Generator().manual_seed(0)
        tokens = cfg.net.startswith("bert")
        self.x = torch.randint(1000, shape, generator=generator) if tokens else torch.randn(shape, generator=generator)
        self.labels = torch.arange(DISTINCT_ITEMS) % 10
        if cfg.fast and not cfg.num_workers:
            self.__getitems__ = self.whole_batch

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"x": self.x[index % DISTINCT_ITEMS], "labels": self.labels[index % DISTINCT_ITEMS]}

    def whole_batch(self, indices: list[int]) -> dict[str, torch.Tensor]:
        rows = torch.tensor(indices) % DISTINCT_ITEMS
        return {"x": self.x.index_select(0, rows), "labels": self.labels.index_select(0, rows)}


def collate(items: Any) -> Any:
    """For torch's own loader, which would try to collate a whole batch again."""
    return items if isinstance(items, dict) else default_collate(items)
