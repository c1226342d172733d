"""Stock metrics against values worked out by hand or in a line of numpy, and submissions."""

import math

import numpy as np
import pandas as pd
import pytest

from foldwise import Config, UsageError, stock_metric, to_predictions
from foldwise.predictions.submission import make_submission

NAN = math.nan


def score(metric, truth, values, classes=None, **options):
    df = pd.DataFrame(truth if isinstance(truth, dict) else {"y": truth})
    cfg = Config(metric=metric, id_col="id", target_cols=list(df), **options)
    df["id"] = range(len(df))
    return stock_metric(cfg, to_predictions(cfg, df, np.array(values), classes)[::-1], df)


TRUTH, GUESS = np.array([1.0, 2, 4, 9]), np.array([2.0, 1, 4, 6])
BINARY = ([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.8])
THREE = (["b", "a", "c", "c"], [[0.2, 0.7, 0.1], [0.3, 0.6, 0.1], [0.1, 0.2, 0.7], [0.5, 0.3, 0.2]], "abc")


@pytest.mark.parametrize(
    ("metric", "data", "expected"),
    [
        ("mse", (TRUTH, GUESS), 11 / 4),
        ("rmse", (TRUTH, GUESS), (11 / 4) ** 0.5),
        ("mae", (TRUTH, GUESS), 5 / 4),
        ("rmsle", (TRUTH, GUESS), np.sqrt(np.mean((np.log1p(TRUTH) - np.log1p(GUESS)) ** 2))),
        ("r2", (TRUTH, GUESS), 1 - 11 / 38),
        ("pearson", (TRUTH, GUESS), np.corrcoef(TRUTH, GUESS)[0, 1]),
        ("spearman", (TRUTH, GUESS), 0.8),
        ("accuracy", BINARY, 0.5),
        ("f1", BINARY, 0.5),
        ("roc_auc", BINARY, 0.75),
        ("average_precision", BINARY, (1 + 2 / 3) / 2),
        ("log_loss", BINARY, -np.log([0.9, 0.4, 0.4, 0.8]).mean()),
        ("roc_auc", (["no", "no", "yes", "yes"], [[p, 1 - p] for p in BINARY[1]], ["yes", "no"]), 0.75),
        ("accuracy", THREE, 0.5),
        ("f1", THREE, (0 + 2 / 3 + 2 / 3) / 3),
        ("log_loss", THREE, -np.log([0.7, 0.3, 0.7, 0.2]).mean()),
        ("roc_auc", THREE, (2 / 3 + 1 + 1) / 3),
        ("map@2", THREE, (1 + 1 / 2 + 1 + 0) / 4),
        ("map@3", THREE, (1 + 1 / 2 + 1 + 1 / 3) / 4),
        ("accuracy", ([3, NAN, 10, 7], [[1, 0], [1, 0], [0, 1], [0, 1]], [3, 10]), 2 / 3),
        ("qwk", ([0, 1, 2, 2], [-0.7, 1.2, 1.4, 2.9]), 1 - (1 / 4) / (20 / 16)),
        ("qwk", ([2, 9, 10, 10], np.eye(3)[[1, 2, 2, 0]], [10, 2, 9]), 1 - (1 / 4) / (20 / 16)),
    ],
)
def test_stock_metrics(metric, data, expected):
    assert score(metric, *data)["score"] == pytest.approx(expected)


def test_several_targets_give_each_column_and_the_mean_with_gaps_masked():
    scores = score("mae", {"y": [1, NAN, 3], "y_2": [0, 0, NAN]}, [[2, 1], [50, 3], [3, 50]], extra_metrics=["mse"])
    assert scores == {"score": 1.25, "mae": 1.25, "mae_y": 0.5, "mae_y_2": 2, "mse": 2.75, "mse_y": 0.5, "mse_y_2": 5}


def test_a_column_without_a_score_stays_out_but_a_nan_prediction_spoils_it():
    truth = {"y": [0, 1], "z": [0, 0]}
    assert score("roc_auc", truth, [[0.1, 0.5], [0.9, 0.5]])["score"] == 1
    assert math.isnan(score("mae", truth, [[0.1, 0.5], [0.9, NAN]])["score"])


