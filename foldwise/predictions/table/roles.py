"""Which columns of a postprocess's table hold the probabilities of classes, and which hold hard labels.

A run settles this once, while it has the true labels at hand. The record then travels with the table: beside it on
disk, and in the `attrs` of the DataFrame that plug-ins get.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_bool_dtype, is_float_dtype, is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.console import warn
from foldwise.core.errors import UsageError
from foldwise.predictions.classes import (
    as_classes,
    class_column,
    class_numbers,
    in_natural_order,
    label_text,
    listed_classes,
    named_positive,
    positive_last,
)
from foldwise.predictions.metrics import find_metric

TrueLabels = Callable[[str], Collection[str]]  # of a target, as the tables spell them

_ATTRIBUTE = "foldwise"
_ROWS_SUMMED = 1000
_FEW_LABELS = 20  # a target with more, whose predictions are not all among them, is an amount
_BETWEEN_LABELS = re.compile(r"[\s,;|]+")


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
            hard_labels[str(name)] = recorded.hard_labels.get(name) or _order_of_labels(frame[name], cfg)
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
        cells = true_labels(target)
        words = {word for cell in cells for word in _BETWEEN_LABELS.split(cell)}  # a row may have several
        labels.update(as_classes({*cells, *words}, named))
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
    if is_numeric_dtype(column):
        return is_scored_as_labels or _are_whole_labels(column, cfg, true_labels)
    if infer_dtype(column) not in ("string", "categorical"):
        return False
    if is_scored_as_labels or column.name in recorded.hard_labels:
        return True
    return any(_are_among(column, _known_labels(cfg, target, true_labels)) for target in targets)


def _are_whole_labels(column: pd.Series, cfg: Config, true_labels: TrueLabels | None) -> bool:
    """Of whole numbers, or true and false. They are, but for a target that is plainly an amount or a probability."""
    target = str(column.name)
    if target not in as_list(cfg.target_cols):
        return True
    metric = find_metric(cfg.metric)
    if metric and metric.wants in ("numbers", "probabilities"):
        return False
    labels = _known_labels(cfg, target, true_labels)
    if is_bool_dtype(column) or not labels or class_numbers(list(labels)) is None:
        return True
    return _are_among(column, labels) or len(labels) <= _FEW_LABELS


def _known_labels(cfg: Config, target: str, true_labels: TrueLabels | None) -> set[str]:
    labels = set(listed_classes(cfg, target))
    if true_labels:
        labels.update(true_labels(target))
    return labels


def _are_among(column: pd.Series, labels: Collection[str]) -> bool:
    cells = {label_text(cell) for cell in column.dropna().unique()}
    return bool(labels) and cells <= set(as_classes(labels, list(cells)))


def _order_of_labels(column: pd.Series, cfg: Config) -> list[str]:
    """That of `classes`, also in a column of another name than the target's."""
    for target in (str(column.name), *as_list(cfg.target_cols)[:1]):
        listed = listed_classes(cfg, target)
        if listed and (target == column.name or _are_among(column, listed)):
            return listed
    return []


def in_sorted_order(roles: Roles, cfg: Config, listed_first: bool) -> Roles:
    """For a table whose columns' order tells nothing. Two classes come as `classes` lists them, or else sorted."""
    classes = dict(roles.classes)
    for target, names in roles.classes.items():
        listed = as_classes(listed_classes(cfg, target), names)
        if len(names) == 2 and listed_first and sorted(listed) == sorted(names):
            classes[target] = positive_last(cfg, listed)
        elif len(names) == 2:
            classes[target] = positive_last(cfg, in_natural_order(names))
    return Roles(classes, roles.hard_labels)


def as_in_format_1(roles: Roles, cfg: Config) -> Roles:
    """What 0.1.0 scored stays as it was: the later of two sorted classes is positive, and amounts are averaged."""
    metric = find_metric(cfg.metric)
    hard_labels = {}
    if metric and metric.wants == "labels":
        hard_labels = {name: order for name, order in roles.hard_labels.items() if name in as_list(cfg.target_cols)}
    return in_sorted_order(Roles(roles.classes, hard_labels), cfg, listed_first=False)


def warn_of_format_1_order(roles: Roles, cfg: Config, where: object) -> None:
    """Nothing tells whether 0.1.0's choice was the one that was meant."""
    metric = find_metric(cfg.metric)
    if metric and metric.wants == "labels":
        return
    for target, listed in in_sorted_order(roles, cfg, listed_first=True).classes.items():
        if listed != roles.classes[target]:
            warn(
                f"{where} was made by 0.1.0, and submits the probability of {listed[0]}, though classes has "
                f"{listed[1]} second. Set positive_class to the one that you mean."
            )
