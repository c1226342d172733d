"""Turn `--key value` into typed values. A flag is never evaluated as code."""

import ast
import json
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, get_args, get_origin

import numpy as np

from foldwise.config.option import Option
from foldwise.config.options import OPTIONS
from foldwise.core.errors import UsageError
from foldwise.core.secrets import masked

MAX_LENGTH = 100_000
MAX_NESTING = 20

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_WORDS = {"none": None, "null": None, "true": True, "false": False}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_SHORT = {"-C": "--config", "-h": "--help"}


def split_flags(argv: Sequence[str]) -> dict[str, str | None]:
    """Each flag's text by key, or None for a flag that stands alone."""
    flags: dict[str, str | None] = {}
    waiting = None
    for token in argv:
        name, equals, text = token.partition("=")
        name = _SHORT.get(name, name)
        if token == "--":  # lets a flag past torchrun's own parser
            waiting = None
        elif name.startswith("--"):
            key = name[2:].replace("-", "_")
            flags[key], waiting = (text, None) if equals else (None, key)
        elif waiting:
            flags[waiting], waiting = token, None
        elif flags:
            raise UsageError(
                f"--{[*flags][-1]} is followed by more than one value. Write a list as a,b without spaces."
            )
        else:
            raise UsageError(f"Expected a flag such as -C or --lr, not {token!r}.")
    return flags


def parse_value(key: str, text: str | None, current: Any) -> Any:
    """What the flag's text means for an engine option, or for a key of the user's that now holds `current`."""
    declared = OPTIONS.get(key)
    if declared and declared.kind is Any:
        declared = None
    if text is None:
        if bool in declared.kinds if declared else current is None or isinstance(current, bool):
            return True
        raise UsageError(f"--{key} needs a value.")
    _check_size(key, text)
    if declared:
        return declared.check(_for_option(declared, text))
    try:
        return as_type_of(current, _like(current, text))
    except ValueError as wanted:
        raise UsageError(f"--{key} takes {wanted}, not {masked(text, key)!r}.") from None


def _check_size(key: str, text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--{key} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    depth = 0
    for character in _QUOTED.sub("", text):  # a bracket in quotes closes nothing
        depth = max(0, depth + (character in "[({") - (character in "])}"))
        if depth > MAX_NESTING:
            raise UsageError(f"--{key} is nested deeper than {MAX_NESTING} brackets.")


def _for_option(declared: Option, text: str) -> Any:
    first = declared.kinds[0]
    if first is bool:
        return _BOOLEANS.get(text.lower(), _guess(text))
    if text.lower() == "none" or not text or (text == "False" and first is not int):
        return None
    listed = next((kind for kind in declared.kinds if get_origin(kind) is list), None)
    if listed and (listed == first or (_is_list(text) and not os.path.exists(text))):
        return [_unquote(item) if get_args(listed)[0] is str else _guess(item) for item in _items(text)]
    return text if first is str else _guess(text)


def _like(current: Any, text: str) -> Any:
    if text.lower() == "none":
        return None
    if hasattr(current, "dtype") and hasattr(current, "tolist"):
        return _like(current.tolist(), text)
    if isinstance(current, str | os.PathLike):
        return text
    if isinstance(current, bool):
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text.lower()]
    if isinstance(current, list | tuple):
        names = bool(current) and all(isinstance(item, str) for item in current)
        items = [_unquote(item) if names else _guess(item) for item in _items(text)]
        if current and all(map(_is_number, current)) and not all(map(_is_number, items)):
            raise ValueError("a list of numbers")
        return items
    value = _guess(text)
    if current is None:
        return value
    if _is_number(current):
        if not _is_number(value):
            raise ValueError("a number")
        return float(value) if isinstance(current, float) else int(value) if float(value).is_integer() else value
    if isinstance(current, dict) and isinstance(value, dict):
        return value
    raise ValueError("a dict" if isinstance(current, dict) else f"only None, since it holds a {type(current).__name__}")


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


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_list(text: str) -> bool:
    return "," in text or _is_bracketed(text)


def _is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()")


def _guess(text: str) -> Any:
    """The number, list or dict that the text spells, or else the text."""
    word = text.strip()
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if word[:1] == "0" and word[1:2].isdigit():
        return text  # 007 is a name
    for number in (int, float):
        try:
            value = number(word)
            float(value)  # refuses an integer that no float holds
            return value if "_" not in word else text
        except (ValueError, OverflowError):
            continue
    if _is_bracketed(word):
        items = [_guess(_unquote(item)) if item[0] not in "'\"" else _unquote(item) for item in _items(word)]
        return items if word[0] == "[" else tuple(items)
    if "," in word and len(parts := _items(word)) > 1 and all(_is_number(_guess(part)) for part in parts):
        return [_guess(part) for part in parts]
    return _literal(word, text) if word[:1] in "{'\"" else text


def _literal(source: str, otherwise: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return otherwise


def _unquote(item: str) -> str:
    return item[1:-1] if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"" else item


def _items(text: str) -> list[str]:
    """Split at the commas that stand outside brackets and quotes."""
    text = text.strip()
    items = _split(text)
    if len(items) == 1 and _is_bracketed(text):
        items = _split(text[1:-1])
    return items


def _split(text: str) -> list[str]:
    items, depth, quote, start = [], 0, "", 0
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (depth or not text[start:position].strip()):
            quote = character
        elif character == "," and not depth:
            items.append(text[start:position])
            start = position + 1
        else:
            depth += (character in "[({") - (character in "])}")
    return [item.strip() for item in [*items, text[start:]] if item.strip()]
