"""Resizing, cutting and augmenting an image or a volume together with its masks. Channels come first in both."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import foldwise as fw


def resize_image(image: Tensor, size: Sequence[int]) -> Tensor:
    if list(image.shape[1:]) == list(size):
        return image
    if len(size) == 2:
        return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    return F.interpolate(image[None], size, mode="trilinear")[0]


def resize_masks(masks: Tensor, size: Sequence[int]) -> Tensor:
    if list(masks.shape[1:]) == list(size):
        return masks
    return F.interpolate(masks[None].float(), size, mode="nearest-exact")[0].to(masks.dtype)


def random_tile(image: Tensor, masks: Tensor, size: list[int], foreground_share: float) -> tuple[Tensor, Tensor]:
    """An image that is smaller than the tile lies at a random place in it, among zeros."""
    shape = np.array(image.shape[1:])
    first = np.minimum(shape - size, 0)
    last = np.maximum(shape - size, 0)
    start = np.random.randint(first, last + 1)
    if np.random.random() < foreground_share and masks.any():
        around_pixel = random_foreground_pixel(masks) - np.random.randint(size)
        start = np.where(shape > size, around_pixel.clip(first, last), start)

    padding = np.column_stack([-start, start + size - shape])[::-1].ravel().tolist()  # a negative one cuts
    return F.pad(image, padding), F.pad(masks, padding)


def random_foreground_pixel(masks: Tensor) -> np.ndarray:
    """Each class that the image has is as likely as any other, however small it is."""
    mask = np.random.permutation([place for place, mask in enumerate(masks) if mask.any()])[0]
    labels = masks[mask].numpy()
    places = np.flatnonzero(labels)
    found = labels.ravel()[places]
    place = np.random.choice(places[found == np.random.choice(np.unique(found))])
    return np.array(np.unravel_index(place, labels.shape))


class Augmentation:
    def __init__(self, cfg: fw.Config) -> None:
        self.flip_axes = cfg.flip_axes
        self.rotate = math.radians(cfg.rotate)
        self.zoom = cfg.zoom
        self.contrast = cfg.contrast

    def __call__(self, tile: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        flips = [axis + 1 for axis in self.flip_axes if np.random.random() < 0.5]
        tile, masks = tile.flip(flips), masks.flip(flips)
        if (self.rotate or self.zoom) and np.random.random() < 0.5:  # it blurs, so half of the tiles stay sharp
            grid = self.random_grid(tile)
            tile = F.grid_sample(tile[None], grid, padding_mode="border", align_corners=False)[0]
            masks = F.grid_sample(masks[None], grid, padding_mode="border", align_corners=False)[0]
        gain, shift = np.random.uniform(-self.contrast, self.contrast, 2).tolist()
        return tile * (1 + gain) + shift * tile.std(), masks

    def random_grid(self, tile: Tensor) -> Tensor:
        axes = tile.ndim - 1
        angles = torch.empty(axes, axes).uniform_(-self.rotate, self.rotate).triu(1)  # one for each pair of axes
        matrix = torch.matrix_exp(angles - angles.T) * (1 + np.random.uniform(-self.zoom, self.zoom))
        lengths = torch.tensor(tile.shape[:0:-1])
        matrix = matrix * lengths / lengths[:, None]  # the grid runs from -1 to 1 along each axis, however long
        return F.affine_grid(F.pad(matrix, (0, 1))[None], [1, *tile.shape], align_corners=False)
