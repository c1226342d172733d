import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.head = nn.Linear(cfg.in_channels, len(cfg.classes))
        self.loss_fn = nn.BCEWithLogitsLoss()

    def forward(self, batch):
        x, y = batch["input"].mean((2, 3)) * 8 - 4, batch["target"]
        if self.training and np.random.rand() < self.cfg.mixup:
            share = torch.distributions.Beta(self.cfg.mix_beta, self.cfg.mix_beta).sample()
            other = torch.randperm(len(x))
            x, y = share * x + (1 - share) * x[other], share * y + (1 - share) * y[other]
        logits = self.head(x)
        loss = self.loss_fn(logits, y)
        return {"loss": loss, "loss_rust": self.loss_fn(logits[:, 0], y[:, 0]), "logits": logits, "mask": None}
