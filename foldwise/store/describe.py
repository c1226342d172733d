"""Any config value as plain JSON that is the same in every process, for fingerprints and the saved config."""

import enum
import functools
import inspect
import math
import os
import re
from collections.abc import Iterator, Mapping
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
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, enum.Enum):
        return str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth > _MAX_DEPTH or isinstance(value, Config | np.random.Generator | np.random.RandomState):
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((inner(item) for item in value), key=repr)
    if isinstance(value, pd.DataFrame):
        return {str(column): inner(values) for column, values in value.items()}
    if inspect.isclass(value) or inspect.isroutine(value):
        return _describe_code(value)
    if hasattr(value, "tolist"):  # arrays, tensors and numpy's scalars
        if math.prod(getattr(value, "shape", ())) <= _LONGEST_ARRAY_SPELLED_OUT:
            return inner(value.tolist())
        numeric = isinstance(value, np.ndarray) and value.dtype != object
        return f"array {tuple(value.shape)} {digest(value.tobytes() if numeric else inner(value.tolist()))}"
    if isinstance(value, functools.partial):
        return {"partial": inner(value.func), "args": inner(value.args), "keywords": inner(value.keywords)}
    if _is_users(type(value)) or type(value).__repr__ is object.__repr__ or type(value).__module__ == "types":
        public = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
        return {"class": _describe_code(type(value)), **inner(public)}
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    own = [inner(transform) for transform in _own_transforms(value)]
    return [text, *own] if own else text


def _own_transforms(pipeline: Any) -> Iterator[Any]:
    """The user's steps in a library's Compose, whose repr does not show their code."""
    transforms = getattr(pipeline, "transforms", None)
    for transform in transforms if isinstance(transforms, list | tuple) else ():
        if _is_users(transform if inspect.isroutine(transform) else type(transform)):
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
