"""The log's numbers as curves. Quick enough for logs of millions of lines."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

try:
    from orjson import loads
except ImportError:  # a stock image may lack it, and is then only slower
    from json import loads  # type: ignore[assignment]

_BYTES_AT_ONCE = 1 << 16


class Curve(NamedTuple):
    """In the order of the steps. What was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The last value of each of these steps, or NaN."""
        places = np.searchsorted(self.steps, steps, side="right") - 1
        return np.where(self.steps[places] == steps, self.values[places], np.nan)


def read_curves(path: Path) -> dict[str, Curve]:
    """Every key that was logged with numbers. A missing log has none, and a damaged line is left out."""
    parts = defaultdict(list)
    for lines in _blocks(path):
        alike: dict[tuple[str, ...], list[Any]] = defaultdict(list)  # the values of the lines with the same keys
        for keys, rows in groupby(lines, tuple):
            alike[keys] += chain.from_iterable(map(dict.values, rows))
        for keys, flat in alike.items():
            columns = {key: flat[place :: len(keys)] for place, key in enumerate(keys)}
            if "step" not in columns:
                continue
            steps, _ = _numbers(columns.pop("step"))
            for key, column in columns.items():
                values, counts = _numbers(column)
                parts[key].append((steps, values) if counts is None else (steps[counts], values[counts]))
    curves = {}
    for key, pairs in parts.items():
        steps, values = map(np.concatenate, zip(*pairs, strict=True))
        order = np.argsort(steps, kind="stable")[: np.count_nonzero(~np.isnan(steps))]
        if not np.isnan(values[order]).all():
            curves[key] = Curve(steps[order], values[order])
    return curves


def _blocks(path: Path) -> Iterator[list[dict[str, Any]]]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        while block := file.read(_BYTES_AT_ONCE) + file.readline():
            try:
                lines = loads(b"[" + block.rstrip().replace(b"\n", b",") + b"]")
            except ValueError:
                lines = [_or_nothing(line) for line in block.splitlines()]
            yield [line for line in lines if type(line) is dict]


def _or_nothing(line: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(line)


def _numbers(column: Sequence[Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """The column as floats, and which of them count if it holds text or lists too."""
    with suppress(struct.error):  # unlike numpy, it takes no text for a number
        return np.frombuffer(struct.pack(f"{len(column)}d", *column)), None
    values = np.array([value if isinstance(value, int | float) else np.nan for value in column], float)
    return values, ~np.isnan(values) | np.array([value is None for value in column])


def thin(curve: Curve, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """At most so many stretches of a curve: the last step, the mean, the lowest and the highest value of each."""
    count = len(curve.steps)
    starts = np.unique(np.linspace(0, count, min(points, count), endpoint=False).astype(int))
    known = ~np.isnan(curve.values)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(np.where(known, curve.values, 0), starts) / np.add.reduceat(known, starts, dtype=int)
    lows, highs = np.fmin.reduceat(curve.values, starts), np.fmax.reduceat(curve.values, starts)
    return curve.steps[np.append(starts[1:], count) - 1], means, lows, highs
