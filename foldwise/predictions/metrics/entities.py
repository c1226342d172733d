"""Entities in a document: from a tag for each word to spans, and their F1 as the CoNLL shared tasks score it."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.classes import label_text, listed_classes

OUTSIDE = "O"
_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}  # BILOU is IOBES under other letters
_ITEM = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|-?\d++"""
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})[,\s]*+)*+\]")  # as JSON, Python or NumPy writes one; the last has no commas


class Span(NamedTuple):
    type: str
    start: int
    end: int  # the word after its last


def split_words(cell: Any) -> list[str]:
    """A cell's words or tags: from a list, from a list as a CSV file holds it, or from text with spaces between."""
    if isinstance(cell, str):
        return _words_of_text(cell)
    if isinstance(cell, list | tuple | np.ndarray):
        return [label_text(word) for word in cell]
    if pd.isna(cell):
        return []
    return [label_text(cell)]


def _words_of_text(text: str) -> list[str]:
    if not _LIST.fullmatch(text) or re.fullmatch(r"\[ [\d ]* \]", text):  # the words of "[ 12 ]"
        return text.split()
    with suppress(ValueError):
        return [label_text(word) for word in json.loads(text)]
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return [label_text(ast.literal_eval(item)) for item in re.findall(_ITEM, text)]
    return text.split()


def read_tags(cfg: Config, cell: Any, target: str) -> list[str]:
    """A cell's tags. Numbers stand for places in the config's `classes`, as in Hugging Face's data sets."""
    tags = split_words(cell)
    if not any(tag.isdecimal() for tag in tags):
        return tags
    names = {str(place): name for place, name in enumerate(listed_classes(cfg, target))}
    unnamed = set(tags) - set(names)
    if unnamed:
        raise UsageError(f"{target} holds the tags {first_few(sorted(unnamed))}. List the tags' names in classes.")
    return [names[tag] for tag in tags]


def entity_spans(tags: Iterable[str]) -> list[Span]:
    """The entities in BIO or IOBES tags. As in conlleval, an I- tag that continues nothing begins an entity."""
    spans: list[Span] = []
    open_type = None
    for word, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_type = None
            continue
        prefix, kind = _prefix_and_type(str(tag))
        if kind == open_type and prefix in ("I", "E"):
            spans[-1] = spans[-1]._replace(end=word + 1)
        else:
            spans.append(Span(kind, word, word + 1))
        open_type = kind
        if prefix in ("E", "S"):
            open_type = None
    return spans


def _prefix_and_type(tag: str) -> tuple[str, str]:
    """A bare type, such as PER, is inside an entity. A bare prefix has no type."""
    prefix, _, kind = tag.partition("-")
    if prefix in _PREFIXES:
        return _PREFIXES[prefix], kind
    return "I", tag


def predicted_tags(cfg: Config, predictions: pd.DataFrame, target: str) -> Iterator[list[str]]:
    """Each row's tags. The target's column holds them, or words x tags with their names in `{target}_classes`.

    A word gets its likeliest tag. With `cfg.threshold`, it is in an entity where the probability of that is higher.
    """
    for row, cell in enumerate(predictions[target]):
        if getattr(cell, "ndim", 0) != 2:
            yield read_tags(cfg, cell, target)
            continue
        if f"{target}_classes" in predictions:
            classes = split_words(predictions[f"{target}_classes"].iloc[row])
        else:
            classes = listed_classes(cfg, target)
        if len(classes) != cell.shape[1]:
            raise UsageError(
                f"{target} has {cell.shape[1]} probabilities for each word, and {len(classes)} names for them. "
                f"Give the names in a column {target}_classes, or in the config's classes."
            )
        if not np.isfinite(cell).all():
            raise UsageError(f"The probabilities in {target} are NaN or infinite.")
        yield _likeliest_tags(cell, classes, getattr(cfg, "threshold", None))


def _likeliest_tags(probabilities: np.ndarray, classes: list[str], threshold: float | None) -> list[str]:
    if threshold is not None and OUTSIDE in classes:
        outside = classes.index(OUTSIDE)
        probabilities = probabilities.astype(float)
        is_entity = 1 - probabilities[:, outside] > threshold
        probabilities[:, outside] = np.where(is_entity, -np.inf, np.inf)
    return [classes[place] for place in probabilities.argmax(axis=1)]


def f1_counts(true_tags: Sequence[str], tags: Sequence[str]) -> tuple[int, int]:
    """Twice the entities with the right type and both ends right, and the true and predicted ones together."""
    true, predicted = set(entity_spans(true_tags)), set(entity_spans(tags))
    return 2 * len(true & predicted), len(true) + len(predicted)
