"""Stock metrics against values worked out by hand and against scikit-learn and SciPy, and submissions."""

import math
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

from foldwise import Config, UsageError, import_metric, stock_metric, to_predictions
from foldwise.predictions.direction import higher_is_better, known_mode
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
        ("qwk", ([2, 9, 10, 10], np.eye(3)[[1, 2, 2, 0]], [10, 2, 9]), 1 - (1 / 4) / (344 / 16)),
    ],
)
def test_stock_metrics(metric, data, expected):
    assert score(metric, *data)["score"] == pytest.approx(expected)


ON_AMOUNTS = {
    "mse": metrics.mean_squared_error,
    "rmse": metrics.root_mean_squared_error,
    "rmsle": lambda truth, guess: metrics.root_mean_squared_log_error(truth, guess.clip(min=0)),
    "mae": metrics.mean_absolute_error,
    "r2": metrics.r2_score,
    "pearson": lambda truth, guess: stats.pearsonr(truth, guess).statistic,
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
}
ON_LABELS = {
    "accuracy": metrics.accuracy_score,
    "f1": lambda truth, labels: metrics.f1_score(truth, labels, average="macro"),
    "qwk": lambda truth, labels: metrics.cohen_kappa_score(truth, labels, labels=range(11), weights="quadratic"),
}
ON_ONE_PROBABILITY = {
    "accuracy": lambda truth, chance: metrics.accuracy_score(truth, chance >= 0.5),
    "f1": lambda truth, chance: metrics.f1_score(truth, chance >= 0.5),
    "log_loss": metrics.log_loss,
    "roc_auc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
}
ON_PROBABILITIES = {
    "log_loss": metrics.log_loss,
    "roc_auc": lambda truth, chances: metrics.roc_auc_score(truth, chances, multi_class="ovr"),
    "average_precision": metrics.average_precision_score,
}
GRADES = np.array([1, 2, 4, 10])


@pytest.mark.parametrize("metric", ON_AMOUNTS)
def test_amounts_score_as_in_the_libraries(metric):
    random = np.random.default_rng(0)
    truth = random.exponential(size=200).round(1)
    guess = (truth + random.normal(size=200)).round(1)  # with ties, and some below 0
    assert score(metric, truth, guess)["score"] == pytest.approx(ON_AMOUNTS[metric](truth, guess), rel=1e-12)


@pytest.mark.parametrize("metric", ON_ONE_PROBABILITY)
def test_a_binary_target_scores_as_in_scikit_learn(metric):
    random = np.random.default_rng(0)
    truth = random.integers(2, size=200)
    chance = (0.2 * truth + random.normal(0.4, 0.4, 200)).clip(0, 1).round(1)  # with ties, and sure mistakes
    expected = pytest.approx(ON_ONE_PROBABILITY[metric](truth, chance), rel=1e-12)
    assert score(metric, truth, chance)["score"] == expected
    both = np.c_[chance * (1 + 1e-15), 1 - chance]  # a tie would go to the class that is not positive
    assert score(metric, truth, both, [1, 0], positive_class=1)["score"] == expected


