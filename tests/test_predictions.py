"""The `Predictions` type: its classes, the join by id, averages, and its files."""

import numpy as np
import pandas as pd
import pytest

from foldwise import Config, UsageError
from foldwise.predictions.table import Predictions

CFG = Config(id_col="id", target_cols=["y"])


def predictions(name="a", cfg=CFG, **columns):
    return Predictions.from_frame(pd.DataFrame(columns), cfg, name)


def test_classes_keep_their_order_and_belong_to_the_longest_target():
    cfg = Config(id_col="y_id", target_cols=["y", "y_2", "z"])
    columns = dict.fromkeys(["y_id", "y_b", "y_a", "y_2_cat", "y_2_dog", "z", "z_std"], (0.5,)) | {"y_note": ["text"]}
    found = predictions(cfg=cfg, **columns)
    assert found.classes == {"y": ["b", "a"], "y_2": ["cat", "dog"]}
    assert found.columns_of_all(cfg.target_cols) == ["y_b", "y_a", "y_2_cat", "y_2_dog", "z"]
    assert found.select(["y_2_dog", "z"]).classes == {"y_2": ["dog"]}


def test_an_average_joins_by_id_and_keeps_the_text_that_all_agree_on():
    one = predictions(id=[1, 2], y_a=[0.25, 1.0], y_b=[0.75, 0.0], same=["p", "q"], differs=["p", "q"])
    other = predictions(id=["2", "1"], y_b=[0.5, 0.25], y_a=[0.5, 0.75], same=["q", "p"], differs=["p", "q"])
    mean = Predictions.average([one, other])
    assert mean.frame.to_dict("list") == {"id": [1, 2], "y_a": [0.5, 0.75], "y_b": [0.5, 0.25], "same": ["p", "q"]}
    assert mean.classes == {"y": ["a", "b"]}


def test_each_fold_counts_alike_however_many_seeds_it_has():
    seeds = [predictions(id=[1], y=[value]) for value in (0.0, 2.0, 7.0)]
    assert Predictions.average_folds({0: seeds[:2], 1: seeds[2:]}).frame["y"].tolist() == [4]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"id": [1, 3], "y": 0.0}, "The ids of b do not line up with those of a: it lacks 2, and has 3"),
        ({"id": [1, 2, 3], "y": 0.0}, "it has 3"),
        ({"id": [1, 1], "y": 0.0}, "b holds these ids twice: 1"),
        ({"id": [1, 2], "z": 0.0}, "Only one of a and b has the columns y, z"),
    ],
)
def test_what_cannot_be_averaged_is_named(columns, words):
    with pytest.raises(UsageError, match=words):
        Predictions.average([predictions(id=[1, 2], y=0.0), predictions("b", **columns)])


def test_a_file_gives_back_ids_classes_numbers_and_text_under_any_table_encoding(tmp_path):
    saved = predictions(id=["007", "NA"], y_é=[0.1, 1 / 3], y_None=[0.9, np.pi], note=["é", ""])
    saved.save(tmp_path / "saved.csv")
    loaded = Predictions.load(tmp_path / "saved.csv", Config(id_col="id", target_cols="y", table_encoding="utf-16"))
    assert loaded.classes == {"y": ["é", "None"]}
    pd.testing.assert_frame_equal(loaded.frame, saved.frame, check_exact=True)
