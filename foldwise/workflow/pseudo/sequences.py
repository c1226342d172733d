"""Tags and lists of numbers as labels, written as the training table writes its own."""

import json
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.arrays import as_cells
from foldwise.predictions.classes import listed_classes
from foldwise.predictions.metrics.entities import predicted_tags, split_words
from foldwise.predictions.table import Predictions
from foldwise.workflow.pseudo.labels import Labels, no_confidence, refuse_unusable
from foldwise.workflow.target_kinds import filled_cells, is_list


def tag_labels(cfg: Config, target: str, truth: pd.Series, predictions: Predictions, hard: bool) -> Labels:
    """The tags that are scored. A document is as sure as its least sure word."""
    require_finite(target, predictions)
    example = _example(truth)
    listed = listed_classes(cfg, target)
    are_numbered = all(tag.isdecimal() for tag in split_words(example))
    cells = []
    confidence = np.ones(len(predictions))
    for row, tags in enumerate(predicted_tags(cfg, predictions.frame, target)):
        if hard:
            confidence[row] = _least_probability(cfg, target, predictions, row, tags)
        if are_numbered:
            cells.append(_written_like(example, _numbers_of(tags, listed, target)))
        else:
            cells.append(_written_like(example, tags))
    return Labels({target: as_cells(cells)}, confidence)


def list_labels(target: str, truth: pd.Series, predictions: Predictions, hard: bool) -> Labels:
    """The predicted arrays themselves, which must be what the table's lists are."""
    if hard:
        raise no_confidence(target, "a list of amounts")
    require_finite(target, predictions)
    example = _example(truth)
    words = split_words(example)
    arrays = predictions.frame[target]
    are_numbers = pd.to_numeric(pd.Series(words), errors="coerce").notna().all()
    if any(array.ndim != 1 or (array.dtype.kind in "US") == are_numbers for array in arrays):
        raise UsageError(
            f"No label can be made of {target}: the table has a list such as {first_few(words, 3)}, and the "
            f"predictions arrays of the shape {arrays.iloc[0].shape}. If these are tags, name them in classes."
        )
    return Labels({target: as_cells([_written_like(example, array.tolist()) for array in arrays])})


def require_finite(target: str, predictions: Predictions) -> None:
    is_unusable = [cell is None or _has_gaps(cell) for cell in predictions.frame[target]]
    refuse_unusable(target, predictions.ids[is_unusable])


def _has_gaps(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype.kind == "f" and not np.isfinite(cell).all()


def _example(truth: pd.Series) -> Any:
    for cell in filled_cells(truth):
        if split_words(cell):
            return cell
    raise UsageError(f"train_df has no label in {truth.name} to show how one is written.")


def _least_probability(cfg: Config, target: str, predictions: Predictions, row: int, tags: list[str]) -> float:
    probabilities = predictions.frame[target].iloc[row]
    if getattr(probabilities, "ndim", 0) != 2:
        raise no_confidence(target, "tags")
    if probabilities.min(initial=0) < 0 or probabilities.max(initial=0) > 1:
        raise no_confidence(target, "numbers outside 0 to 1")
    classes = listed_classes(cfg, target)
    if f"{target}_classes" in predictions.frame:
        classes = split_words(predictions.frame[f"{target}_classes"].iloc[row])
    places = np.array([classes.index(tag) for tag in tags], int)
    return float(probabilities[np.arange(len(tags)), places].min(initial=1))


def _numbers_of(tags: list[str], listed: list[str], target: str) -> list[int]:
    unlisted = set(tags) - set(listed)
    if unlisted:
        raise UsageError(f"train_df numbers the tags of {target}, and classes lacks {first_few(sorted(unlisted))}.")
    return [listed.index(tag) for tag in tags]


def _written_like(example: Any, values: list[Any]) -> Any:
    if not isinstance(example, str):
        return values
    if not is_list(example):
        return " ".join(map(str, values))
    if example.startswith("['"):  # as pandas writes a list to a CSV file
        return str(values)
    return json.dumps(values, ensure_ascii=False)
