"""One target's true values beside their predictions, which is what a stock metric scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.predictions.classes import (
    as_classes,
    class_numbers,
    label_text,
    listed_classes,
    named_positive,
    positive_last,
)
from foldwise.predictions.metrics.grades import ANY_WHOLE_NUMBER, nearest_labels, range_of

if TYPE_CHECKING:
    from foldwise.predictions.table import Predictions

_SUM_TOLERANCE = 0.02  # soft labels are often rounded, as 0.33, 0.33, 0.33


@dataclass(frozen=True)
class TargetValues:
    """Of the rows whose truth is known.

    With `classes`, `truth` holds places among them and `predicted` a probability for each. Classes that only the
    truth has get probability 0. Of `one_hot` values, `truth` is a probability for each class too.
    """

    truth: np.ndarray
    predicted: np.ndarray
    classes: list[str] | None = None
    grades: np.ndarray | None = None  # each class's value or place in the order. None if that is not known.
    label_range: Sequence[float] | None = None  # of a number; that of these rows if None
    positive: float | None = None  # the number that the config names as its positive class

    @classmethod
    def of(
        cls, predictions: "Predictions", rows: pd.DataFrame, target: str, cfg: Config | None = None
    ) -> "TargetValues":
        """`predictions` and `rows` stand side by side."""
        cfg = cfg or Config()
        columns = columns_to_score(predictions, rows, target)
        if target in predictions.array_columns:
            raise UsageError(f"{target} holds an array in each row, which only dice, iou and entity_f1 can score.")
        known = rows[target].notna().to_numpy()
        truth = rows[target][known]

        if target in predictions.classes:
            return cls._of_classes(cfg, truth, predictions.numbers(columns)[known], predictions.classes[target])
        predicted = predictions.frame[target][known]
        if not is_numeric_dtype(predicted):
            return cls._of_spelled_labels(cfg, truth, predicted)
        truth = truth.infer_objects()
        if len(truth) and not is_numeric_dtype(truth):
            raise UsageError(f"{target} holds classes such as {truth.iloc[0]!r}, so it needs columns {target}_<class>.")
        return cls._of_numbers(cfg, truth, predicted)

    @classmethod
    def one_hot(cls, predictions: "Predictions", rows: pd.DataFrame, targets: list[str]) -> "TargetValues | None":
        """Target columns that sum to 1 in every row, as the classes of one target. None for any others."""
        if not are_one_hot(rows, targets) or not all(is_numeric_dtype(predictions.frame.get(name)) for name in targets):
            return None
        truth = rows[targets].to_numpy(float, na_value=np.nan)
        known = ~np.isnan(truth).all(axis=1)
        return cls(truth[known], predictions.numbers(targets)[known], targets)

    @classmethod
    def _of_numbers(cls, cfg: Config, truth: pd.Series, predicted: pd.Series) -> "TargetValues":
        values = cls(truth.to_numpy(float), predicted.to_numpy(float))
        label_range: Sequence[float] | None = (cfg.label_range or {}).get(str(truth.name))
        if not is_float_dtype(predicted):  # whole numbers are submitted as they are
            label_range = ANY_WHOLE_NUMBER
        values = replace(values, label_range=label_range)
        if cfg.positive_class is not None:
            labels = {label_text(label): label for label in np.unique(values.truth)}
            values = replace(values, positive=labels.get(named_positive(cfg, list(labels)) or ""))
        return values

    @classmethod
    def _of_classes(cls, cfg: Config, truth: pd.Series, probabilities: np.ndarray, named: list[str]) -> "TargetValues":
        codes, true_classes = _true_classes(truth, named)
        classes = list(dict.fromkeys([*named, *true_classes]))
        grades = _grades(classes, listed_classes(cfg, str(truth.name)), named)
        places = pd.Index(classes).get_indexer(true_classes)
        return cls(places[codes], probabilities, classes, grades).with_predicted(probabilities)

    @classmethod
    def _of_spelled_labels(cls, cfg: Config, truth: pd.Series, predicted: pd.Series) -> "TargetValues":
        """No column gives their classes an order, so it is the config's, or else the sorted one."""
        listed = listed_classes(cfg, str(truth.name))
        labels = as_classes(predicted, listed)
        named = list(dict.fromkeys(labels))
        codes, true_classes = _true_classes(truth, named)
        classes = list(dict.fromkeys([*listed, *_in_sorted_order([*named, *true_classes])]))
        classes = positive_last(cfg, classes)
        chosen = np.zeros((len(labels), len(classes)))
        chosen[np.arange(len(labels)), pd.Index(classes).get_indexer(labels)] = 1
        places = pd.Index(classes).get_indexer(true_classes)
        return cls(places[codes], chosen, classes, _grades(classes, listed, classes[:2]))

    def with_predicted(self, predicted: np.ndarray) -> "TargetValues":
        """Other numbers, or other probabilities of just the predicted classes."""
        if self.classes and len(self.classes) > predicted.shape[1]:
            predicted = np.pad(predicted, ((0, 0), (0, len(self.classes) - predicted.shape[1])))
        return replace(self, predicted=predicted)

    def labels(self) -> np.ndarray:
        """The predictions in the truth's terms: the likeliest class, or the nearest label in its range."""
        if self.classes:
            return self.predicted.argmax(axis=1)
        if self.label_range:
            return nearest_labels(self.predicted, self.label_range)
        if np.isin(self.truth, (0, 1)).all() and self.predicted.max() < 1.5:
            return nearest_labels(self.predicted, [0, 1])  # also where the rows at hand have only one of the two
        return nearest_labels(self.predicted, range_of(self.truth))

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Truth and prediction as numbers. For classes that are numbers, the prediction is the expected value."""
        if not self.classes:
            return self.truth, self.predicted
        numbers = class_numbers(self.classes)
        if numbers is None:
            raise UsageError(f"This metric needs numbers, but the classes are {first_few(self.classes)}.")
        return numbers[self.truth], self.predicted @ numbers


def are_one_hot(rows: pd.DataFrame, targets: list[str]) -> bool:
    """Whether they sum to 1 in every labelled row."""
    if len(targets) < 2 or not all(is_numeric_dtype(rows.get(name)) for name in targets):
        return False
    truth = rows[targets].dropna(how="all").to_numpy(float, na_value=np.nan)
    return len(truth) > 0 and not (truth < 0).any() and np.allclose(truth.sum(axis=1), 1, atol=_SUM_TOLERANCE)


def columns_to_score(predictions: "Predictions", rows: pd.DataFrame, target: str) -> list[str]:
    if target not in rows:
        raise UsageError(f"The table has no column {target}.{did_you_mean(target, rows.columns)}")
    columns = predictions.columns_of(target)
    if not columns:
        present = first_few(predictions.frame)
        raise UsageError(f"The predictions have no column {target} or {target}_<class>: {present}.")
    return columns


def require_shared_classes(target: str, true_classes: Sequence[str], predicted: Sequence[str]) -> None:
    if len(true_classes) > 1 and len(predicted) > 1 and set(true_classes).isdisjoint(predicted):
        raise UsageError(
            f"{target} holds {first_few(true_classes)}, but the predicted classes are {first_few(predicted)}."
        )


def _true_classes(truth: pd.Series, predicted_classes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's place among the true classes, and those as the predictions spell them."""
    codes, labels = pd.factorize(truth)
    true_classes = as_classes(labels, predicted_classes)
    require_shared_classes(str(truth.name), true_classes, predicted_classes)
    return codes, true_classes


def _in_sorted_order(classes: list[str]) -> list[str]:
    numbers = class_numbers(classes)
    if numbers is None:
        return sorted(classes)
    return [classes[place] for place in numbers.argsort(kind="stable")]


def _grades(classes: list[str], *orders: list[str]) -> np.ndarray | None:
    """Numbers are their own grades. Words take their places in the first order that has them all."""
    numbers = class_numbers(classes)
    if numbers is not None:
        return numbers
    for order in orders:
        places = pd.Index(order).unique().get_indexer(classes)
        if (places >= 0).all():
            return places.astype(float)
    return None
