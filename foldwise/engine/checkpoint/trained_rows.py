"""Checkpoints carry the record of the rows that their weights have learnt from, wherever they are copied to.

It is an attribute of the state dict, as torch's `_metadata` is, so no key is added and it stays with weights that are
saved by themselves. store/leaks/record.py reads it.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

_ATTRIBUTE = "_foldwise_trained_rows"


def with_record(weights: Mapping[str, Any], record: bytes | None) -> Mapping[str, Any]:
    if record is None:
        return weights
    return _with_attribute(weights, torch.frombuffer(bytearray(record), dtype=torch.uint8))


def with_record_of(weights: Mapping[str, Any], other: Mapping[str, Any]) -> Mapping[str, Any]:
    if not hasattr(other, _ATTRIBUTE):
        return weights
    return _with_attribute(weights, getattr(other, _ATTRIBUTE))


def _with_attribute(weights: Mapping[str, Any], record: torch.Tensor) -> Mapping[str, Any]:
    marked = OrderedDict(weights)
    vars(marked).update(getattr(weights, "__dict__", {}))
    setattr(marked, _ATTRIBUTE, record)
    return marked
