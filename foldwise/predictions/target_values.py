"""One target's true values beside their predictions, which is what a stock metric scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.predictions.classes import class_numbers, label_text

if TYPE_CHECKING:
    from foldwise.predictions.table import Predictions


def round_half_up(values: Any) -> np.ndarray:
    return np.floor(np.asarray(values) + 0.5)


@dataclass(frozen=True)
class TargetValues:
    """Of the rows whose truth is known.

    With `classes`, `truth` holds places among them and `predicted` a probability for each. Classes that only the
    truth has come last, with probability 0.
    """

    truth: np.ndarray
    predicted: np.ndarray
    classes: list[str] | None = None

    @classmethod
    def of(cls, predictions: "Predictions", rows: pd.DataFrame, target: str) -> "TargetValues":
        """`predictions` and `rows` stand side by side."""
        if target not in rows:
            raise UsageError(f"The table has no column {target}.{did_you_mean(target, rows.columns)}")
        columns = predictions.columns_of(target)
        if not columns:
            present = first_few(predictions.frame)
            raise UsageError(f"The predictions have no column {target} or {target}_<class>: {present}.")
        known = rows[target].notna().to_numpy()
        truth = rows[target][known]

        if target in predictions.classes:
            return cls._of_classes(truth, predictions.numbers(columns)[known], predictions.classes[target])
        predicted = predictions.frame[target][known]
        if not is_numeric_dtype(predicted):  # labels, spelled out
            one_hot = pd.get_dummies(predicted.map(label_text))
            return cls._of_classes(truth, one_hot.to_numpy(float), list(one_hot.columns))
        truth = truth.infer_objects()
        if len(truth) and not is_numeric_dtype(truth):
            raise UsageError(f"{target} holds classes such as {truth.iloc[0]!r}, so it needs columns {target}_<class>.")
        return cls(truth.to_numpy(float), predicted.to_numpy(float))

    @classmethod
    def _of_classes(cls, truth: pd.Series, probabilities: np.ndarray, predicted_classes: list[str]) -> "TargetValues":
        codes, labels = pd.factorize(truth)
        true_classes = [label_text(label) for label in labels]
        if len(true_classes) > 1 and len(predicted_classes) > 1 and set(true_classes).isdisjoint(predicted_classes):
            raise UsageError(
                f"{truth.name} holds {first_few(true_classes)}, "
                f"but the predicted classes are {first_few(predicted_classes)}."
            )
        classes = list(dict.fromkeys([*predicted_classes, *true_classes]))
        places = pd.Index(classes).get_indexer(true_classes)
        return cls.padded(places[codes], probabilities, classes)

    @classmethod
    def padded(cls, truth: np.ndarray, probabilities: np.ndarray, classes: list[str]) -> "TargetValues":
        """From the probabilities of just the predicted classes."""
        never_predicted = len(classes) - probabilities.shape[1]
        if never_predicted:
            probabilities = np.pad(probabilities, ((0, 0), (0, never_predicted)))
        return cls(truth, probabilities, classes)

    def labels(self) -> np.ndarray:
        """The predictions in the truth's terms: the likeliest class, or the nearest whole number in its range."""
        if self.classes:
            return self.predicted.argmax(axis=1)
        rounded = round_half_up(self.predicted)
        if np.isin(self.truth, (0, 1)).all() and self.predicted.max() < 1.5:
            return rounded.clip(0, 1)  # also where the rows at hand have only one of the two
        return rounded.clip(self.truth.min(), self.truth.max())

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Truth and prediction as numbers. For classes that are numbers, the prediction is the expected value."""
        if not self.classes:
            return self.truth, self.predicted
        numbers = class_numbers(self.classes)
        if numbers is None:
            raise UsageError(f"This metric needs numbers, but the classes are {first_few(self.classes)}.")
        return numbers[self.truth], self.predicted @ numbers
