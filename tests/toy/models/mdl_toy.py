import torch
from torch import nn

from toy_events import happen


class Net(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        norm = nn.BatchNorm1d(8) if cfg.batchnorm else nn.Identity()
        self.backbone = nn.Sequential(nn.Linear(3, 8), norm, nn.Tanh(), nn.Dropout(cfg.dropout))
        self.head = nn.Linear(8, 1)

    def forward(self, batch):
        mode = batch["mode"][0]
        happen("forward" if mode == "train" else mode, self.cfg, ids=batch["id"], training=self.training)
        preds = self.head(self.backbone(batch["x"]))[:, 0]
        output = {"preds": preds, "ids": batch["id"]}
        if "y" in batch:
            weights = batch["w"] if self.cfg.weighted else torch.ones_like(batch["y"])
            output["loss"] = ((preds - batch["y"]) ** 2 * weights).sum() / weights.sum()
            output |= {"batch_weight": weights.sum()} if self.cfg.weighted else {}
        return output
