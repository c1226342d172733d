"""Draw rows of tiles as a grid: a column for each item, with labels at the left and captions below."""

import functools
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from foldwise.core.secrets import scrub

_COLUMNS = 8
# In pixels.
_TILE = 128
_GAP = 6
_LINE = 14
_LABELS = 130
_INK = "#1a202c"
_FAINT_INK = "#5a6575"

Tiles = list[np.ndarray]  # one for each item


def draw_grid(rows: dict[str, Tiles], captions: dict[str, Any]) -> Image.Image:
    """Items that do not fit side by side go on in a further band of the same rows, if the rows are few."""
    first = next(iter(rows.values()))
    items = min(len(first), _COLUMNS * max(1, 4 // len(rows)))
    aspect = first[0].shape[0] / first[0].shape[1]
    tile_height = round(min(_TILE, max(3 * _LINE, _TILE * aspect)))
    band_height = len(rows) * (tile_height + _GAP) + len(captions) * _LINE + 2 * _GAP
    width = _LABELS + min(items, _COLUMNS) * (_TILE + _GAP)
    picture = Image.new("RGB", (width, _GAP + math.ceil(items / _COLUMNS) * band_height), "white")
    pen = ImageDraw.Draw(picture)

    for item in range(items):
        band, column = divmod(item, _COLUMNS)
        left = _LABELS + column * (_TILE + _GAP)
        top = _GAP + band * band_height
        for label, tiles in rows.items():
            picture.paste(_fitted(tiles[item], tile_height), (left, top))
            if column == 0:
                _write(pen, _GAP, top, label, _FAINT_INK)
            top += tile_height + _GAP
        for name, values in captions.items():
            if column == 0:
                _write(pen, _GAP, top - 3, name, _FAINT_INK)
            _write(pen, left, top - 3, _caption(values[item]), _INK)
            top += _LINE
    return picture


@functools.cache
def _font() -> Any:
    return ImageFont.load_default(12)


def _write(pen: ImageDraw.ImageDraw, left: int, top: int, text: str, colour: str) -> None:
    for number, line in enumerate(scrub(text).splitlines()):
        pen.text((left, top + number * _LINE), _shortened(line), colour, _font())


def _shortened(line: str) -> str:
    """As much of its start and end as fits under a tile."""
    candidates = [line[:100]]
    for kept in range(min(20, len(line) // 2), 0, -1):
        candidates.append(f"{line[:kept]}...{line[-kept:]}")
    for candidate in candidates:
        if _font().getlength(candidate) <= _TILE - _GAP:
            return candidate
    return ""


def _fitted(tile: np.ndarray, height: int) -> Image.Image:
    scale = min(_TILE / tile.shape[1], height / tile.shape[0])
    size = (max(1, round(tile.shape[1] * scale)), max(1, round(tile.shape[0] * scale)))
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
    return Image.fromarray(np.ascontiguousarray(tile)).resize(size, resampling)


def _caption(value: Any) -> str:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return " ".join(str(value).split())
    if value.size > 3:
        return f"argmax {value.argmax()} ({value.max():.2g})"
    if value.dtype.kind == "f":
        return " ".join(f"{number:.3g}" for number in value.ravel().tolist())
    return " ".join(map(str, value.ravel().tolist()))
