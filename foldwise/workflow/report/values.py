"""Values as the page takes them."""

import json
import math
from collections.abc import Iterable
from typing import Any

_LONGEST_TEXT = 300


def number(value: Any, digits: int = 6) -> float | None:
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def numbers(values: Iterable[Any], digits: int = 5) -> list[float | None]:
    return [number(value, digits) for value in values]


def text(value: Any) -> str:
    """A setting, an id or a cell, spelled in full: JavaScript would round a long number."""
    words = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return words if len(words) <= _LONGEST_TEXT else words[:_LONGEST_TEXT] + "…"
