"""Batches, outputs and states are tensors in nested dicts, lists and tuples."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure in new containers of the same types, with `function` applied to all else."""
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_leaves(function, item) for item in value))
    return function(value)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        return leaf

    return map_leaves(apply, value)
