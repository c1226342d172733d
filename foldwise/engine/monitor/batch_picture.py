"""A batch as a grid: a column for each item, a row for each image, channel or mask, and small values as captions."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from foldwise.core.secrets import scrub

INK, FAINT_INK = "#1a202c", "#5a6575"
font = functools.cache(ImageFont.load_default)
_COLUMNS, _TILE, _GAP, _LINE, _LABELS = 8, 128, 6, 14, 130
_MOST_ITEMS, _MOST_ROWS, _MOST_CHANNELS, _MOST_CAPTIONS, _SMALLEST_SIDE = 32, 12, 3, 4, 5
_MASK_NAME = re.compile(r"mask|seg|label|target")
_IMAGE_NAME = re.compile(r"image|img|pixel|spec|mel|seg")
_COLOURS = "#000 #e6194b #3cb44b #4363d8 #ffe119 #f58231 #911eb4 #46f0f0 #f032e6 #bcf60c #fabebe #008080 #9a6324"
_PALETTE = np.array([ImageColor.getrgb(colour) for colour in _COLOURS.split()], np.uint8)
_IGNORED, _NOT_FINITE = (128, 128, 128), (255, 0, 255)

Tiles = list[np.ndarray]  # one for each item


def draw_batch(given: dict[str, Any], returned: dict[str, Any]) -> Image.Image | None:
    """None for a batch without images. Each value holds a row for each item."""
    values = {name: value[:_MOST_ITEMS] for name, value in (given | returned).items()}
    planes = _image_like(values)
    if not planes.keys() & given.keys():
        return None
    rows = dict(list(_rows(planes, outputs=set(returned)))[:_MOST_ROWS])
    captions = {name: value for name, value in values.items() if np.ndim(value[0]) <= 1}
    return _grid(rows, dict(list(captions.items())[:_MOST_CAPTIONS]))


def _image_like(values: dict[str, Any]) -> dict[str, Tiles]:
    """The values that are images, each item as (channels, height, width)."""
    numeric = {
        name: rows
        for name, rows in values.items()
        if all(isinstance(row, np.ndarray) and row.dtype.kind in "biuf" and row.ndim > 1 for row in rows)
        and "attention" not in name
    }
    planes = {name: [_channels_first(row) for row in rows] for name, rows in numeric.items()}
    planes = {name: rows for name, rows in planes.items() if min(rows[0].shape[1:]) >= _SMALLEST_SIDE}
    sizes = {rows[0].shape[1:] for name, rows in planes.items() if numeric[name][0].ndim > 2}

    def is_image(name: str) -> bool:  # an item of two dimensions may as well be a sequence of vectors
        size = planes[name][0].shape[1:]
        return size in sizes or size[0] == size[1] or bool(_IMAGE_NAME.search(name.lower()))

    return {name: rows for name, rows in planes.items() if is_image(name)}


def _channels_first(item: np.ndarray) -> np.ndarray:
    if item.ndim == 3 and item.shape[2] <= 4 < item.shape[0]:
        return item.transpose(2, 0, 1)
    return item.reshape(math.prod(item.shape[:-2]), *item.shape[-2:])


def _rows(planes: dict[str, Tiles], outputs: set[str]) -> Iterator[tuple[str, Tiles]]:
    """Rows of RGB tiles, by their labels."""
    under: Tiles | None = None  # the first image, which masks are laid over
    has_classes = False
    masks = {name for name, items in planes.items() if _is_mask(name, items[0])}
    for name, items in sorted(planes.items(), key=lambda pair: (pair[0] in outputs, pair[0] in masks)):
        channels, is_mask = len(items[0]), name in masks
        if (is_mask and channels == 1) or (name in outputs and has_classes and channels > 1):
            has_classes = True
            classes = [item[0].astype(int) if channels == 1 else item.argmax(0) for item in items]
            yield name if channels == 1 else f"{name}\nargmax", _masks(classes, under)
            continue
        if channels == 3 and not is_mask:
            shown = [(name, _shades(items))]
        else:
            chosen = np.unique(np.linspace(0, channels - 1, _MOST_CHANNELS).round().astype(int))
            shown = [
                (name + (f"\nchannel {k} of {channels}" if channels > 1 else ""), _shades(_channel(items, k)))
                for k in chosen
            ]
        for label, (tiles, low, high) in shown:
            under = under or tiles
            yield f"{label}\n{low:.3g} to {high:.3g}", tiles


def _channel(items: Tiles, number: int) -> Tiles:
    return [item[min(number, len(item) - 1)][None] for item in items]


def _is_mask(name: str, item: np.ndarray) -> bool:
    if item.dtype.kind == "b" or (item.dtype == np.int64 and len(item) == 1):
        return True
    return bool(_MASK_NAME.search(name.lower())) and bool((item == np.round(item)).all())


def _shades(items: Tiles) -> tuple[Tiles, float, float]:
    """One scale for all items, so that differences in brightness show."""
    finite = [known for item in items if (known := item[np.isfinite(item)]).size] or [np.zeros(1)]
    low, high = float(min(x.min() for x in finite)), float(max(x.max() for x in finite))
    tiles = []
    for item in items:
        scaled = np.nan_to_num((item.astype(np.float32) - low) / ((high - low) or 1), posinf=0, neginf=0)
        tile = np.broadcast_to((scaled * 255).round(), (3, *item.shape[1:])).transpose(1, 2, 0).astype(np.uint8)
        tile[~np.isfinite(item).all(0)] = _NOT_FINITE
        tiles.append(tile)
    return tiles, low, high


def _masks(classes: Tiles, under: Tiles | None) -> Tiles:
    tiles = []
    for number, mask in enumerate(classes):
        tile = _PALETTE[np.where(mask > 0, (mask - 1) % (len(_PALETTE) - 1) + 1, 0)]
        tile[mask < 0] = _IGNORED
        if under and under[number].shape == tile.shape:
            tile = (0.45 * under[number] + 0.55 * tile).astype(np.uint8)
        tiles.append(tile)
    return tiles


def _grid(rows: dict[str, Tiles], captions: dict[str, Any]) -> Image.Image:
    first = next(iter(rows.values()))
    items = min(len(first), _COLUMNS * max(1, 4 // len(rows)))
    height = round(min(_TILE, max(3 * _LINE, _TILE * first[0].shape[0] / first[0].shape[1])))
    band = len(rows) * (height + _GAP) + len(captions) * _LINE + 2 * _GAP
    size = (_LABELS + min(items, _COLUMNS) * (_TILE + _GAP), _GAP + math.ceil(items / _COLUMNS) * band)
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)

    def write(left: int, top: int, text: str, colour: str) -> None:
        for number, line in enumerate(scrub(text).splitlines()):
            shorter = (f"{line[:kept]}...{line[-kept:]}" for kept in range(min(20, len(line) // 2), 0, -1))
            fitting = (words for words in (line[:100], *shorter) if font(12).getlength(words) <= _TILE - _GAP)
            pen.text((left, top + number * _LINE), next(fitting, ""), colour, font(12))

    for item in range(items):
        column = item % _COLUMNS
        left, top = _LABELS + column * (_TILE + _GAP), _GAP + item // _COLUMNS * band
        for label, tiles in rows.items():
            picture.paste(_fitted(tiles[item], height), (left, top))
            write(_GAP, top, "" if column else label, FAINT_INK)
            top += height + _GAP
        for name, value in captions.items():
            write(_GAP, top - 3, "" if column else name, FAINT_INK)
            write(left, top - 3, _caption(value[item]), INK)
            top += _LINE
    return picture


def _fitted(tile: np.ndarray, height: int) -> Image.Image:
    scale = min(_TILE / tile.shape[1], height / tile.shape[0])
    size = (max(1, round(tile.shape[1] * scale)), max(1, round(tile.shape[0] * scale)))
    how = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
    return Image.fromarray(np.ascontiguousarray(tile)).resize(size, how)


def _caption(value: Any) -> str:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return " ".join(str(value).split())
    if value.size > 3:
        return f"argmax {value.argmax()} ({value.max():.2g})"
    return " ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in value.ravel().tolist())
