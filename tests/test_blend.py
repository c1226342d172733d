import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn import metrics

from foldwise.cli import main
from foldwise.config.options import Config
from foldwise.core.errors import UsageError
from foldwise.predictions.judge import StockJudge
from foldwise.predictions.metrics import METRICS
from foldwise.predictions.scoring import stock_metric
from foldwise.predictions.table import Predictions
from foldwise.workflow.blend import blend
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.recipe import Blend
from staged import folder as folder, snapshot, stage

ROWS = 240
IDS, TEST_IDS = [f"{row:04d}" for row in range(ROWS)], [f"{row:04d}" for row in range(900, 940)]
FOLDS = np.arange(ROWS) % 3


def noise(seed, size=ROWS):
    return np.random.default_rng(seed).normal(size=size)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


SIGNAL = noise(0)


def competition(y):
    pd.DataFrame({"id": IDS, "y": y, "fold": FOLDS}).to_csv("train.csv", index=False)
    pd.DataFrame({"id": TEST_IDS}).to_csv("test.csv", index=False)
    pd.DataFrame({"id": TEST_IDS[::-1], "y": y[0]}).to_csv("sample.csv", index=False)


def member(name, values, columns=("y",), **options):
    """Its test predictions are those of the first OOF rows. Both tables are shuffled."""
    oof = pd.DataFrame(np.reshape(values, (ROWS, -1)), columns=list(columns)).assign(id=IDS, fold=FOLDS)
    test = oof[:40].drop(columns="fold").assign(id=TEST_IDS)
    return stage(name, *(table.sample(frac=1, random_state=len(name)) for table in (oof, test)), **options)


def read(path):
    return pd.read_csv(path, dtype={"id": str}, index_col="id", float_precision="round_trip")


def submitted(folder="out"):
    submission = read(f"{folder}/submission.csv")
    assert list(submission.index) == TEST_IDS[::-1]
    return submission.y.to_numpy()[::-1]


def best_weights(loss, members):
    sums_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    start = np.full(members, 1 / members)
    return optimize.minimize(loss, start, bounds=[(0, 1)] * members, constraints=sums_to_one, tol=1e-10).x


@pytest.fixture
def three(folder):
    competition(SIGNAL)
    values = np.array([SIGNAL + noise(1), SIGNAL + (0.3 + 0.5 * FOLDS) * noise(2), SIGNAL + 3 * noise(1)]).T
    return values, [member(name, column) for name, column in zip(["a", "bb", "ccc"], values.T, strict=True)]


def test_weights_are_the_optimum_and_the_held_out_score_never_sees_its_fold(three):
    values, runs = three

    def fitted(rows):
        return best_weights(lambda weights: np.mean((values[rows] @ weights - SIGNAL[rows]) ** 2), 3)

    assert main(["blend", *map(str, runs), "-o", "out"]) == 0
    told = json.loads(Path("out/blend.json").read_text())
    weights = np.array([told["weights"][name] for name in ("a", "bb", "ccc")])
    assert weights == pytest.approx(fitted(FOLDS >= 0), abs=0.005) and weights[2] == 0
    oof = read("out/oof.csv")
    assert list(oof) == ["y", "fold"] and list(oof.index) == IDS and list(oof.fold) == list(FOLDS)
    np.testing.assert_allclose(oof.y, values @ weights)
    np.testing.assert_allclose(submitted(), values[:40] @ weights)
    assert told["score"] == pytest.approx(metrics.root_mean_squared_error(SIGNAL, oof.y))
    held_out = np.choose(FOLDS, [values @ fitted(k != FOLDS) for k in range(3)])
    expected = metrics.root_mean_squared_error(SIGNAL, held_out)
    assert told["held_out_score"] == pytest.approx(expected, abs=2e-3) and expected > told["score"] + 0.02


def test_an_edited_metric_is_obeyed_although_it_keeps_a_stock_name(folder):
    folder.write("metrics.py", "def calc_metric(cfg, out, df, pre): return (out.y - df.y - 0.5).abs().mean()")
    competition(SIGNAL)
    made = blend([member("exact", SIGNAL), member("high", SIGNAL + 2)], "out")
    assert made.weights == pytest.approx({"exact": 0.75, "high": 0.25}, abs=0.005)


