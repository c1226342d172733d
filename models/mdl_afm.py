"""An attention U-Net from force-microscope stacks, one per tip, to one map per component."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import foldwise as fw


def conv(n_in: int, n_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(n_in, n_out, 3, padding=1, bias=False), nn.BatchNorm2d(n_out), nn.ReLU(inplace=True))


class GatedUp(nn.Module):
    """One level of the decoder. The coarse features decide where the skip connection is let through."""

    def __init__(self, n_coarse: int, n_skip: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(n_coarse, n_skip, 1)
        self.key = nn.Conv2d(n_skip, n_skip, 1)
        self.attention = nn.Sequential(nn.ReLU(), nn.Conv2d(n_skip, 1, 1), nn.Sigmoid())
        self.merge = conv(2 * n_skip, n_skip)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        query = F.interpolate(self.narrow(coarse), size=skip.shape[2:], mode="bilinear")
        gate = self.attention(query + self.key(skip))
        return self.merge(torch.cat([query, skip * gate], dim=1))


class Net(nn.Module):
    def __init__(self, cfg: fw.Config) -> None:
        super().__init__()
        if not len(cfg.components) == len(cfg.component_weights) == len(cfg.component_scales):
            raise fw.UsageError("component_weights and component_scales need one number for each of components.")
        self.cfg = cfg
        self.weights = nn.Buffer(torch.tensor(cfg.component_weights, dtype=torch.float32), persistent=False)
        self.scales = nn.Buffer(torch.tensor(cfg.component_scales, dtype=torch.float32))
        widths = cfg.widths
        levels = list(pairwise(widths))
        self.stem = conv(len(cfg.tips) * cfg.n_slices, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), conv(fine, coarse), conv(coarse, coarse))
            for fine, coarse in levels
        )
        self.up = nn.ModuleList(GatedUp(coarse, fine) for fine, coarse in reversed(levels))
        self.head = nn.Conv2d(widths[0], len(cfg.components), 1)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        x = self.stem(batch["stacks"].flatten(1, 2))
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(x, skips.pop())
        preds = self.head(x).float() * self.scales[:, None, None]

        output: dict[str, Any] = {"preds": preds, "scan": batch["scan"]}
        if "maps" in batch:
            output["mse"] = (preds - batch["maps"]).square().mean(dim=(2, 3))
            losses = output["mse"].mean(dim=0)
            output["loss"] = (losses * self.weights).sum()
            for name, loss in zip(self.cfg.components, losses, strict=True):
                output[f"loss_{name}"] = loss
        if not self.training:
            output["examples"] = pictured_examples(batch, preds)
        return output


def pictured_examples(batch: dict[str, Any], preds: Tensor) -> list[dict[str, Any]]:
    """The whole items that pp_afm draws, each with its prediction."""
    examples = []
    for index in batch["pictured"].nonzero().flatten().tolist():
        example = {key: values[index] for key, values in batch.items()}
        example["preds"] = preds[index]
        examples.append(example)
    return examples
