import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, cfg, dataset):
        super().__init__()
        self.words = nn.Embedding(len(dataset.vocab), 1, padding_idx=0)
        nn.init.zeros_(self.words.weight)

    def forward(self, batch):
        by_token = self.words(batch["input_ids"])[..., 0]
        preds = by_token.sum(1)
        loss = (preds - batch["target"]).square().mean()
        if self.training:
            return {"loss": loss, "batch_weight": torch.tensor(len(preds))}
        return {"preds": preds, "by_token": by_token.half(), "names": batch["names"]}
