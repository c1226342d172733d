import random

import numpy as np
import torch

from toy_events import happen


class CustomDataset(torch.utils.data.Dataset):
    def __init__(self, df, cfg, aug=None, mode="train"):
        self.df, self.cfg, self.mode = df, cfg, mode
        self.rows = df.to_dict("records")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row, cfg = self.rows[index], self.cfg
        happen(f"load_{self.mode}", cfg, id=row["id"])
        x = torch.tensor([row["a"], row["b"], row["c"]])
        if self.mode == "train":
            x += cfg.noise * (torch.randn(3) + np.random.randn() + random.random() + cfg.curr_epoch)
            x *= float("nan") if row["id"] in cfg.nan_ids else 1
        item = {"id": row["id"], "mode": self.mode, "x": x, "w": torch.tensor(float(row["w"]))}
        return item | ({"y": torch.tensor(row["y"])} if "y" in row else {})
