"""From predicted numbers to labels. A metric and a submission round alike, so that what is scored is submitted.

A label range is the lowest and the highest label, and the step between two if that is not 1.
"""

from collections.abc import Sequence

import numpy as np

ANY_WHOLE_NUMBER = (-np.inf, np.inf)
_STEPS = (1, 0.5, 0.25, 0.2, 0.1)


def step_of(labels: np.ndarray) -> float | None:
    """The widest step that reaches all of them, such as 0.5 for half grades."""
    for step in _STEPS:
        steps = labels / step
        if (np.abs(steps - steps.round()) < 1e-4).all():
            return step
    return None


def range_of(labels: np.ndarray) -> list[float]:
    ends = [float(labels.min()), float(labels.max())]
    step = step_of(labels)
    if step is None or step == 1:
        return ends
    return [*ends, step]


def nearest_labels(values: np.ndarray, label_range: Sequence[float]) -> np.ndarray:
    lowest, highest, step = [*label_range, 1][:3]
    steps_in_one = 1 / step  # 3 / 10 is 0.3, and 3 * 0.1 is not
    return np.floor(values.clip(lowest, highest) * steps_in_one + 0.5) / steps_in_one