def test_mean_and_rank(folder):
    y = (SIGNAL > 0).astype(int)
    competition(y)
    values = np.array([sigmoid(SIGNAL + noise(1)).round(1), sigmoid(SIGNAL + noise(2)) ** 8]).T
    runs = [member(name, column, metric="auc") for name, column in zip(["a", "bb"], values.T, strict=True)]
    made = blend(runs, "out", "mean")
    assert made.score == made.held_out_score == pytest.approx(metrics.roc_auc_score(y, values.mean(axis=1)))
    made = blend(runs, "out", "rank")
    assert made.score == pytest.approx(metrics.roc_auc_score(y, stats.rankdata(values, axis=0).mean(axis=1)), abs=2e-4)
    np.testing.assert_allclose(submitted(), (stats.rankdata(values[:40], axis=0).mean(axis=1) - 0.5) / 40)


def test_a_threshold_for_f1_reaches_the_submission_and_can_be_repeated(folder):
    y = np.where(SIGNAL > 0.8, "sick", "healthy")
    competition(y)
    chance = 0.4 * sigmoid(2 * SIGNAL + noise(1))  # never the likelier class
    run = member("a", np.c_[chance, 1 - chance], ["y_sick", "y_healthy"], metric="f1", positive_class="sick")
    made = blend([run], "out", thresholds=True)
    (cut,) = made.thresholds["y"]["cuts"]
    best = max(metrics.f1_score(y == "sick", chance >= tried) for tried in chance[chance > 0.25])
    assert made.members["a"].score == 0 and 0.5 < made.held_out_score <= made.score
    assert made.score == metrics.f1_score(y == "sick", chance >= cut) == pytest.approx(best, abs=0.01)
    assert list(submitted()) == list(np.where(chance[:40] >= cut, "sick", "healthy"))

    Path("moved").mkdir()
    shutil.move("out", "moved"), shutil.move("output", "moved"), Path("train.csv").unlink()
    folder.write("postprocess/pp_stock.py", "half an edit (")
    again = Blend.load("moved/out")
    predictions = {name: experiment.test_predictions() for name, experiment in again.experiments().items()}
    assert list(again.submission(predictions, "sample.csv").y[::-1]) == list(submitted("moved/out"))


def test_cuts_for_kappa(folder):
    y = np.digitize(SIGNAL, [-0.5, 0.6]) + 1
    competition(y)
    values = np.array([2 + 0.2 * (SIGNAL + 0.5 * noise(seed)) for seed in (1, 2)]).T  # drawn to the middle
    runs = [member(name, column, metric="qwk") for name, column in zip(["a", "bb"], values.T, strict=True)]
    made = blend(runs, "out", thresholds=True)
    labels = np.digitize(values @ list(made.weights.values()), made.thresholds["y"]["cuts"]) + 1
    assert made.score == pytest.approx(metrics.cohen_kappa_score(y, labels, weights="quadratic"))
    assert made.held_out_score > 0.75 and made.members["a"].score < 0.2 and list(submitted()) == list(labels[:40])


def test_a_threshold_for_each_of_several_classes(folder):
    y = np.arange(ROWS) // 3 % 3
    competition(y)
    chances = np.exp(2 * np.eye(3)[y] + noise(1, (ROWS, 3)) * 0.7) * [10, 1, 1]
    chances /= chances.sum(axis=1, keepdims=True)
    made = blend([member("a", chances, ["y_0", "y_1", "y_2"], metric="f1")], "out", thresholds=True)
    labels = (chances / list(made.thresholds["y"]["by_class"].values())).argmax(axis=1)
    assert made.score == pytest.approx(metrics.f1_score(y, labels, average="macro"))
    assert made.held_out_score > made.members["a"].score + 0.2 and list(submitted()) == list(labels[:40])


def test_outside_files_as_a_notebook_saves_them(folder, capsys):
    y = (SIGNAL > 0).astype(int)
    competition(y)
    ours, theirs = sigmoid(3 * (SIGNAL + 0.7 * noise(1))), sigmoid(3 * (SIGNAL + 0.7 * noise(2)))
    run = member("net", np.c_[1 - ours, ours], ["y_0", "y_1"], metric="log_loss")
    # With the truth under the target's name, an index, other folds and another order.
    pd.DataFrame({"ID": IDS, "y": y, "oof": theirs, "fold": np.arange(ROWS) % 5})[::-1].to_csv("lgb.csv")
    pd.DataFrame({"id": TEST_IDS, "y": theirs[:40]}).to_csv("lgb_test.csv", index=False, sep=";", decimal=",")
    assert main(["blend", str(run), "--outside", "lgb.csv", "lgb_test.csv", "-o", "out"]) == 0
    made, values = Blend.load("out"), np.c_[ours, theirs]
    weights = best_weights(lambda weights: metrics.log_loss(y, (values @ weights).clip(0, 1)), 2)
    assert list(made.weights.values()) == pytest.approx(weights, abs=0.005) and made.outside == ["lgb.csv"]
    np.testing.assert_allclose(submitted(), values[:40] @ list(made.weights.values()))
    assert "lgb.csv has other folds" in capsys.readouterr().err

    pd.DataFrame({"id": IDS, "y_0": -SIGNAL, "y_1": SIGNAL}).to_csv("logits.csv", index=False)
    with pytest.raises(UsageError, match="needs probabilities"):
        blend([run], "out", outside=["logits.csv"])

    config = ["-C", "cfg_toy", "--train_df", "train.csv", "--metric", "auc"]
    assert main(["blend", "--outside", "lgb.csv", "-o", "out", *config]) == 0
    assert Blend.load("out").score == pytest.approx(metrics.roc_auc_score(y, theirs))
    assert not Path("out/submission.csv").exists()  # the earlier blend's


