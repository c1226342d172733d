"""A document's true and predicted entities, as text."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.predictions.metrics.entities import Span, split_words
from foldwise.workflow.report.values import text

_CONTEXT = 10  # words on each side of a mistake
_MOST_WORDS = 120
_LONGEST_WORD = 40
_MOST_TYPES = 20


def count_by_type(documents: Iterable[tuple[set[Span], set[Span]]]) -> dict[str, Any]:
    """Of each document's true and predicted entities, for the types with the most mistakes."""
    counts: dict[str, Counter[str]] = {"found": Counter(), "missed": Counter(), "spurious": Counter()}
    for true, predicted in documents:
        counts["found"].update(span.type for span in true & predicted)
        counts["missed"].update(span.type for span in true - predicted)
        counts["spurious"].update(span.type for span in predicted - true)
    mistakes = counts["missed"] + counts["spurious"]
    types = sorted({*mistakes, *counts["found"]}, key=lambda name: (-mistakes[name], name))[:_MOST_TYPES]
    by_outcome = {outcome: [counter[name] for name in types] for outcome, counter in counts.items()}
    return {"names": [text(name) for name in types], "counts": by_outcome}


def words_of(cfg: Config, row: pd.Series, count: int) -> list[str]:
    """From `words_col`, or else the first column with a word for each tag. Without one, the words' numbers."""
    others = row.drop([*as_list(cfg.target_cols), *as_list(cfg.id_col)], errors="ignore")
    for cell in [row.get(getattr(cfg, "words_col", None)), *others]:
        words = split_words(cell)
        if len(words) == count and not all(word.isdecimal() for word in words):
            return words
    return [str(place) for place in range(count)]


def describe_document(words: list[str], true: set[Span], predicted: set[Span]) -> dict[str, Any]:
    """The passages around its first mistakes, once with the true entities and once with the predicted ones."""
    near_mistakes: set[int] = set()
    for span in true ^ predicted:
        near_mistakes.update(range(max(0, span.start - _CONTEXT), min(len(words), span.end + _CONTEXT)))
    shown = set(sorted(near_mistakes)[:_MOST_WORDS])
    if len(words) <= _MOST_WORDS / 2:
        shown = set(range(len(words)))
    return {
        "true": _pieces(words, shown, true, predicted, "missed"),
        "predicted": _pieces(words, shown, predicted, true, "spurious"),
    }


def _pieces(words: list[str], shown: set[int], spans: set[Span], others: set[Span], mistake: str) -> list[list[str]]:
    """Each is some words, and for an entity also its type and outcome."""
    span_at = {place: span for span in spans for place in range(span.start, span.end) if place in shown}
    pieces = []
    for (is_shown, span), places in groupby(range(len(words)), lambda place: (place in shown, span_at.get(place))):
        if not is_shown:
            pieces.append(["…"])
            continue
        piece = [" ".join(text(words[place], _LONGEST_WORD) for place in places)]
        if span:
            piece += [text(span.type, _LONGEST_WORD), "found" if span in others else mistake]
        pieces.append(piece)
    return pieces
