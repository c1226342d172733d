"""The log's numbers as curves."""

from collections import defaultdict
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from foldwise.store.log_reader import Line, LogFollower


class Curve(NamedTuple):
    """In the order of the steps. What was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The last value of each of these steps, or NaN."""
        places = np.searchsorted(self.steps, steps, side="right") - 1
        return np.where(self.steps[places] == steps, self.values[places], np.nan)


class Stretches(NamedTuple):
    """A thinned curve: of each stretch the last step, the mean, and the lowest and the highest value."""

    steps: np.ndarray
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


def read_curves(path: Path) -> dict[str, Curve]:
    """Every key that was logged with numbers."""
    pieces = defaultdict(list)
    for lines in LogFollower(path).new_batches():
        for keys, flat in _values_by_keys(lines).items():
            columns = {key: flat[place :: len(keys)] for place, key in enumerate(keys)}
            steps = np.array(columns.pop("step"), float)
            for key, column in columns.items():
                pieces[key].append(_numbers(steps, column))

    curves = {}
    for key, parts in pieces.items():
        steps = np.concatenate([part.steps for part in parts])
        values = np.concatenate([part.values for part in parts])
        if not np.isnan(values).all():
            order = np.argsort(steps, kind="stable")
            curves[key] = Curve(steps[order], values[order])
    return curves


def _values_by_keys(lines: list[Line]) -> dict[tuple[str, ...], list[Any]]:
    """For each set of keys, the values of its lines in a row. One table of all lines takes twice as long to build."""
    values: dict[tuple[str, ...], list[Any]] = defaultdict(list)
    for keys, alike in groupby(lines, key=tuple):
        values[keys].extend(chain.from_iterable(map(dict.values, alike)))
    return values


def _numbers(steps: np.ndarray, values: list[Any]) -> Curve:
    """Text, lists and files are left out. A null stands for a number that was not finite."""
    column = np.fromiter(values, object, len(values))
    if pd.api.types.infer_dtype(column, skipna=False) not in ("floating", "integer"):
        is_number = np.array([value is None or isinstance(value, int | float) for value in values])
        steps = steps[is_number]
        column = column[is_number]
    return Curve(steps, column.astype(float))


def thin(curve: Curve, points: int) -> Stretches:
    """At most so many stretches of equal length."""
    count = len(curve.steps)
    starts = np.unique(np.linspace(0, count, min(points, count), endpoint=False).astype(int))
    ends = np.append(starts[1:], count) - 1
    known = ~np.isnan(curve.values)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.add.reduceat(np.where(known, curve.values, 0), starts)
        means = sums / np.add.reduceat(known, starts, dtype=int)
    lows = np.fmin.reduceat(curve.values, starts)
    highs = np.fmax.reduceat(curve.values, starts)
    return Stretches(curve.steps[ends], means, lows, highs)