def test_classes_that_do_not_match_the_table_are_refused():
    with pytest.raises(UsageError, match="holds cat, dog, but the predicted classes are 0, 1"):
        score("accuracy", ["cat", "dog"], np.eye(2))


@pytest.fixture
def submit(tmp_path):
    def submit(sample, predictions, **options):
        (tmp_path / "sample.csv").write_text(sample)
        cfg = Config(id_col="id", target_cols=["y"], **options)
        frame = pd.DataFrame({"id": ["NA", "007"]} | predictions)
        return make_submission(cfg, frame, str(tmp_path / "sample.csv")).to_csv(index=False, lineterminator="|")

    return submit


CLASSES = {"y_a": [0.2, 0.5], "y_b": [0.7, 0.1], "y_c": [0.1, 0.4]}
TWO = {"y_0": [0.25, 0.875], "y_1": [0.75, 0.125]}


@pytest.mark.parametrize(
    ("cell", "predictions", "metric", "expected"),
    [
        ("0", {"y": [0.25, 1.5]}, "rmse", ("1.5", "0.25")),
        ("0", {"y": [0.25, 0.5]}, "accuracy", ("1", "0")),
        ("False", {"y": [0.25, 0.75]}, "f1", ("True", "False")),
        ("a", CLASSES, "accuracy", ("a", "b")),
        ("a", CLASSES, None, ("a", "b")),
        ("a b", CLASSES, "map@2", ("a c", "b a")),
        ("0", TWO, "roc_auc", ("0.125", "0.75")),
        ("0.5", TWO, None, ("0.125", "0.75")),
        ("0", TWO, None, ("0", "1")),
        ("", {"y": ["=1+1", ""]}, None, ("", "=1+1")),
    ],
)
def test_the_submission_has_the_samples_ids_and_the_metrics_form(submit, cell, predictions, metric, expected):
    written = submit(f"id,y\n007,{cell}\nNA,{cell}\n", predictions, metric=metric)
    assert written == "id,y|007,{}|NA,{}|".format(*expected)


def test_a_column_for_each_class_in_the_samples_order(submit):
    assert submit("c,id,a,b\n0,007,0,0\n0,NA,0,0\n", CLASSES) == "c,id,a,b|0.4,007,0.5,0.1|0.1,NA,0.2,0.7|"


@pytest.mark.parametrize(
    ("sample", "predictions", "words"),
    [
        ("id,y\n7,0\nNA,0\n", {"y": [1, 2]}, "lack these ids .*: 7"),
        ("id,y\nNA,0\nNA,0\n", {"y": [1, 2]}, "holds these ids twice: NA"),
        ("id,y\nNA,0\n", {"id": ["NA", "NA"], "y": [1, 2]}, "predictions hold these ids twice: NA"),
        ("id,y,z\nNA,0,0\n007,0,0\n", {"y": [1, 2]}, "the columns z, which the predictions"),
        ("id,y\nNA,0\n007,0\n", {"y": [1, NAN]}, "NaN or infinite in y, for the ids 007"),
        ("id,y\nNA,0\n007,0\n", CLASSES | {"y_a": [NAN, 1]}, "NaN or infinite in y, for the ids NA"),
        ("key,y\nNA,0\n", {"y": [1, 2]}, "share no id column"),
    ],
)
def test_a_submission_that_cannot_be_made_names_the_cases(submit, sample, predictions, words):
    with pytest.raises(UsageError, match=words):
        submit(sample, predictions)


def test_to_submission_makes_the_competitions_columns(project):
    project.append(
        "postprocess/pp_stock.py",
        """
        def to_submission(cfg, predictions):
            sign = predictions["y"].gt(0).map({True: "+", False: "-"})
            return pd.DataFrame({"row": predictions["id"] + "_x", "sign": sign})
        """,
    )
    project.write("sample.csv", "row,sign\n" + "".join(f"t{row}_x,?\n" for row in range(9)))
    project.train("-C", "cfg_toy", "--sample_submission", "sample.csv")
    run = project.run()
    assert run.table("submission")["sign"].tolist() == [
        "+" if y > 0 else "-" for y in run.table("predictions_test")["y"]
    ]
