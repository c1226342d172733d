import torch
from torch import nn

import foldwise as fw


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.GELU())


class Net(nn.Module):
    def __init__(self, cfg: fw.Config) -> None:
        super().__init__()
        width = cfg.channels
        self.backbone = nn.Sequential(block(1, width), block(width, width), nn.MaxPool2d(2), block(width, 2 * width))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(cfg.dropout), nn.Linear(2 * width * 16, len(cfg.classes)))

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        logits = self.head(self.backbone(batch["input"]))
        output = {"preds": logits.float().softmax(dim=1)}
        if "target" in batch:
            output["loss"] = nn.functional.cross_entropy(logits, batch["target"], label_smoothing=0.1)
        return output
