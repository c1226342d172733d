"""From a teacher's predictions of a class or a number to the cells of a training table."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.classes import as_classes, class_column, label_text
from foldwise.predictions.table import Predictions


@dataclass
class Labels:
    """One target's columns."""

    added: dict[str, Any]  # for the unlabelled rows
    confidence: np.ndarray | float = 1.0  # in each of those
    known: dict[str, Any] = field(default_factory=dict)  # those that change for the labelled rows
    are_classes: bool = False  # and so to be spelled as the table spells them


def scalar_labels(target: str, labelled: pd.DataFrame, predictions: Predictions, hard: bool) -> Labels:
    is_label = target in predictions.roles.hard_labels and target not in predictions.classes
    if is_label or not predictions.has_numbers_for(target):
        return _given_labels(target, labelled[target], predictions, hard)
    values = predictions.numbers(predictions.columns_of(target))
    refuse_unusable(target, predictions.ids[~np.isfinite(values).all(axis=1)])
    if target in predictions.classes:
        return _class_labels(target, labelled, values, predictions.classes[target], hard)
    return _numeric_labels(target, labelled[target], values[:, 0], hard)


def refuse_unusable(target: str, ids: pd.Series) -> None:
    if len(ids):
        raise UsageError(f"{target} is predicted as NaN or infinite, or not at all, for {first_few(ids)}.")


def no_confidence(target: str, predicted_as: str) -> UsageError:
    return UsageError(f"--confidence needs probabilities, and {target} is predicted as {predicted_as}. Leave it out.")


def _given_labels(target: str, truth: pd.Series, predictions: Predictions, hard: bool) -> Labels:
    """Hard labels, or any text."""
    if hard:
        raise no_confidence(target, "a label")
    predicted = predictions.frame[target]
    refuse_unusable(target, predictions.ids[predicted.isna()])
    labels = predicted.unique()
    chosen = _as_in_the_table(truth, [label_text(label) for label in labels], labels)
    return Labels({target: predicted.astype(object).map(dict(zip(labels, chosen, strict=True)))}, are_classes=True)


def _as_in_the_table(truth: pd.Series, classes: list[str], otherwise: Any) -> list[Any]:
    """The table's cell for each class, and that of `otherwise` for one that it lacks."""
    cells = truth.dropna().unique()
    by_class = dict(zip(as_classes(cells, classes), cells, strict=True))
    return [by_class.get(name, other) for name, other in zip(classes, otherwise, strict=True)]


def _class_labels(
    target: str, labelled: pd.DataFrame, probabilities: np.ndarray, classes: list[str], hard: bool
) -> Labels:
    """The likeliest class, and a column for each class's probability."""
    truth = labelled[target]
    true_classes = pd.Series(as_classes(truth, classes), truth.index)
    cells = _as_in_the_table(truth, classes, classes)
    likeliest = probabilities.argmax(axis=1)
    labels = Labels({target: [cells[place] for place in likeliest]}, probabilities.max(axis=1), are_classes=True)

    for place, name in enumerate(classes):
        column = class_column(target, name)
        if not hard:
            labels.added[column] = probabilities[:, place]
        elif column in labelled:  # an earlier round's
            labels.added[column] = (likeliest == place).astype(float)
        else:
            continue
        labels.known[column] = (true_classes == name).astype(float).where(truth.notna())
    return labels


def _numeric_labels(target: str, truth: pd.Series, values: np.ndarray, hard: bool) -> Labels:
    is_boolean = pd.api.types.infer_dtype(truth) == "boolean"
    if not hard:
        if is_boolean:
            truth = truth.astype(float)
        return Labels({target: values}, known={target: truth})

    are_probabilities = ((values >= 0) & (values <= 1)).all()
    if not are_probabilities or not truth.dropna().isin([0, 1]).all():
        raise no_confidence(target, "an amount")
    chosen = values >= 0.5
    if not is_boolean:
        chosen = chosen.astype(int)
    return Labels({target: chosen}, np.maximum(values, 1 - values), are_classes=is_boolean)