@pytest.mark.parametrize("truth", [SIGNAL.round(2), [9, *SIGNAL[1:]], ["#DIV/0!", *SIGNAL[1:]], [None, *SIGNAL[1:]]])
def test_a_true_target_that_is_not_quite_the_tables_is_still_no_prediction(folder, truth):
    competition(SIGNAL)
    pd.DataFrame({"id": IDS, "y": truth, "pred": SIGNAL + 0.5, "note": "fine"}).to_csv("lgb.csv", index=False)
    assert main(["blend", "--outside", "lgb.csv", "-o", "out", "-C", "cfg_toy", "--train_df", "train.csv"]) == 0
    assert Blend.load("out").score == pytest.approx(0.5)


@pytest.mark.parametrize("metric", [metric.name for metric in METRICS if not metric.by_row])
@pytest.mark.parametrize("classes", [False, True])
def test_the_quick_judge_agrees_with_the_stock_metric_on_any_rows(metric, classes):
    rows = pd.DataFrame({"id": IDS, "y": 1.0 * (SIGNAL > 0), "z": np.where(noise(1) > 1, np.nan, noise(2) > 0)})
    columns = ["y_0", "y_1", "z_1", "z_0"] if classes else ["z", "y"]
    values = sigmoid(noise(3, (ROWS, len(columns))))
    predictions = pd.DataFrame(values, columns=columns).assign(id=IDS)
    cfg, some = Config(metric=metric, id_col="id", target_cols=["y", "z"]), noise(4) > 0
    score = stock_metric(cfg, predictions, rows)["score"]
    assert StockJudge.matching(cfg, Predictions.from_frame(predictions, cfg), rows, score + 1e-6) is None
    quick = (
        StockJudge.matching(cfg, Predictions.from_frame(predictions, cfg), rows, score).take(some).score(values[some])
    )
    assert quick == pytest.approx(stock_metric(cfg, predictions[some], rows[some])["score"])


@pytest.mark.parametrize("metric", ["f1", "qwk", "accuracy", "auc", "log_loss", "map@2"])
@pytest.mark.parametrize("classes", [[10, 2, 7, 3], ["low", "mid", "high", "top"]])
def test_the_quick_judge_with_classes_out_of_order_or_never_predicted(metric, classes):
    rows = pd.DataFrame({"y": np.random.default_rng(0).choice(classes, ROWS)})
    predictions = pd.DataFrame(
        sigmoid(noise(1, (ROWS, 3))).round(1) + 0.1, columns=[f"y_{name}" for name in classes[:3]]
    )
    cfg = Config(metric=metric, target_cols="y", classes=classes)
    assert StockJudge.matching(
        cfg, Predictions.from_frame(predictions, cfg), rows, stock_metric(cfg, predictions, rows)["score"]
    )


@pytest.mark.parametrize(
    ("code", "columns"),
    [
        ("# no to_submission is needed", ["id", "y"]),
        ("from submitting import *", ["y", "shift", "id"]),
        ("import a_library_that_is_not_here", ["y", "shift", "id"]),
    ],
)
def test_other_columns_are_averaged_if_the_postprocess_may_read_them(folder, code, columns):
    folder.write("postprocess/submitting.py", "def to_submission(cfg, table): return table")
    folder.append("postprocess/pp_stock.py", code)
    competition(SIGNAL)
    run = member("a", np.c_[SIGNAL, noise(1)], ["y", "shift"], summed_up=False)
    assert list(Experiment.load(run).test_predictions()) == columns


def test_the_first_members_to_submission_applies_although_the_others_are_imported_too(folder):
    competition(SIGNAL)
    plain = member("plain", np.c_[SIGNAL + 2, noise(1)], ["y", "unused"])
    folder.append("postprocess/pp_stock.py", "def to_submission(cfg, table): return table.assign(y=-table.y)")
    blend([member("negating", SIGNAL), plain], "out", "mean")
    np.testing.assert_allclose(submitted(), -SIGNAL[:40] - 1)


