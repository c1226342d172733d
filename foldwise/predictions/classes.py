"""How classes are spelled and ordered."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list


def label_text(label: Any) -> str:
    """The class that a label stands for. Gaps make pandas read the label 3 as 3.0."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def listed_classes(cfg: Config, target: str) -> list[str]:
    """Those in the config's `classes`: a list for a lone target, or a list for each target by name. Else none."""
    listed = getattr(cfg, "classes", None)
    if isinstance(listed, Mapping):
        listed = listed.get(target)
    elif as_list(cfg.target_cols) != [target]:
        return []
    if not isinstance(listed, list | tuple | range | np.ndarray | pd.Index):
        return []
    return [label_text(label) for label in listed]


def class_column(target: str, name: str) -> str:
    """The column that holds a class's probability."""
    return f"{target}_{name}"


def class_numbers(classes: Sequence[str]) -> np.ndarray | None:
    """The classes as numbers, unless one of them is a word."""
    numbers = np.asarray(pd.to_numeric(list(classes), errors="coerce"), dtype=float)
    if np.isnan(numbers).any():
        return None
    return numbers


def positive_class(classes: Sequence[str]) -> int:
    """The place of the class, of two, whose probability is the prediction: the later in scikit-learn's order."""
    numbers = class_numbers(classes)
    if numbers is None:
        return classes.index(max(classes))
    return int(numbers.argmax())


def in_grade_order(classes: Sequence[str]) -> list[str]:
    """From the lowest to the highest. Of two, the positive one is last. More words keep their order."""
    if len(classes) == 2:
        positive = positive_class(classes)
        return [classes[1 - positive], classes[positive]]
    numbers = class_numbers(classes)
    if numbers is None:
        return list(classes)
    return [classes[place] for place in numbers.argsort()]
