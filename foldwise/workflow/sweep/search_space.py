"""`cfg.search_space`: check it, and draw a trial's settings from it."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from foldwise.config.options import OPTIONS, RUN_VALUES, Config
from foldwise.core.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from optuna import Trial

_FIELDS = {
    "float": {"low", "high", "log", "step"},
    "int": {"low", "high", "log", "step"},
    "categorical": {"choices"},
    "weights": {"size"},
}
_SET_BY_THE_SWEEP = ("fold", "name", "output_dir", "search_space", "train", "resume", "save_checkpoint")
_SMALLEST_DRAW = 1e-9


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float
    log: bool
    step: float | None

    def draw(self, trial: "Trial", key: str) -> Any:
        if self.kind == "int":
            return trial.suggest_int(key, int(self.low), int(self.high), step=int(self.step or 1), log=self.log)
        value = trial.suggest_float(key, self.low, self.high, step=self.step, log=self.log)
        if self.step:
            return float(f"{value:.12g}")  # 0.3, and not 0.30000000000000004
        return value


@dataclass(frozen=True)
class Choice:
    choices: list[Any]

    def draw(self, trial: "Trial", key: str) -> Any:
        labels = self._labels()
        drawn = trial.suggest_categorical(key, labels)
        return self.choices[labels.index(drawn)]

    def _labels(self) -> list[Any]:
        """What stands for the choices in the study. Optuna stores only scalars, and cannot tell 1 from True."""
        types = {type(choice) for choice in self.choices if choice is not None}
        has_containers = any(isinstance(choice, list | tuple | dict) for choice in self.choices)
        if len(types) == 1 and not has_containers:
            return self.choices
        return [repr(choice) for choice in self.choices]


@dataclass(frozen=True)
class Weights:
    names: list[Any]
    as_dict: bool

    def draw(self, trial: "Trial", key: str) -> Any:
        # Exponential draws over their sum make every split equally likely. Uniform ones would favour the middle.
        amounts = []
        for name in self.names:
            uniform = trial.suggest_float(f"{key}[{name}]", _SMALLEST_DRAW, 1 - _SMALLEST_DRAW)
            amounts.append(-math.log1p(-uniform))
        weights = [amount / sum(amounts) for amount in amounts]
        if self.as_dict:
            return dict(zip(self.names, weights, strict=True))
        return weights


Dimension = Range | Choice | Weights


class SearchSpace:
    def __init__(self, cfg: Config) -> None:
        if not cfg.search_space:
            raise UsageError(
                f"{cfg.config_file.name} has an empty search_space, so there is nothing to sweep. "
                'Set, for example, cfg.search_space = {"lr": (1e-4, 1e-2, "log")}.'
            )
        self._cfg = cfg
        self.dimensions: dict[str, Dimension] = {}
        for key, spec in cfg.search_space.items():
            try:
                self.dimensions[key] = _dimension(key, spec, _value_in_config(cfg, key))
            except (ValueError, UsageError) as error:
                raise UsageError(f"search_space[{key!r}]: {error}") from None

    def draw(self, trial: "Trial") -> dict[str, Any]:
        """The trial's value for each entry of the space. A trial that has drawn before gets the same again."""
        return {key: dimension.draw(trial, key) for key, dimension in self.dimensions.items()}

    def overrides(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The values by the config's keys: "lr.1" goes into a copy of the list `lr`."""
        values: dict[str, Any] = {}
        for key, value in params.items():
            first, *path = key.split(".")
            whole = values.get(first, getattr(self._cfg, first))
            values[first] = _replaced(whole, path, value)
        return values


def _replaced(whole: Any, path: list[str], value: Any) -> Any:
    """A copy of `whole` with `value` at `path`."""
    if not path:
        return value
    part, *rest = path
    if isinstance(whole, dict):
        entries = copy.copy(whole)
        entries[part] = _replaced(whole[part], rest, value)
        return entries
    items = list(whole)
    items[int(part)] = _replaced(whole[int(part)], rest, value)
    if isinstance(whole, tuple):
        return tuple(items)
    return items


def _value_in_config(cfg: Config, key: object) -> Any:
    """Raises a ValueError if the key is not one that a sweep can vary."""
    first, *path = str(key).split(".")
    if first in _SET_BY_THE_SWEEP or first in RUN_VALUES:
        raise ValueError(f"the sweep sets {first} itself.")
    if first not in vars(cfg):
        raise ValueError(f"the config has no such key.{did_you_mean(first, vars(cfg).keys() - RUN_VALUES)}")
    if first in cfg.config_overrides and not path:
        raise ValueError(f"--{first} is given too. Drop the flag, or take {first} out of the space.")
    value = getattr(cfg, first)
    if path:
        _require_plain(value)
    for part in path:
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list | tuple) and part.isdigit() and int(part) < len(value):
            value = value[int(part)]
        else:
            raise ValueError(f"{first} has no entry {part}.")
    return value


