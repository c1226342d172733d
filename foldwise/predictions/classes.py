"""How classes are spelled and ordered."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list

_NUMBER = re.compile(r"[-+]?(\d{1,99}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "false": False}


def label_text(label: Any) -> str:
    """The class that a label stands for. Gaps make pandas read the label 3 as 3.0."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def typed_label(text: str) -> Any:
    """What a spelling is in a column that holds only its like: 01 is the number 1, and TRUE is True."""
    bare = text.strip()
    if not _NUMBER.fullmatch(bare):
        return _BOOLEANS.get(bare.lower(), text)
    if bare.lstrip("+-").isdigit():
        return int(bare)
    return float(bare)


def as_classes(labels: Iterable[Any], classes: Sequence[str]) -> list[str]:
    """Each label as `classes` spell it: a table's 1 is the class 01, unless there is a class 1. Others stay as text."""
    by_value = {label_text(typed_label(name)): name for name in reversed(classes)}
    names = by_value | {name: name for name in classes}
    return [names.get(text, text) for text in map(label_text, labels)]


def class_indices(labels: Iterable[Any], classes: Iterable[Any], missing: int = -1) -> np.ndarray:
    """Each label's place among `classes`, which may spell the table's 1 as 01. A gap or another label is `missing`."""
    names = [label_text(name) for name in classes]
    place_of = {name: place for place, name in enumerate(names)}
    codes, distinct = pd.factorize(pd.Series(labels))
    places = [place_of.get(name, missing) for name in as_classes(distinct, names)]
    return np.array([*places, missing], dtype=np.int64)[codes]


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


def is_no_and_yes(classes: Iterable[str]) -> bool:
    return {name.strip().lower() for name in classes} in ({"no", "yes"}, {"false", "true"})


def in_natural_order(classes: Iterable[str]) -> list[str]:
    """Numbers by their value, no before yes, and other words as scikit-learn sorts them."""
    names = sorted(classes)
    if is_no_and_yes(names):
        return sorted(names, key=lambda name: name.strip().lower())
    if class_numbers(names) is None:
        return names
    return sorted(names, key=float)


def positive_last(cfg: Config, classes: list[str]) -> list[str]:
    """Two classes with the config's `positive_class` second, which is how `Predictions.classes` tell it."""
    if len(classes) == 2 and named_positive(cfg, classes) == classes[0]:
        return classes[::-1]
    return classes


def named_positive(cfg: Config, classes: Sequence[str]) -> str | None:
    """The one of these that `positive_class` names, in any spelling of its value."""
    if cfg.positive_class is None:
        return None
    spellings = as_classes([cfg.positive_class, typed_label(label_text(cfg.positive_class))], classes)
    return next((name for name in spellings if name in classes), None)


def positive_class(classes: Sequence[str]) -> int:
    """The place of the class, of two in the order of `Predictions.classes`, whose probability is the prediction."""
    return len(classes) - 1


def in_grade_order(classes: Sequence[str]) -> list[str]:
    """From the lowest to the highest. Words keep their order, and so do two classes: the positive one is last."""
    numbers = class_numbers(classes)
    if len(classes) == 2 or numbers is None:
        return list(classes)
    return [classes[place] for place in numbers.argsort(kind="stable")]