def test_a_saved_blend_is_read_back_whole_and_a_damaged_one_is_refused(folder):
    y = (SIGNAL > 0).astype(int)
    competition(y)
    run = member("net", np.c_[sigmoid(-SIGNAL), sigmoid(SIGNAL)], ["y_0", "y_1"], metric="f1")
    pd.DataFrame({"id": IDS, "oof": sigmoid(SIGNAL + noise(1))}).to_csv("lgb.csv", index=False)
    made = blend([run], "out", outside=["lgb.csv"], thresholds=True)
    assert Blend.load("out") == made

    stored = json.loads(Path("out/blend.json").read_text())
    assert stored["members"]["lgb.csv"]["columns"] == {"y_0": {"one_minus": "oof"}, "y_1": "oof"}
    del stored["members"]["net"]["columns"]
    Path("out/blend.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match=r"blend\.json is damaged: it lacks columns"):
        Blend.load("out")


def test_table_encoding_applies_to_the_users_tables_and_not_to_the_saved_predictions(folder, capsys):
    train = pd.DataFrame({"id": [f"é{row}" for row in IDS], "y": SIGNAL, "fold": FOLDS})
    test = pd.DataFrame({"id": ["ü1", "€2"], "y": [1.0, 2.0]})
    files = {"train": train, "test": test[["id"]], "sample": test, "lgb": train.assign(y=SIGNAL + 2), "lgb_test": test}
    for name, table in files.items():
        table.to_csv(f"{name}.csv", index=False, encoding="cp1252")
    run = stage("a", train.assign(y=SIGNAL - 1), test.assign(y=0.0), summed_up=False)
    command = ["blend", str(run), "--outside", "lgb.csv", "lgb_test.csv", "--method", "mean", "-o", "out"]
    assert main(command) == 2 and "train.csv, line 2: not UTF-8" in capsys.readouterr().err

    config = ["-C", "cfg_toy", "--train_df", "train.csv", "--test_df", "test.csv", "--sample_submission", "sample.csv"]
    for flags in ([], config):
        assert main([*command, *flags, "--table_encoding", "cp1252"]) == 0
        assert Blend.load("out").score == pytest.approx(0.5)
        assert Path("out/submission.csv").read_text(encoding="utf-8") == "id,y\nü1,0.5\n€2,1.0\n"
    experiment = Experiment.load(run, table_encoding="cp1252")
    oof, rows = experiment.truth.join(experiment.oof())
    assert list(oof.id) == list(rows.id) == list(train.id)


def test_bad_input_is_named_and_an_earlier_blend_stays(three, capsys):
    values, runs = three
    blend(runs, "out")
    good = pd.DataFrame({"id": IDS, "y": values[:, 0]})
    files = {
        "good": good,
        "short": good[1:],
        "unpadded": good.assign(id=range(ROWS)),
        "doubled": pd.concat([good, good[:1]]),
        "gap": good.assign(y=good.y.where(good.id != "0007")),
        "no_id": good.rename(columns={"id": "key"}),
        "truth": good.assign(y=SIGNAL.astype("float32")),
        "vague": good.rename(columns={"y": "p"}).assign(q=1.5),
    }
    for name, table in files.items():
        table.to_csv(f"{name}.csv", index=False)
    shutil.copytree("output/a", "output/begun")
    Path("output/begun/fold2/result_seed0.json").unlink()
    before = snapshot(".")
    for words, cause in {
        "output/b": "Did you mean output/bb?",
        "output/begun": "has not finished: fold2 seed 0",
        "output/a": "named twice",
        "good.csv": "--outside",
        "out": "is a blend",
        "--outside short.csv": "it lacks 0000",
        "--outside unpadded.csv": "lacks 0000, 0001, 0002 and 237 more, and has 0, 1, 2",
        "--outside doubled.csv": "twice: 0000",
        "--outside gap.csv": "id 0007",
        "--outside no_id.csv": "no column id",
        "--outside truth.csv": "lacks the predictions y",
        "--outside vague.csv": "numbers in p, q",
        "--outside good.csv good.csv": "good.csv do not line up",
        "--outside absent.csv": "absent.csv",
        "--thresholds": "rmse is none",
        "--lr 1": "need -C",
        "-o output/bb": "something other than a blend",
    }.items():
        assert main(["blend", "-o", "out", "output/a", *words.split()]) == 2, words
        assert cause in capsys.readouterr().err, words
    assert snapshot(".") == before
