"""Any value as plain JSON for people to read: in the saved config, and in the log.

Format 1 knew runs by these descriptions, and its migration relies on them staying as they are.
"""

import enum
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import RUN_VALUES, Config
from foldwise.config.plugins import is_plugin_module
from foldwise.core.files import digest
from foldwise.core.secrets import masked
from foldwise.store.secrets import blank_secrets

_MAX_DEPTH = 8
_LONGEST_ARRAY_SPELLED_OUT = 1000


def describe(value: Any, depth: int = 0) -> Any:
    try:
        return _describe(value, depth)
    except Exception:  # a repr may fail, as that of albumentations' Lambda in a Compose does
        return type(value).__name__


def _describe(value: Any, depth: int) -> Any:
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, enum.Enum):
        return str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, float):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth > _MAX_DEPTH or isinstance(value, Config | np.random.Generator | np.random.RandomState):
        return type(value).__name__
    if isinstance(value, Mapping | pd.DataFrame):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((inner(item) for item in value), key=repr)
    if inspect.isclass(value) or inspect.isroutine(value):
        return _describe_code(value)
    if hasattr(value, "tolist"):  # arrays, tensors and numpy's scalars
        return _describe_array(value, inner)
    if isinstance(value, functools.partial):
        return {"partial": inner(value.func), "args": inner(value.args), "keywords": inner(value.keywords)}
    return _describe_object(value, inner)


def _describe_array(array: Any, inner: Callable[[Any], Any]) -> Any:
    if math.prod(getattr(array, "shape", ())) <= _LONGEST_ARRAY_SPELLED_OUT:
        return inner(array.tolist())
    if isinstance(array, np.ndarray) and array.dtype != object:
        return f"array {array.shape} {digest(array.tobytes())}"
    return f"array {tuple(array.shape)} {digest(inner(array.tolist()))}"


def _describe_object(value: Any, inner: Callable[[Any], Any]) -> Any:
    """By its attributes if it is the user's or has no repr of its own, and else by that repr."""
    kind = type(value)
    if _is_users(kind) or kind.__repr__ is object.__repr__ or kind.__module__ == "types":
        public = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
        return {"class": _describe_code(kind), **inner(public)}
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    own_steps = [inner(transform) for transform in _own_transforms(value)]
    if own_steps:
        return [text, *own_steps]
    return text


def _own_transforms(pipeline: Any) -> Iterator[Any]:
    """The user's steps in a library's Compose, whose repr does not show their code."""
    transforms = getattr(pipeline, "transforms", None)
    if not isinstance(transforms, list | tuple):
        return
    for transform in transforms:
        code = transform if inspect.isroutine(transform) else type(transform)
        if _is_users(code):
            yield transform
        else:
            yield from _own_transforms(transform)


def _is_users(code: Any) -> bool:
    return is_plugin_module(getattr(code, "__module__", None))


def _describe_code(code: Any) -> str:
    name = getattr(code, "__qualname__", type(code).__name__)
    if _is_users(code):
        try:
            return f"{name} {digest(blank_secrets(inspect.getsource(code)))}"
        except (OSError, TypeError):
            pass
    return name


def describe_config(cfg: Config) -> dict[str, Any]:
    """The options and the user's own keys, with secrets hidden."""
    return {key: masked(describe(value), key) for key, value in vars(cfg).items() if key not in RUN_VALUES}