def _dimension(key: str, spec: Any, current: Any) -> Dimension:
    fields = _as_fields(spec)
    kind = fields.pop("type", None) or _implied_kind(fields, current)
    if kind not in _FIELDS:
        raise ValueError(f"type is one of {', '.join(_FIELDS)}, not {kind!r}.")
    for name in fields:
        if name not in _FIELDS[kind]:
            raise ValueError(f"the type {kind} takes {', '.join(sorted(_FIELDS[kind]))}, not {name}.")

    if kind == "weights":
        return _weights(fields.get("size"), current)
    if kind == "categorical":
        choice = _choice(fields.get("choices"))
        _check_against_option(key, kind, choice.choices)
        return choice
    bounds = _range(kind, **fields)
    _check_against_option(key, kind, [bounds.low, bounds.high])
    return bounds


def _check_against_option(key: str, kind: str, values: list[Any]) -> None:
    option = OPTIONS.get(key)
    if option is None:
        return
    if kind == "float" and int in option.kinds:
        raise ValueError(f"{key} takes {option.takes}, so its range must be of the type int.")
    for value in values:
        option.check(value)


def _as_fields(spec: Any) -> dict[str, Any]:
    """The full form of an entry that may be written in a short one."""
    match spec:
        case dict():
            return dict(spec)
        case list() | range():
            return {"choices": list(spec)}
        case "weights":
            return {"type": "weights"}
        case tuple((int() | float() as low, int() | float() as high, *rest)) if not isinstance(low, bool):
            if rest in ([], ["log"]):
                return {"low": low, "high": high, "log": bool(rest)}
            if len(rest) == 1 and isinstance(rest[0], int | float):
                return {"low": low, "high": high, "step": rest[0]}
    raise ValueError(
        f'write (low, high), (low, high, "log"), (low, high, step), a list of choices or "weights", not {spec!r}.'
    )


def _implied_kind(fields: Mapping[str, Any], current: Any) -> str:
    """(0, 1) over a dropout of 0.1 means any number between, and (0, 4) over 2 frozen layers means whole ones."""
    if "choices" in fields:
        return "categorical"
    all_whole = all(isinstance(fields.get(name) or 0, int) for name in ("low", "high", "step"))
    if all_whole and not isinstance(current, float):
        return "int"
    return "float"


def _choice(choices: Any) -> Choice:
    if not isinstance(choices, list | tuple) or not choices:
        raise ValueError("there are no choices.")
    _require_plain(choices)
    return Choice(list(choices))


def _range(kind: str, low: Any = None, high: Any = None, log: bool = False, step: Any = None) -> Range:
    numbers = [low, high]
    if step is not None:
        numbers.append(step)
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
        raise ValueError("a range needs the numbers low and high.")
    if low > high:
        raise ValueError(f"low ({low}) is above high ({high}).")
    if log and low <= 0:
        raise ValueError("a log range must lie above 0.")
    if log and step is not None:
        raise ValueError("a range has log or step, not both.")
    if step is not None and not 0 < step <= high - low:
        raise ValueError("the step must be above 0, and no wider than the range.")
    if kind == "int" and any(number % 1 for number in numbers):
        raise ValueError("a range of the type int needs whole numbers.")
    return Range(kind, low, high, bool(log), step)


def _weights(size: Any, current: Any) -> Weights:
    names: list[Any] = []
    if isinstance(current, dict):
        if size in (None, len(current)):
            _require_plain(current)
            names = list(current)
    elif isinstance(size, int):
        names = list(range(size))
    elif size is None and isinstance(current, list | tuple):
        names = list(range(len(current)))
    if len(names) < 2:
        raise ValueError('weights need a list or dict of two or more in the config, or {"type": "weights", "size": N}.')
    return Weights(names, as_dict=isinstance(current, dict))


def _require_plain(value: Any) -> None:
    """A trial's settings travel to train.py as JSON."""
    if isinstance(value, list | tuple):
        for item in value:
            _require_plain(item)
    elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
        _require_plain(list(value.values()))
    elif value is not None and type(value) not in (bool, int, float, str):
        raise ValueError(
            f"a trial can only be given numbers, text, lists, and dicts keyed by text, not {value!r:.60}. "
            "Search over a name that your plug-in looks up."
        )
