"""Find the images and masks in a batch, and turn them into rows of RGB tiles."""

import math
import re
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from foldwise.engine.monitor.grid import Tiles, draw_grid

_MOST_ITEMS = 32
_MOST_ROWS = 12
_MOST_CHANNELS = 3
_MOST_CAPTIONS = 4
_SMALLEST_SIDE = 5
_MASK_NAME = re.compile(r"mask|seg|label|target")
_IMAGE_NAME = re.compile(r"image|img|pixel|spec|mel|seg")
_COLOURS = "#000 #e6194b #3cb44b #4363d8 #ffe119 #f58231 #911eb4 #46f0f0 #f032e6 #bcf60c #fabebe #008080 #9a6324"
_PALETTE = np.array([ImageColor.getrgb(colour) for colour in _COLOURS.split()], np.uint8)
_IGNORED = (128, 128, 128)
_NOT_FINITE = (255, 0, 255)


def draw_batch(given: dict[str, Any], returned: dict[str, Any]) -> Image.Image | None:
    """None for a batch without images. Each value holds a row for each item. Small values become captions."""
    values = {name: value[:_MOST_ITEMS] for name, value in (given | returned).items()}
    images = _images_among(values)
    if not images.keys() & given.keys():
        return None
    rows = list(_rows(images, outputs=set(returned)).items())
    captions = [(name, value) for name, value in values.items() if np.ndim(value[0]) <= 1]
    return draw_grid(dict(rows[:_MOST_ROWS]), dict(captions[:_MOST_CAPTIONS]))


def _images_among(values: dict[str, Any]) -> dict[str, Tiles]:
    """The values that are images, each item as (channels, height, width)."""
    candidates = {}
    sizes_with_channels = set()
    for name, items in values.items():
        if "attention" in name or not all(map(_is_numeric_plane, items)):
            continue
        planes = [_channels_first(item) for item in items]
        if min(planes[0].shape[1:]) >= _SMALLEST_SIDE:
            candidates[name] = planes
            if items[0].ndim > 2:
                sizes_with_channels.add(planes[0].shape[1:])

    images = {}
    for name, planes in candidates.items():  # an item of two dimensions may as well be a sequence of vectors
        _, height, width = planes[0].shape
        if (height, width) in sizes_with_channels or height == width or _IMAGE_NAME.search(name.lower()):
            images[name] = planes
    return images


def _is_numeric_plane(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind in "biuf" and item.ndim > 1


def _channels_first(item: np.ndarray) -> np.ndarray:
    if item.ndim == 3 and item.shape[2] <= 4 < item.shape[0]:
        return item.transpose(2, 0, 1)
    return item.reshape(math.prod(item.shape[:-2]), *item.shape[-2:])


def _rows(images: dict[str, Tiles], outputs: set[str]) -> dict[str, Tiles]:
    """By label: the given images, then the given masks, then the outputs. Masks lie over the first image."""
    masks = {name for name, items in images.items() if _is_mask(name, items[0])}
    rows: dict[str, Tiles] = {}
    background: Tiles | None = None
    has_classes = False
    for name in sorted(images, key=lambda name: (name in outputs, name in masks)):
        items = images[name]
        channels = len(items[0])
        if name in masks and channels == 1:
            has_classes = True
            rows[name] = _coloured([item[0].astype(int) for item in items], background)
        elif name in outputs and has_classes and channels > 1:
            rows[f"{name}\nargmax"] = _coloured([item.argmax(0) for item in items], background)
        else:
            for label, planes in _planes_to_show(name, items, as_rgb=channels == 3 and name not in masks).items():
                tiles, low, high = _shaded(planes)
                rows[f"{label}\n{low:.3g} to {high:.3g}"] = tiles
                background = background or tiles
    return rows


def _planes_to_show(name: str, items: Tiles, as_rgb: bool) -> dict[str, Tiles]:
    channels = len(items[0])
    if as_rgb:
        return {name: items}
    if channels == 1:
        return {name: _channel(items, 0)}
    chosen = np.unique(np.linspace(0, channels - 1, _MOST_CHANNELS).round().astype(int))
    return {f"{name}\nchannel {number} of {channels}": _channel(items, number) for number in chosen}


def _channel(items: Tiles, number: int) -> Tiles:
    return [item[min(number, len(item) - 1)][None] for item in items]


def _is_mask(name: str, item: np.ndarray) -> bool:
    if item.dtype.kind == "b" or (item.dtype == np.int64 and len(item) == 1):
        return True
    return bool(_MASK_NAME.search(name.lower())) and bool((item == np.round(item)).all())


def _shaded(items: Tiles) -> tuple[Tiles, float, float]:
    """The tiles, and their range. It is one for all items, so that differences in brightness show."""
    finite = np.concatenate([item[np.isfinite(item)] for item in items])
    low = high = 0.0
    if finite.size:
        low, high = float(finite.min()), float(finite.max())
    tiles = []
    for item in items:
        scaled = np.nan_to_num((item.astype(np.float32) - low) / ((high - low) or 1), posinf=0, neginf=0)
        tile = np.broadcast_to((scaled * 255).round(), (3, *item.shape[1:])).transpose(1, 2, 0).astype(np.uint8)
        tile[~np.isfinite(item).all(0)] = _NOT_FINITE
        tiles.append(tile)
    return tiles, low, high


def _coloured(classes: Tiles, background: Tiles | None) -> Tiles:
    tiles = []
    for number, mask in enumerate(classes):
        tile = _PALETTE[np.where(mask > 0, (mask - 1) % (len(_PALETTE) - 1) + 1, 0)]
        tile[mask < 0] = _IGNORED
        if background and background[number].shape == tile.shape:
            tile = (0.45 * background[number] + 0.55 * tile).astype(np.uint8)
        tiles.append(tile)
    return tiles
