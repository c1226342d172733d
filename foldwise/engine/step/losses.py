"""The losses in a model's output, and their means over batches."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def is_scalar(value: Any) -> bool:
    if isinstance(value, int | float):
        return True
    return hasattr(value, "shape") and math.prod(value.shape) == 1


def losses_in(output: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in output.items() if "loss" in str(key) and is_scalar(value)}


def weighted_means(entries: Iterable[tuple[str, float, float]]) -> tuple[dict[str, float], float]:
    """From (name, value, weight): each name's mean, and the total weight of "loss".

    What has no weight does not count, even as NaN.
    """
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for name, value, weight in entries:
        if weight:
            sums[name] = sums.get(name, 0.0) + value * weight
            weights[name] = weights.get(name, 0.0) + weight
    means = {name: total / weights[name] for name, total in sums.items()}
    return means, weights.get("loss", 0.0)
