"""Turn `--key value` into typed values. A flag is never evaluated as code."""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, get_args, get_origin

import numpy as np

from foldwise.config import literals
from foldwise.config.option import Option
from foldwise.config.options import OPTIONS
from foldwise.core.errors import UsageError
from foldwise.core.secrets import masked

MAX_LENGTH = 100_000
MAX_NESTING = 20

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_SHORT = {"-C": "--config", "-h": "--help"}


def split_flags(argv: Sequence[str]) -> dict[str, str | None]:
    """Each flag's text by key, or None for a flag that stands alone."""
    flags: dict[str, str | None] = {}
    key = None
    wants_value = False
    for token in argv:
        name, equals, text = token.partition("=")
        name = _SHORT.get(name, name)
        if token == "--":  # lets a flag past torchrun's own parser
            wants_value = False
        elif name.startswith("--"):
            key = name[2:].replace("-", "_")
            flags[key] = text if equals else None
            wants_value = not equals
        elif key is None:
            raise UsageError(f"Expected a flag such as -C or --lr, not {token!r}.")
        elif wants_value:
            flags[key] = token
            wants_value = False
        else:
            raise UsageError(f"--{key} is followed by more than one value. Write a list as a,b without spaces.")
    return flags


def parse_value(key: str, text: str | None, current: Any) -> Any:
    """What the flag's text means for an engine option, or for a key of the user's that now holds `current`."""
    declared = OPTIONS.get(key)
    if declared and declared.kind is Any:
        declared = None
    if text is None:
        if not _is_switch(declared, current):
            raise UsageError(f"--{key} needs a value.")
        return True
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--{key} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    if literals.nesting(text) > MAX_NESTING:
        raise UsageError(f"--{key} is nested deeper than {MAX_NESTING} brackets.")
    try:
        if declared:
            return declared.check(_for_option(declared, text))
        return as_type_of(current, _for_own_key(current, text))
    except ValueError as wanted:
        raise UsageError(f"--{key} takes {wanted}, not {masked(text, key)!r}.") from None


def as_type_of(current: Any, value: Any) -> Any:
    """Give plain data the type of the value that it replaces: a path, a tuple, an array or a tensor."""
    if isinstance(value, str) and isinstance(current, PurePath):
        return type(current)(value)
    if isinstance(value, list) and isinstance(current, tuple):
        return tuple(value)
    if isinstance(value, list) and isinstance(current, np.ndarray):
        return np.array(value)
    if isinstance(value, list | int | float) and hasattr(current, "new_tensor"):
        return current.new_tensor(value)
    return value


def _is_switch(declared: Option | None, current: Any) -> bool:
    if declared:
        return bool in declared.kinds
    return current is None or isinstance(current, bool)


def _for_option(declared: Option, text: str) -> Any:
    first_kind = declared.kinds[0]
    if first_kind is bool:
        return _BOOLEANS.get(text.lower(), literals.read_value(text))
    if text.lower() in ("none", "") or (text == "False" and first_kind is not int):
        return None
    spells_a_list = ("," in text or literals.is_bracketed(text)) and not os.path.exists(text)
    for kind in declared.kinds:
        if get_origin(kind) is list and (kind == first_kind or spells_a_list):
            if get_args(kind) == (str,):
                return literals.read_names(text)
            return literals.read_list(text)
    if first_kind is str:
        return text
    return literals.read_value(text)


def _for_own_key(current: Any, text: str) -> Any:
    """A value like the current one. A ValueError says what the key takes."""
    if text.lower() == "none":
        return None
    if hasattr(current, "dtype") and hasattr(current, "tolist"):
        current = current.tolist()
    if isinstance(current, str | os.PathLike):
        return text
    if isinstance(current, bool):
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text.lower()]
    if isinstance(current, list | tuple):
        return _list_like(current, text)

    value = literals.read_value(text)
    if current is None:
        return value
    if literals.is_number(current):
        return _number_like(current, value)
    if not isinstance(current, dict):
        raise ValueError(f"only None, since it holds a {type(current).__name__}")
    if not isinstance(value, dict):
        raise ValueError("a dict")
    return value


def _list_like(current: Sequence[Any], text: str) -> list[Any]:
    if current and all(isinstance(item, str) for item in current):
        return literals.read_names(text)
    items = literals.read_list(text)
    if current and all(map(literals.is_number, current)) and not all(map(literals.is_number, items)):
        raise ValueError("a list of numbers")
    return items


def _number_like(current: float, value: Any) -> float:
    if not literals.is_number(value):
        raise ValueError("a number")
    if isinstance(current, int) and float(value).is_integer():
        return int(value)
    return float(value)
