"""One declared option: its type, default, help and limits, and how a value is checked against them."""

import math
import numbers
import os
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from foldwise.core.errors import UsageError, did_you_mean
from foldwise.core.secrets import masked

# What a change of the option changes: the trained weights, the validation score, only the other
# outputs, or nothing but how the run is executed.
Affects = Literal["weights", "score", "outputs", "execution"]

_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Any: "any object"}
_PLURALS = {int: "whole numbers", float: "numbers", str: "names"}


@dataclass
class Option:
    default: Any
    help: str
    affects: Affects = "weights"
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    off: Any = None  # what None, False, 0 or "" stands for, where that is not plain from the type
    name: str = ""
    group: str = ""
    kind: Any = None

    @property
    def kinds(self) -> tuple[Any, ...]:
        return get_args(self.kind) if isinstance(self.kind, UnionType) else (self.kind,)

    @property
    def takes(self) -> str:
        """What the option accepts, in words."""
        if self.choices:
            return ("any of " if get_origin(self.kinds[0]) is list else "one of ") + ", ".join(self.choices)
        words = " or ".join(_describe(kind) for kind in self.kinds if kind is not NoneType)
        if self.minimum is not None:
            words += f" from {self.minimum}" + ("" if self.maximum is None else f" to {self.maximum}")
        return words

    @property
    def can_be_off(self) -> bool:
        return NoneType in self.kinds or bool in self.kinds or self.off is not None or self.default == 0

    def check(self, value: Any) -> Any:
        """The value in the option's own type, or a UsageError."""
        if hasattr(value, "tolist"):  # numpy and pandas values
            value = value.tolist()
        if self.can_be_off and self.says_off(value):
            if NoneType in self.kinds:
                return None
            return self.kinds[0]() if self.off is None else self.off
        for kind in self.kinds:
            try:
                return self._convert(value, kind)
            except ValueError:
                continue
        hint = did_you_mean(value, self.choices) if isinstance(value, str) else ""
        raise UsageError(f"{self.name} takes {self.takes}, not {masked(value, self.name)!r}.{hint}")

    def says_off(self, value: Any) -> bool:
        if isinstance(value, bool):
            return not value and bool not in self.kinds
        if isinstance(value, int | float):
            takes_zero = {int, float, bool} & set(self.kinds) and (self.minimum or 0) <= 0
            return value == 0 and not takes_zero
        return value is None or (isinstance(value, str) and not value)

    def _convert(self, value: Any, kind: Any) -> Any:
        if get_origin(kind) is list:
            if isinstance(value, list | tuple):
                return [self._convert(item, get_args(kind)[0]) for item in value]
            if not {str, float} & set(self.kinds):
                return [self._convert(value, get_args(kind)[0])]
        elif get_origin(kind) is dict and isinstance(value, dict):
            return dict(value)
        elif kind is bool and isinstance(value, int) and value in (0, 1):
            return bool(value)
        elif kind is str and isinstance(value, str | os.PathLike):
            if not self.choices or value in self.choices:
                return os.fspath(value)
        elif kind in (int, float) and isinstance(value, numbers.Real) and not isinstance(value, bool):
            number: Any = value
            low = -math.inf if self.minimum is None else self.minimum
            high = math.inf if self.maximum is None else self.maximum
            finite = abs(number) < math.inf or self.maximum == math.inf
            if low <= number <= high and finite and (kind is float or number == int(number)):
                return kind(number)
        raise ValueError(value)


def _describe(kind: Any) -> str:
    if get_origin(kind) is list:
        return f"a list of {_PLURALS[get_args(kind)[0]]}"
    return "a dict" if get_origin(kind) is dict else _NAMES[kind]


def option(default: Any, help: str, affects: Affects = "weights", **limits: Any) -> Any:
    return Option(default, help, affects, **limits)
