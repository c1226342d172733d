"""Stock metrics on grades, one-hot columns and rankings, and the values that a model or a metric returns."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import cohen_kappa_score, f1_score, log_loss

from foldwise import Config, UsageError, stock_metric, to_predictions
from foldwise.predictions.judge import StockJudge
from foldwise.predictions.scoring import as_scores
from foldwise.predictions.splits import label_range
from foldwise.predictions.submission import make_submission
from foldwise.predictions.table import Predictions
from foldwise.store.curves import read_curves

WORDS = ["none", "mild", "moderate", "severe"]


def scored(metric, truth, values, columns=None, **options):
    """The config, the predictions and the table."""
    df = pd.DataFrame(truth if isinstance(truth, dict) else {"y": truth})
    cfg = Config(metric=metric, id_col="id", target_cols=list(df), **options)
    df["id"] = range(len(df))
    if isinstance(values, dict):
        return cfg, pd.DataFrame({"id": df["id"]} | values), df
    return cfg, to_predictions(cfg, df, np.array(values), columns), df


def score(*given, **options):
    return stock_metric(*scored(*given, **options))["score"]


def kappa(truth, predicted):
    return pytest.approx(cohen_kappa_score(truth, predicted, labels=range(20), weights="quadratic"))


def noisy_grades(grades):
    random = np.random.default_rng(0)
    places = random.integers(len(grades), size=80)
    guessed = (places + random.integers(-1, 2, 80)).clip(0, len(grades) - 1)
    return places, guessed


def test_qwk_on_words_takes_the_order_of_classes_and_else_of_the_columns():
    truth, guessed = noisy_grades(WORDS)
    words, expected = np.array(WORDS), kappa(truth, guessed)
    assert score("qwk", words[truth], np.eye(4)[guessed], WORDS) == expected
    by_alphabet = np.eye(4)[guessed][:, words.argsort()]
    assert score("qwk", words[truth], by_alphabet, sorted(WORDS), classes=WORDS) == expected
    assert score("qwk", words[truth], {"y": words[guessed]}, classes=WORDS) == expected
    with pytest.raises(ValueError, match="list all grades in the config's classes"):
        score("qwk", words[truth], {"y": words[guessed]})


@pytest.mark.parametrize("grades", [[0, 1, 4, 5], [1, 1.5, 2, 2.5, 4]])
def test_qwk_weighs_a_mistake_by_the_grades_values(grades):
    truth, guessed = noisy_grades(grades)
    grades = np.array(grades)
    expected = kappa((2 * grades[truth]).astype(int), (2 * grades[guessed]).astype(int))
    assert score("qwk", grades[truth], np.eye(len(grades))[guessed], grades) == expected
    assert score("qwk", grades[truth], grades[guessed] + 0.2) == expected


def test_a_grade_that_a_fold_lacks_is_a_mistake():
    truth, expected = [0, 1, 2, 2], kappa([0, 1, 2, 2], [0, 1, 2, 4])
    assert score("qwk", truth, [0.1, 1.2, 2.2, 5.3], label_range={"y": [0, 4]}) == expected
    assert score("qwk", truth, [0, 1, 2, 4]) == expected
    assert score("accuracy", truth, [0.1, 1.2, 2.2, 3.3], label_range={"y": [0, 4]}) == 0.75


def test_half_grades_are_submitted_as_they_are_scored(tmp_path):
    cfg, predictions, df = scored("qwk", [1, 1.5, 2, 3], [0.2, 1.6, 2.2, 2.8])
    cfg.label_range = label_range(cfg, [df])
    (tmp_path / "sample.csv").write_text("id,y\n0,1\n1,1\n2,1\n3,1\n")
    assert make_submission(cfg, predictions, str(tmp_path / "sample.csv"))["y"].tolist() == [1, 1.5, 2, 3]
    assert stock_metric(cfg, predictions, df)["score"] == 1


@pytest.mark.parametrize(("labels", "positive"), [(["defect", "ok"], "defect"), ([0, 1], 0), ([3, 7], 7)])
def test_f1_of_hard_labels_is_that_of_the_positive_class(labels, positive):
    truth, guessed = np.array(labels)[[0, 0, 0, 1, 1]], np.array(labels)[[0, 0, 1, 1, 0]]
    expected = f1_score(truth, guessed, pos_label=positive)
    assert score("f1", truth, {"y": guessed}, positive_class=positive) == pytest.approx(expected)


@pytest.mark.parametrize("soft", [False, True])
def test_columns_that_sum_to_one_are_one_target_of_the_log_loss(soft):
    random = np.random.default_rng(0)
    truth = random.multinomial(4 if soft else 1, [1 / 3] * 3, 50) / (4 if soft else 1)
    chances = random.random((50, 3))
    expected = torch.nn.functional.cross_entropy(torch.tensor(chances).log()[1:], torch.tensor(truth)[1:])
    truth[0] = np.nan
    scores = stock_metric(*scored("log_loss", dict(zip("abc", truth.T, strict=True)), chances))
    assert scores == pytest.approx({"score": expected.item(), "log_loss": expected.item()})


def test_several_labels_in_a_row_keep_a_log_loss_for_each():
    truth, chances = {"a": [1, 0, 1], "b": [0, 1, 1]}, np.array([[0.9, 0.2], [0.3, 0.6], [0.5, 0.7]])
    expected = (log_loss(truth["a"], chances[:, 0]) + log_loss(truth["b"], chances[:, 1])) / 2
    assert score("log_loss", truth, chances) == pytest.approx(expected)


def test_log_loss_takes_soft_targets_and_rounding_errors():
    assert score("log_loss", [0.25, 1], [0.5, 1.0000001]) == pytest.approx(np.log(2) / 2)
    assert score("log_loss", [0, 1], [[1.0000001, -1e-9], [0.5, 0.5]]) == pytest.approx(np.log(2) / 2)


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        ("a b", 1),
        ("c a", (1 + 2 / 3) / 2),
        (["b", "b"], 1 / 2),
        ("a b c d", 1),
        ("a z", 1 / 2),
        ("z", 0),
    ],
)
def test_map_at_k_as_kaggle_counts_it(truth, expected):
    assert score("map@3", [truth], [[0.4, 0.3, 0.2, 0.1]], "abcd") == pytest.approx(expected)
    assert score("map@3", [truth], {"y": ["a b c d"]}) == pytest.approx(expected)


def test_map_at_k_ranks_only_what_was_predicted():
    assert score("map@3", ["a", "b", "c"], [[1, 0], [0, 1], [1, 0]], "ab") == pytest.approx(2 / 3)
    assert score("map@3", ["a", "b"], {"y": ["b", "b b"]}) == 1 / 2
    assert score("map@3", ["new york"], [[0.4, 0.6]], ["new york", "york"]) == 1 / 2
    with pytest.raises(UsageError, match="a probability column for each class"):
        score("map@3", [1, 2], [0.5, 1.5])


@pytest.mark.parametrize(
    ("metric", "truth", "columns", "options"),
    [
        ("log_loss", {"a": [1, 0, 0.5, 0], "b": [0, 1, 0.5, 0], "c": [0, 0, 0, 1]}, None, {}),
        ("map@2", ["a b", "c", None, "z a"], "abc", {}),
        ("qwk", WORDS, sorted(WORDS[:3]), {"classes": WORDS}),
        ("qwk", {"a": [0, 0, 0.5, 0], "b": [0, 1, 1, 0], "c": [1, 0, 0, 1]}, None, {"label_range": {"a": [0, 1, 0.5]}}),
    ],
)
def test_the_quick_judge_scores_other_values_and_rows_as_the_metric_does(metric, truth, columns, options):
    first, other = np.random.default_rng(0).random((2, 4, 3))
    cfg, frame, df = scored(metric, truth, first, columns, **options)
    judge = StockJudge.matching(cfg, Predictions.from_frame(frame, cfg), df, stock_metric(cfg, frame, df)["score"])
    chosen = np.array([False, True, True, True])
    expected = stock_metric(cfg, to_predictions(cfg, df, other, columns), df[chosen])["score"]
    assert judge.take(chosen).score(other[chosen]) == pytest.approx(expected)


def test_a_series_from_calc_metric_gives_its_values_by_name():
    by_class = pd.Series({"cat": 0.5, "dog": 1.0})
    assert as_scores({"score": 0.75, "f1": by_class}) == {"score": 0.75, "f1_cat": 0.5, "f1_dog": 1}
    assert as_scores(pd.Series({"score": 0.75, "auc": 1})) == {"score": 0.75, "auc": 1}
    assert as_scores(pd.Series([0.75])) == {"score": 0.75}


def test_a_loss_for_each_item_logs_its_mean_and_a_final_loss_has_a_curve(project):
    project.append(
        "models/mdl_toy.py",
        """
        plain = Net.forward
        def forward(self, batch):
            output = plain(self, batch)
            errors = (output["preds"].flatten() - batch["y"].flatten()).square()
            return output | {"item_losses": errors, "final_loss": errors.mean()}
        Net.forward = forward
        """,
    )
    project.train("-C", "cfg_toy", "--batch_size_val", 13, "--test", False)  # the last of 14 rows is alone
    run = project.run()
    assert run.result["metrics"]["item_losses"] == pytest.approx(run.result["val_loss"])
    curves = read_curves(run.file("log", ".jsonl"))
    assert curves["train_final_loss"].values == pytest.approx(curves["loss"].values)
    assert curves["final_loss"].values.tolist() == [run.result["val_loss"]]
    history = run.table("history")
    assert history["train_final_loss"].tolist() == pytest.approx(history["train_loss"].tolist())
