"""Mean average precision at k, where a row may have several true labels."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from foldwise.core.errors import UsageError
from foldwise.predictions.classes import as_classes, label_text
from foldwise.predictions.metrics.entities import split_words
from foldwise.predictions.metrics.target_values import TargetValues, columns_to_score, require_shared_classes

if TYPE_CHECKING:
    from foldwise.predictions.table import Predictions

_NO_LABEL = -1  # fills a row that has fewer than others


def ranking_values(predictions: "Predictions", rows: pd.DataFrame, target: str) -> TargetValues:
    """`truth` has a row of labels' places. `predicted` has the classes' probabilities, or without them such a row."""
    columns = columns_to_score(predictions, rows, target)
    known = rows[target].notna().to_numpy()
    classes = predictions.classes.get(target)
    if classes:
        predicted = predictions.numbers(columns)[known]
        place_of = {name: place for place, name in enumerate(classes)}
    elif is_float_dtype(predictions.frame[target]):
        raise UsageError("map@k needs a probability column for each class, or labels with spaces between them.")
    else:
        place_of = {}
        predicted = _places(map(split_words, predictions.frame[target][known]), place_of)

    named = list(place_of)
    true_labels = [_labels_in(cell, place_of) for cell in rows[target][known]]
    spellings = list(dict.fromkeys(label for labels in true_labels for label in labels))
    class_of = dict(zip(spellings, as_classes(spellings, named), strict=True))
    require_shared_classes(target, list(class_of.values()), classes or [])
    truth = _places(([class_of[label] for label in labels] for labels in true_labels), place_of)
    return TargetValues(truth, predicted, classes)


def average_precisions(values: TargetValues, k: int) -> np.ndarray:
    """As Kaggle counts it: the precision at each hit, over the number of true labels or k, whichever is less."""
    ranked = values.predicted[:, :k]
    if values.classes:
        ranked = np.argsort(-values.predicted, axis=1, kind="stable")[:, :k]
    is_true = values.truth != _NO_LABEL
    hits = np.column_stack([((values.truth == guess[:, None]) & is_true).any(axis=1) for guess in ranked.T])
    precisions = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    return (precisions * hits).sum(axis=1) / is_true.sum(axis=1).clip(1, k)


def _labels_in(cell: Any, classes: dict[str, int]) -> list[str]:
    """A class may have a space in its name."""
    if np.isscalar(cell) and label_text(cell) in classes:
        return [label_text(cell)]
    return split_words(cell)


def _places(rows: Iterable[list[str]], place_of: dict[str, int]) -> np.ndarray:
    """A new label gets the next place in `place_of`. A label counts only where a row first has it."""
    rows = list(rows)
    places = np.full((len(rows), max([1, *map(len, rows)])), _NO_LABEL)
    for row, labels in enumerate(rows):
        seen = set()
        for position, label in enumerate(labels):
            if label not in seen:
                places[row, position] = place_of.setdefault(label, len(place_of))
            seen.add(label)
    return places
