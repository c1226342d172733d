"""Which columns of a postprocess's table hold the probabilities of classes, and which hold hard labels.

A run settles this once, while it has the true labels at hand. The record then travels with the table: beside it on
disk, and in the `attrs` of the DataFrame that plug-ins get.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_float_dtype, is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.classes import (
    as_classes,
    class_column,
    class_numbers,
    in_natural_order,
    listed_classes,
    named_positive,
    positive_last,
)
from foldwise.predictions.metrics import find_metric

TrueLabels = Callable[[str], Collection[str]]  # of a target, as the tables spell them

_ATTRIBUTE = "foldwise"
_ROWS_SUMMED = 1000


@dataclass(frozen=True)
class Roles:
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # of each target that has some, in their order
    # The columns that are voted on, each with the order that breaks a tie. Where that is empty, the lowest label wins.
    hard_labels: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def attached_to(cls, frame: pd.DataFrame) -> "Roles":
        return cls(**json.loads(frame.attrs.get(_ATTRIBUTE, "{}")))

    def attach_to(self, frame: pd.DataFrame) -> pd.DataFrame:
        """As one text, since pandas copies `attrs` deeply whenever a column is taken."""
        frame.attrs = frame.attrs | {_ATTRIBUTE: json.dumps(self.to_json())}
        return frame

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def within(self, frame: pd.DataFrame) -> "Roles":
        """Those of the columns that `frame` has."""
        classes = {}
        for target, names in self.classes.items():
            kept = [name for name in names if class_column(target, name) in frame]
            if kept:
                classes[target] = kept
        return Roles(classes, {name: order for name, order in self.hard_labels.items() if name in frame})


def find_roles(
    frame: pd.DataFrame, cfg: Config, targets: Iterable[str], true_labels: TrueLabels | None = None
) -> Roles:
    """What the frame records, and for columns that were made by hand, what the labels tell."""
    recorded = Roles.attached_to(frame).within(frame)
    numeric = {name for name, dtype in frame.dtypes.items() if is_numeric_dtype(dtype)}
    classes = {}
    for target in targets:
        if target in numeric:
            if true_labels:
                _refuse_other_positive_class(cfg, target, true_labels)
            continue
        found = recorded.classes.get(target)
        if true_labels or not found:
            named = _named_like_classes(frame, numeric, target, cfg)
            found = _classes_among(named, found or [], frame, target, cfg, true_labels)
        if found:
            classes[target] = positive_last(cfg, found)

    not_labels = {*as_list(cfg.id_col), "fold"}
    not_labels.update(class_column(target, name) for target, names in classes.items() for name in names)
    hard_labels = {}
    for name in frame.columns.drop_duplicates(keep=False):
        if name not in not_labels and _holds_labels(frame[name], cfg, recorded, true_labels):
            hard_labels[name] = recorded.hard_labels.get(name) or listed_classes(cfg, name)
    return Roles(classes, hard_labels)


def _refuse_other_positive_class(cfg: Config, target: str, true_labels: TrueLabels) -> None:
    """A lone number stands for the higher label, whatever the config says."""
    if cfg.positive_class is None:
        return
    labels = in_natural_order(true_labels(target))
    if len(labels) == 2 and named_positive(cfg, labels) == labels[0]:
        raise UsageError(
            f"positive_class is {cfg.positive_class}, but the predictions' {target} is one number, which stands for "
            f"{labels[1]}. Predict a probability for each class."
        )


def _named_like_classes(frame: pd.DataFrame, numeric: set[Any], target: str, cfg: Config) -> list[str]:
    prefix = class_column(target, "")
    # Beside the target y, another target y_2 owns the columns y_2 and y_2_cat.
    longer_targets = [other for other in as_list(cfg.target_cols) if other.startswith(prefix)]
    their_prefixes = tuple(class_column(other, "") for other in longer_targets)
    taken = {*as_list(cfg.id_col), *longer_targets}

    names = []
    for column in frame.columns:
        if column not in numeric or column in taken or not str(column).startswith(prefix):
            continue
        if not column.startswith(their_prefixes):
            names.append(column.removeprefix(prefix))
    return names


def _classes_among(
    named: list[str], recorded: list[str], frame: pd.DataFrame, target: str, cfg: Config, true_labels: TrueLabels | None
) -> list[str]:
    """Where no label is known, as for a stream or another model's file, the names are all there is to go by."""
    if set(named) <= set(recorded):
        return recorded
    labels = {*recorded, *listed_classes(cfg, target)}
    if true_labels:
        labels.update(as_classes(true_labels(target), named))
    classes = [name for name in named if name in labels]
    if not classes:
        return recorded or named
    if len(classes) == len(named):
        return list(dict.fromkeys([*recorded, *classes]))

    # A class that no row has gets a column too.
    if not recorded and class_numbers(classes) is not None:
        classes = [name for name in named if name in labels or class_numbers([name]) is not None]
    if _sum_to_one(frame, target, named) and not _sum_to_one(frame, target, classes):
        classes = named
    return list(dict.fromkeys([*recorded, *classes]))


def _sum_to_one(frame: pd.DataFrame, target: str, classes: list[str]) -> bool:
    columns = [class_column(target, name) for name in classes]
    return np.allclose(frame.head(_ROWS_SUMMED)[columns].to_numpy(float).sum(axis=1), 1, atol=1e-5)


def _holds_labels(column: pd.Series, cfg: Config, recorded: Roles, true_labels: TrueLabels | None) -> bool:
    targets = as_list(cfg.target_cols)
    metric = find_metric(cfg.metric)
    is_scored_as_labels = bool(metric and metric.wants == "labels" and column.name in targets)
    if is_float_dtype(column):
        return is_scored_as_labels and bool((column % 1 == 0).all())
    if is_numeric_dtype(column):  # whole numbers, or true and false
        return not metric or metric.wants not in ("numbers", "probabilities")
    if infer_dtype(column) not in ("string", "categorical"):
        return False
    if is_scored_as_labels or column.name in recorded.hard_labels:
        return True

    cells = set(map(str, column.unique()))
    for target in targets:
        labels = set(listed_classes(cfg, target))
        if true_labels:
            labels.update(true_labels(target))
        if labels and cells <= set(as_classes(labels, list(cells))):
            return True
    return False
