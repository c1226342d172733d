"""A network's outputs for an image or a volume of any size, from overlapping tiles."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def sliding_windows(
    network: Callable[[Tensor], Tensor], image: Tensor, tile_size: list[int], overlap: float, batch_size: int
) -> Tensor:
    """`image` has its channels first. If it is smaller than a tile, it lies in the middle of one, among zeros."""
    missing = np.maximum(np.array(tile_size) - image.shape[1:], 0)
    padding = np.column_stack([missing // 2, missing - missing // 2])[::-1].ravel()
    if padding.any():
        image = F.pad(image, padding.tolist())

    along_axes = [spans(length, tile, overlap) for length, tile in zip(image.shape[1:], tile_size, strict=True)]
    windows = [(slice(None), *window) for window in itertools.product(*along_axes)]
    weight = tile_weight(tile_size).to(image.device)
    weights = image.new_zeros(1, *image.shape[1:])
    total = None
    for first in range(0, len(windows), batch_size):
        batch = windows[first : first + batch_size]
        outputs = network(torch.stack([image[window] for window in batch]))
        if total is None:
            total = image.new_zeros(outputs.shape[1], *image.shape[1:])
        for window, output in zip(batch, outputs, strict=True):
            total[window] += weight * output
            weights[window] += weight
    assert total is not None
    return F.pad(total.div_(weights), (-padding).tolist())


def spans(length: int, tile: int, overlap: float) -> list[slice]:
    """As few as overlap by at least that share, evenly spread from one end to the other."""
    step = max(1, int(tile * (1 - overlap)))
    starts = np.linspace(0, length - tile, math.ceil((length - tile) / step) + 1)
    return [slice(round(start), round(start) + tile) for start in starts]


def tile_weight(tile_size: list[int]) -> Tensor:
    """A bell, since the network sees less around a tile's edge. It also hides the seams."""
    weight = torch.ones(())
    for length in tile_size:
        distance = (torch.arange(length) - (length - 1) / 2) / (length / 8)
        weight = weight[..., None] * torch.exp(-(distance**2) / 2)
    return weight
