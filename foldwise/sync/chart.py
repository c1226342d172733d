"""Line charts for the run folder. Drawn with Pillow, since importing matplotlib would add a second to every run."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

INK, FAINT_INK, GRID = "#1a202c", "#5a6575", "#e5e9ef"
_WIDTH, _HEIGHT, _TITLE = 440, 340, 40
_LEFT, _TOP, _RIGHT, _BOTTOM = 62, 48, 22, 46
_FINER = 2  # lines are drawn larger and shrunk, which smooths them
_MOST_DOTS = 40


@dataclass
class Line:
    label: str
    colour: str
    x: np.ndarray
    y: np.ndarray


@dataclass
class Panel:
    title: str
    lines: list[Line]
    may_be_log: bool = False


@cache
def font(size: int) -> Any:
    return ImageFont.load_default(size)


def draw_panels(title: str, panels: list[Panel]) -> Image.Image:
    """The panels side by side, over one range of steps."""
    picture = Image.new("RGB", (_WIDTH * len(panels), _TITLE + _HEIGHT), "white")
    ImageDraw.Draw(picture).text((14, 12), title, INK, font(17))
    last = max(line.x.max() for panel in panels for line in panel.lines)
    for number, panel in enumerate(panels):
        picture.paste(_draw_panel(panel, max(last, 1)), (number * _WIDTH, _TITLE))
    return picture


def _draw_panel(panel: Panel, last_step: float) -> Image.Image:
    values = np.concatenate([line.y for line in panel.lines])
    values = values[np.isfinite(values)]
    log = panel.may_be_log and 0 < 30 * values.min() < values.max()
    scale: Any = np.log10 if log else np.asarray
    low, high = float(scale(values.min())), float(scale(values.max()))
    margin = 0.05 * max(high - low, 1e-4 * abs(high)) or 1
    low, high = low - margin, high + margin
    width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM

    def across(step: Any) -> Any:
        return (0.01 + 0.975 * step / last_step) * width

    def down(scaled: Any) -> Any:
        return (high - scaled) / (high - low) * height

    steps, levels = _ticks(0, last_step, least=1), _ticks(low, high, least=1 if log else 0)
    plot = Image.new("RGB", (width * _FINER, height * _FINER), "white")
    pen = ImageDraw.Draw(plot)
    for level in levels:
        pen.line([0, down(level) * _FINER, plot.width, down(level) * _FINER], GRID, _FINER)
    pen.line([0, plot.height - _FINER, plot.width, plot.height - _FINER], FAINT_INK, _FINER)
    for line in panel.lines:
        known = np.isfinite(line.y)
        points = np.column_stack([across(line.x[known]), down(scale(line.y[known]))]) * _FINER
        pen.line(points.ravel().tolist(), line.colour, 3)
        for x, y in points if len(points) <= _MOST_DOTS else []:
            pen.ellipse([x - 5, y - 5, x + 5, y + 5], line.colour)

    picture = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    picture.paste(plot.reduce(_FINER), (_LEFT, _TOP))
    pen = ImageDraw.Draw(picture)
    pen.text((_LEFT, 4), panel.title + (" (log scale)" if log else ""), INK, font(15))
    pen.text((_LEFT + width / 2, _HEIGHT - 8), "step", FAINT_INK, font(12), "ms")
    for step in steps:
        pen.text((_LEFT + across(step), _TOP + height + 6), f"{step:,.0f}", FAINT_INK, font(12), "mt")
    for level in levels:
        pen.text((_LEFT - 6, _TOP + down(level)), f"{10**level if log else level:.6g}", FAINT_INK, font(12), "rm")
    left = float(_LEFT)
    for line in (line for line in panel.lines if line.label):
        pen.rectangle([left, 33, left + 12, 35], line.colour)
        pen.text((left + 17, 34), line.label, FAINT_INK, font(12), "lm")
        left += 29 + font(12).getlength(line.label)
    return picture


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Up to seven round numbers between the two, at least `least` apart."""
    rough = max((high - low) / 6, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
