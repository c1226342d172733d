"""The stock metrics on masks and on entities."""

import math
import random
import re

import numpy as np
import pandas as pd
import pytest

import foldwise as fw
from foldwise.predictions.direction import known_mode
from foldwise.predictions.judge import StockJudge
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.scoring import row_scores
from foldwise.predictions.table import Predictions


def scored(metric, truth, predicted, **options):
    """The config, the predictions in another order, and the table."""
    cfg = fw.Config(metric=metric, id_col="id", target_cols=["y"], **options)
    df = pd.DataFrame({"id": range(len(truth)), "y": truth})
    return cfg, df.assign(y=fw.array_column(cfg, predicted))[::-1], df


def score(*given, **options):
    return fw.stock_metric(*scored(*given, **options))["score"]


MASKS = ["1 2", None, "1 1"], [np.array([[0.9, 0.0], [0.4, 0.0]]), np.zeros((3, 3)), np.ones((2, 2))]


def test_dice_and_iou_are_means_over_the_rows_in_which_an_empty_mask_counts():
    scores = fw.stock_metric(*scored("dice", *MASKS, extra_metrics=["iou"]))
    assert scores["score"] == pytest.approx((2 / 3 + 1 + 2 / 5) / 3)
    assert scores["iou"] == pytest.approx((1 / 2 + 1 + 1 / 4) / 3)
    assert score("dice", *MASKS, threshold=0.3) == pytest.approx((1 + 1 + 2 / 5) / 3)
    assert known_mode(fw.Config(metric="rmse", extra_metrics=["iou"]), "iou") == "max"


def test_each_rows_score_adds_up_to_the_metric_and_the_quick_judge_stands_back():
    cfg, frame, df = scored("dice", *MASKS)
    predictions = Predictions.from_frame(frame[::-1], cfg)
    scores = row_scores(cfg, find_metric("dice"), predictions, df, "y")
    assert scores.by_row == pytest.approx([2 / 3, 1, 2 / 5])
    assert StockJudge.matching(cfg, predictions, df, scores.score) is None


def test_a_metric_and_predictions_of_different_kinds_are_refused():
    with pytest.raises(fw.UsageError, match="only dice, iou and entity_f1"):
        score("accuracy", *MASKS)
    cfg, frame, df = scored("dice", *MASKS)
    with pytest.raises(fw.UsageError, match="dice needs an array in each row of y"):
        fw.stock_metric(cfg, frame.assign(y=0.5), df)


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-a I-a O B-a B-a", [("a", 0, 2), ("a", 3, 4), ("a", 4, 5)]),
        ("I-a I-a I-b O I-b", [("a", 0, 2), ("b", 2, 3), ("b", 4, 5)]),
        ("B-a E-a E-a S-a I-a", [("a", 0, 2), ("a", 2, 3), ("a", 3, 4), ("a", 4, 5)]),
        ("U-a B-a L-a I-a", [("a", 0, 1), ("a", 1, 3), ("a", 3, 4)]),
        ("B-creative-work I-creative-work PER PER", [("creative-work", 0, 2), ("PER", 2, 4)]),
        ("B I B O", [("", 0, 2), ("", 2, 3)]),
        ("", []),
    ],
)
def test_spans(tags, spans):
    assert fw.entity_spans(tags.split()) == spans


def test_entity_f1_counts_the_entities_of_all_documents_together():
    """Against regular expressions, on a letter for each tag."""
    tag_of = {"o": "O", "A": "B-a", "a": "I-a", "B": "B-b", "b": "I-b"}
    rng = random.Random(0)
    truth = ["".join(rng.choices("oooAaBb", k=rng.randint(1, 30))) for _ in range(100)]
    guessed = ["".join(rng.choice([letter * 5, "oAaBb"])[rng.randrange(5)] for letter in row) for row in truth]
    true, found = (
        {
            (row, hit[0][0].lower(), hit.span())
            for row, text in enumerate(texts)
            for hit in re.finditer("[Aa]a*|[Bb]b*", text)
        }
        for texts in (truth, guessed)
    )
    precision, recall = len(true & found) / len(found), len(true & found) / len(true)
    expected = pytest.approx(2 * precision * recall / (precision + recall))

    cells = [[tag_of[letter] for letter in row] for row in truth]
    assert score("entity_f1", cells, [[tag_of[letter] for letter in row] for row in guessed]) == expected
    probabilities = [np.eye(5)[["oAaBb".index(letter) for letter in row]] for row in guessed]
    for spell in (" ".join, str, lambda tags: [list(tag_of.values()).index(tag) for tag in tags]):
        assert score("entity_f1", list(map(spell, cells)), probabilities, classes=list(tag_of.values())) == expected


def test_a_threshold_trades_precision_for_recall():
    data = ["B-a O"], [np.array([[0.6, 0.3, 0.1], [0.8, 0.2, 0.0]])]
    scores = [score("entity_f1", *data, classes=["O", "B-a", "I-a"], threshold=cut) for cut in (None, 0.3, 0.1)]
    assert scores == [0, 1, 2 / 3]


def test_documents_without_tags_stay_out_and_a_nan_spoils_the_score():
    assert score("entity_f1", ["B-a", None], [["B-a"], ["B-a"]]) == 1
    assert math.isnan(score("entity_f1", ["B-a"], [[[np.nan, 1]]], classes=["O", "B-a"]))


@pytest.mark.parametrize(
    ("truth", "predicted", "words"),
    [
        ("B-a O", ["B-a"], "id 0 has 2 tags, but 1 are predicted"),
        ("B-a", [[0.5, 0.5]], "names in a column y_classes"),
        ("1 0", ["B-a", "O"], "names in classes"),
    ],
)
def test_what_entity_f1_cannot_score_is_refused(truth, predicted, words):
    with pytest.raises(fw.UsageError, match=words):
        score("entity_f1", [truth], [predicted])


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ('["new york", "\\/"]', ["new york", "/"]),
        ("['it', \"'s\"]", ["it", "'s"]),
        ("['B-a' 'O'\n 'O']", ["B-a", "O", "O"]),
        ("[0 1 0]", ["0", "1", "0"]),
        ("[ live ] at [home]", ["[", "live", "]", "at", "[home]"]),
        (" a\tb\n", ["a", "b"]),
        (np.nan, []),
        (2017, ["2017"]),
    ],
)
def test_words_from_lists_and_from_text(cell, words):
    assert fw.split_words(cell) == words