@pytest.mark.parametrize("metric", ON_LABELS)
def test_labels_score_as_in_scikit_learn(metric):
    random = np.random.default_rng(0)
    truth, chances = random.choice([*GRADES[1:], 7], 200), random.random((200, 4))  # 1 is never true, 7 never predicted
    expected = ON_LABELS[metric](truth, GRADES[chances.argmax(axis=1)])
    assert score(metric, truth, chances[:, ::-1], GRADES[::-1])["score"] == pytest.approx(expected, rel=1e-9)
    amounts = truth + random.normal(size=200)
    expected = ON_LABELS[metric](truth, amounts.round().clip(2, 10))
    assert score(metric, truth, amounts)["score"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("metric", ON_PROBABILITIES)
def test_probabilities_of_several_classes_score_as_in_scikit_learn(metric):
    random = np.random.default_rng(0)
    truth, chances = random.choice(GRADES, 200), random.multinomial(8, [0.25] * 4, 200) / 8
    expected = ON_PROBABILITIES[metric](truth, chances)
    assert score(metric, truth, chances[:, ::-1], GRADES[::-1])["score"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("metric", "data", "words"),
    [
        ("accuracy", ([0, 0.5], [0, 1]), "whole numbers as targets, but got 0.5"),
        ("f1", ([0, 1.5, 2], [0, 1, 2]), "whole numbers as targets, but got 1.5"),
        ("qwk", ([1, 1.37], [1, 2]), "whole or half numbers, but got 1.37"),
        ("log_loss", ([0, 2], [0.1, 0.9]), "targets from 0 to 1"),
        ("log_loss", ([0, 1], [0.1, 1.2]), "from 0 to 1, but got 1.2"),
        ("log_loss", ([0, 1], [[2, -1], [0.5, 0.5]]), "from 0 to 1, but got -1.0, 2.0"),
        ("log_loss", ([0, 1], [[0, 0], [0.5, 0.5]]), "from 0 to 1, but got 0.0"),
        ("roc_auc", ([0, 1, 2], [0.1, 0.5, 0.9]), "two different targets"),
        ("roc_auc", ([0, 0.5], [0.1, 0.9]), "whole numbers"),
        ("rmsle", ([-1, 2], [1, 2]), "above -1"),
        *((metric, ([np.inf, 2], [1, 2]), "finite numbers, but got inf") for metric in ("mse", "rmse", "rmsle", "mae")),
    ],
)
def test_what_a_metric_cannot_score_is_refused(metric, data, words):
    with pytest.raises(ValueError, match=f"{metric} cannot score y: .*{words}"):
        score(metric, *data)


def test_which_way_is_better():
    cfg = Config(metric="rmse", extra_metrics=["r2"])
    modes = {name: known_mode(cfg, name) for name in ("score", "rmse_y", "r2_y", "aux_loss", "dice")}
    assert modes == {"score": "min", "rmse_y": "min", "r2_y": "max", "aux_loss": "min", "dice": None}
    assert not higher_is_better(cfg, "dice")
    cfg.metric_mode = "max"
    assert [higher_is_better(cfg, name) for name in ("score", "rmse_y", "dice", "loss")] == [True, True, True, False]


STOCK = "import foldwise as fw\ndef calc_metric(cfg, out, df, pre):\n    return fw.stock_metric(cfg, out, df)\n"


@pytest.mark.parametrize(
    ("source", "refused"),
    [
        (STOCK, True),
        (STOCK + '# "rsme" is a typo', True),
        (STOCK.replace("calc_metric", "helper") + "def calc_metric(*given): return helper(*given)", True),
        (STOCK + "OWN = {'rsme': len, 'other': len}", False),
        (STOCK.replace("    return", "    if cfg.metric in {'rsme', 'other'}: return 0\n    return"), False),
        ("from foldwise import stock_metric\ndef calc_metric(*given): return 0  # not stock_metric(*given)", False),
    ],
)
def test_a_misspelt_metric_is_refused_on_import_unless_the_code_knows_the_name(tmp_path, monkeypatch, source, refused):
    monkeypatch.setitem(sys.modules, "metrics", None)  # so that this one is not left behind
    (tmp_path / "metrics.py").write_text(source)
    cfg = Config(metric="rsme", project_dir=tmp_path)
    if refused:
        with pytest.raises(UsageError, match=r"rsme is no stock metric.*Did you mean rmse"):
            import_metric(cfg)
    else:
        assert callable(import_metric(cfg))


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


def test_the_whole_table_tells_one_hot_targets_from_several_labels(tmp_path):
    table = pd.DataFrame({"a": [1, 0, 0, 1], "b": [0, 1, 0, 1], "c": [0, 0, 1, 0]})
    table.to_csv(tmp_path / "train.csv", index=False)
    cfg = Config(metric="log_loss", target_cols=["a", "b", "c"], train_df=str(tmp_path / "train.csv"))
    score = stock_metric(cfg, pd.DataFrame(0.5, range(3), table.columns), table[:3])["score"]
    assert score == pytest.approx(np.log(2))
