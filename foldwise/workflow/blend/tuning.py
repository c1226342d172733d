"""`--tune`: search keys of the config that the metric reads, such as a mask's threshold."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.literals import is_number, read_list, read_value
from foldwise.config.options import OPTIONS, Config
from foldwise.core.errors import UsageError, did_you_mean
from foldwise.predictions.judge import Judge
from foldwise.predictions.submission import own_to_submission

Settings = dict[str, Any]

_POINTS = 7  # across a range, before it is narrowed
_NARROWINGS = 3  # each halves the distance between the points
_DIGITS = 4
_FORMS = "KEY=LOW:HIGH or KEY=A,B,C"


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def first_points(self) -> list[Any]:
        return self.values

    def around(self, value: Any, narrowing: int) -> list[Any]:
        return []


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    whole: bool

    def first_points(self) -> list[Any]:
        return self._rounded(np.linspace(self.low, self.high, _POINTS))

    def around(self, value: float, narrowing: int) -> list[Any]:
        step = (self.high - self.low) / (_POINTS - 1) / 2**narrowing
        return self._rounded(np.clip([value - step, value + step], self.low, self.high))

    def _rounded(self, points: np.ndarray) -> list[Any]:
        if self.whole:
            return [round(point) for point in points]
        decimals = _DIGITS - math.ceil(math.log10(self.high - self.low))
        return [min(max(round(float(point), decimals), self.low), self.high) for point in points]


@dataclass(frozen=True)
class Tuner:
    spaces: dict[str, Range | Choices]
    start: Settings  # the config's own values where they lie in the spaces, so that a tie changes nothing

    @classmethod
    def of(cls, specs: Sequence[str], cfg: Config) -> "Tuner":
        spaces: dict[str, Range | Choices] = {}
        start = {}
        for spec in specs:
            key, _, text = spec.partition("=")
            if not key or not text:
                raise UsageError(f"--tune takes {_FORMS}, not {spec!r}.")
            if key in OPTIONS:
                raise UsageError(f"{key} is an option of foldwise. --tune searches keys of your own.")
            if key in spaces:
                raise UsageError(f"--tune names {key} twice.")
            current = getattr(cfg, key, None)
            spaces[key] = _space(key, text, current)
            start[key] = _start_in(spaces[key], current)
        return cls(spaces, start)

    def fit(self, loss: Callable[[Settings], float], start: Settings, roughly: bool = False) -> Settings:
        """One key at a time: across its space, and then ever closer around the best value."""
        losses: dict[str, float] = {}

        def known_loss(settings: Settings) -> float:
            if repr(settings) not in losses:
                losses[repr(settings)] = loss(settings)
            return losses[repr(settings)]

        def best_of(settings: Settings, key: str, values: list[Any]) -> Settings:
            return min([settings, *(settings | {key: value} for value in values)], key=known_loss)

        best = start
        for key, space in self.spaces.items():
            best = best_of(best, key, space.first_points())
        if roughly:
            return best
        for narrowing in range(1, _NARROWINGS + 1):
            for key, space in self.spaces.items():
                best = best_of(best, key, space.around(best[key], narrowing))
        return best

    def needs_submission(self, judge: Judge) -> bool:
        """Whether only `to_submission` reads some key, so that the metric must score what that makes."""
        read = set()

        class Watched(Config):
            def __getattribute__(self, name: str) -> Any:
                read.add(name)
                return super().__getattribute__(name)

        watched = replace(judge, cfg=Watched(**vars(judge.cfg) | self.start))
        watched.score()
        unread = sorted(set(self.spaces) - read)
        if not unread:
            return False
        failure = None
        if own_to_submission(judge.cfg):
            try:
                through_submission(watched).score()
            except Exception as error:  # of the user's code, on a table that it was not written for
                failure = error
        for key in unread:
            if key not in read:
                hint = did_you_mean(key, [name for name in vars(judge.cfg) if name in read and name not in OPTIONS])
                raise UsageError(
                    f"Neither the metric nor to_submission reads {key}.{hint} "
                    "A key that postprocess or the model reads takes a `cv` for each value."
                )
        if failure:
            raise UsageError(
                f"The metric does not read {unread[0]}, and cannot score what to_submission makes of the OOF "
                f"({failure!r}). Have calc_metric apply {unread[0]} as to_submission does."
            )
        return True


def with_settings(judge: Judge, settings: Mapping[str, Any]) -> Judge:
    cfg = copy.copy(judge.cfg)
    vars(cfg).update(settings)
    return replace(judge, cfg=cfg)


def through_submission(judge: Judge) -> Judge:
    """A judge whose metric gets what `to_submission` makes of the predictions."""
    to_submission = own_to_submission(judge.cfg)

    def calc_metric(cfg: Config, predictions: pd.DataFrame, rows: pd.DataFrame, pre: str) -> Any:
        return judge.calc_metric(cfg, to_submission(cfg, predictions), rows, pre)

    return replace(judge, calc_metric=calc_metric)


def _space(key: str, text: str, current: Any) -> Range | Choices:
    if ":" not in text:
        values = read_list(text)
        if len(values) < 2:
            raise UsageError(f"--tune takes {_FORMS}, and {key} has only the value {text}.")
        return Choices(values)
    bounds = [read_value(part) for part in text.split(":")]
    if len(bounds) != 2 or not all(map(is_number, bounds)) or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise UsageError(f"The range of {key} must be LOW:HIGH, two numbers with the lower first, and is {text}.")
    low, high = bounds
    whole = isinstance(low, int) and isinstance(high, int) and not isinstance(current, float)
    if current is None and high - low == 1:  # as in threshold=0:1, for a key that the config leaves out
        whole = False
    return Range(low, high, whole)


def _start_in(space: Range | Choices, current: Any) -> Any:
    if isinstance(space, Range) and is_number(current) and space.low <= current <= space.high:
        return current
    points = space.first_points()
    if isinstance(space, Choices) and current in points:
        return current
    return points[len(points) // 2]
