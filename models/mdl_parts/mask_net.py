"""What the networks for images and for volumes share: the loss, and a whole image's masks at its own size."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import foldwise as fw
from ds_parts.mask_tiles import resize_image
from mdl_parts.sliding_windows import sliding_windows


class MaskNet(nn.Module):
    """A subclass defines `logits`, with `n_outputs` channels: one for each target, or the background and each class."""

    def __init__(self, cfg: fw.Config, dataset: Any, levels: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.tile_size = dataset.tile_size
        self.by_class = dataset.by_class
        self.n_outputs = len(dataset.targets)
        if self.by_class:
            self.n_outputs = cfg.num_classes + 1
        if any(length % 2**levels for length in self.tile_size):
            raise fw.UsageError(f"The tiles are {self.tile_size}, but this U-Net needs multiples of {2**levels}.")

    def logits(self, tiles: Tensor) -> Tensor:
        raise NotImplementedError

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.by_class:
            return logits.softmax(1)
        return logits.sigmoid()

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Cross entropy, and one minus the soft Dice of each class over the whole batch."""
        probabilities = self.probabilities(logits)
        if self.by_class:
            entropy = F.cross_entropy(logits, target)
            probabilities, target = probabilities[:, 1:], target[:, 1:]
        else:
            entropy = F.binary_cross_entropy_with_logits(logits, target)
        axes = [0, *range(2, logits.ndim)]
        dice = (2 * (probabilities * target).sum(axes) + 1) / ((probabilities + target).sum(axes) + 1)
        return entropy + self.cfg.dice_weight * (1 - dice.mean())

    def mirrored_logits(self, tiles: Tensor) -> Tensor:
        """With tta, the mean over every combination of flips."""
        if not self.cfg.tta:
            return self.logits(tiles)
        dims = [axis + 2 for axis in self.cfg.flip_axes]
        flips = [flip for count in range(len(dims) + 1) for flip in itertools.combinations(dims, count)]
        return torch.stack([self.logits(tiles.flip(flip)).flip(flip) for flip in flips]).mean(0)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self.training:
            return {"loss": self.loss(self.logits(batch["input"]), batch["target"])}

        cfg = self.cfg
        tiles_at_once = cfg.batch_size * cfg.tiles_per_image
        preds = []
        losses = []
        for row, image in enumerate(batch["input"]):
            logits = sliding_windows(self.mirrored_logits, image, self.tile_size, cfg.tile_overlap, tiles_at_once)
            if "target" in batch:
                losses.append(self.loss(logits[None], batch["target"][row][None].float()))
            preds.append(resize_image(self.probabilities(logits[None])[0], batch["shape"][row].tolist()))
        if not losses:
            return {"preds": preds}
        return {"preds": preds, "loss": torch.stack(losses).mean()}
