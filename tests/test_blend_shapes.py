"""Blends of arrays, of hard labels and under several keys, and keys that are tuned."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from foldwise import load_config
from foldwise.cli import main
from foldwise.core.errors import UsageError
from foldwise.workflow.blend import blend, fitting
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.recipe import Blend
from staged import folder as folder, stage

ROWS = 60
IDS = [f"{row:03d}" for row in range(ROWS)]
FOLDS = np.arange(ROWS) % 3
RNG = np.random.default_rng(0)
TRUTH = [RNG.random((4 + row % 3, 6)) < 0.4 for row in range(ROWS)]
METRIC = """
import numpy as np

def calc_metric(cfg, predictions, rows, pre):
    scores = []
    for mask, truth in zip(predictions["y"], rows["y"]):
        mask[...] = mask > cfg.threshold  # in place, which must not reach the blend
        scores.append((mask.ravel() == [cell == "#" for cell in truth]).mean())
    return np.mean(scores)
"""
TO_SUBMISSION = """
def to_submission(cfg, predictions):
    drawn = ["".join("#" if cell else "." for cell in mask.ravel() > cfg.threshold) for mask in predictions["y"]]
    return predictions[["id"]].assign(y=drawn)
"""


def drawn(mask):
    return "".join("#" if cell else "." for cell in mask.ravel())


def competition(y):
    pd.DataFrame({"id": IDS, "y": y, "fold": FOLDS}).to_csv("train.csv", index=False)
    pd.DataFrame({"id": ["t" + name for name in IDS]}).to_csv("test.csv", index=False)
    pd.DataFrame({"id": ["t" + name for name in IDS], "y": y[0]}).to_csv("sample.csv", index=False)


def member(name, y, **options):
    """Its test predictions are those of its OOF. Both tables are shuffled."""
    oof = pd.DataFrame({"id": IDS, "y": pd.Series(list(y)), "fold": FOLDS})
    test = oof.drop(columns="fold").assign(id="t" + oof["id"])
    return stage(name, *(table.sample(frac=1, random_state=len(name)) for table in (oof, test)), **options)


def submitted(path="blend"):
    return pd.read_csv(Path(path, "submission.csv"), dtype=str, keep_default_na=False)["y"].tolist()


@pytest.fixture
def masks(folder):
    """Two members whose probabilities centre on 0.3, the first with less noise."""
    folder.write("metrics/pixels.py", METRIC)
    folder.append("postprocess/pp_stock.py", TO_SUBMISSION)
    folder.append("configs/cfg_toy.py", "cfg.threshold, cfg.metric = 0.5, 'pixels'")
    competition([drawn(mask) for mask in TRUTH])
    rng = np.random.default_rng(1)
    members = {}
    for name, spread in (("good", 0.08), ("noisy", 0.2)):
        members[name] = [(0.2 + 0.2 * mask + rng.normal(0, spread, mask.shape)).astype("f2") for mask in TRUTH]
        member(name, members[name])
    return members


def mixed(masks, weights):
    return [
        (np.float32(weights["good"]) * good + np.float32(weights["noisy"]) * noisy).astype("f2")
        for good, noisy in zip(masks["good"], masks["noisy"], strict=True)
    ]


def right_pixels(probabilities, threshold, rows=slice(None)):
    scores = np.array([((one > threshold) == truth).mean() for one, truth in zip(probabilities, TRUTH, strict=True)])
    return scores[rows].mean()


def test_a_mean_of_masks_keeps_their_type_and_shapes(masks):
    made = blend(["output/good", "output/noisy"], "blend", "mean")
    expected = mixed(masks, made.weights)
    assert made.score == made.held_out_score == pytest.approx(right_pixels(expected, 0.5))
    assert made.members["noisy"].score == pytest.approx(right_pixels(masks["noisy"], 0.5))
    assert submitted() == [drawn(mask > 0.5) for mask in expected]
    assert list(pd.read_csv("blend/oof.csv")) == ["id", "fold"]

    saved = Blend.load("blend")
    again = saved.apply({name: Experiment.load(f"output/{name}").oof() for name in masks})
    assert {mask.dtype for mask in again["y"]} == {np.dtype("f2")}
    assert all(np.array_equal(one, other) for one, other in zip(again["y"], expected, strict=True))


def test_a_threshold_is_tuned_with_the_weights_and_held_out_with_them(masks, monkeypatch, capsys):
    fits = []
    fit = fitting.Fitter.fit
    monkeypatch.setattr(fitting.Fitter, "fit", lambda *given: fits.append((given[1], fit(*given))) or fits[-1][1])
    assert not main(["blend", "output/good", "output/noisy", "-o", "blend", "--tune", "threshold=0.1:0.9"])
    made = Blend.load("blend")
    threshold, expected = made.tuned["threshold"], mixed(masks, made.weights)
    assert f"Tuned: threshold = {threshold}" in capsys.readouterr().out
    assert made.weights["good"] > 0.7
    assert 0.27 < threshold < 0.35
    assert made.score == pytest.approx(right_pixels(expected, threshold))
    assert made.score > max(right_pixels(expected, other) for other in np.arange(0.1, 0.9, 0.01)) - 0.005
    assert submitted() == [drawn(mask > threshold) for mask in expected]
    assert made.config().threshold == threshold

    by_fold = []
    for fold, (fitted_on, found) in enumerate(fits[1:]):
        assert fitted_on.tolist() == (fold != FOLDS).tolist()
        own = mixed(masks, dict(zip(masks, found.weights, strict=True)))
        by_fold.append(right_pixels(own, found.settings["threshold"], fold == FOLDS))
    assert made.held_out_score == pytest.approx(np.mean(by_fold))


def test_the_search_sees_a_sample_of_large_arrays_and_the_score_is_of_all(masks, monkeypatch):
    monkeypatch.setattr(fitting, "_BYTES_SEARCHED", 20 * 60)
    monkeypatch.setattr(fitting, "_LEAST_ROWS_SEARCHED", 5)
    sizes = []
    loss = fitting.Fitter._loss
    monkeypatch.setattr(fitting.Fitter, "_loss", lambda *given: sizes.append(len(given[1])) or loss(*given))
    made = blend(["output/good", "output/noisy"], "blend", tune="threshold=0.3,0.5")
    assert 15 < min(sizes) <= max(sizes) < 25
    assert made.score == pytest.approx(right_pixels(mixed(masks, made.weights), 0.3))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tune": "treshold=0:1"}, "Neither the metric nor to_submission reads treshold. Did you mean threshold"),
        ({"tune": "threshold=0.8:0.2"}, "the lower first"),
        ({"tune": "threshold"}, "KEY=LOW:HIGH"),
        ({"tune": "lr=0:1"}, "keys of your own"),
        ({"thresholds": True}, "--tune threshold="),
        ({"method": "rank"}, "Ranks need a number in each row"),
    ],
)
def test_what_does_not_apply_to_masks_is_refused(masks, options, words):
    with pytest.raises(UsageError, match=words):
        blend(["output/good", "output/noisy"], "blend", **options)
    assert not Path("blend").exists()


def test_a_key_that_only_to_submission_reads_is_scored_through_it(folder):
    folder.append("configs/cfg_toy.py", "cfg.cut, cfg.metric = 0.5, 'accuracy'")
    folder.append(
        "postprocess/pp_stock.py",
        """
        def to_submission(cfg, predictions):
            return predictions.assign(y=(predictions["y"] > cfg.cut).astype(int))
        """,
    )
    y = np.arange(ROWS) % 2
    competition(y)
    member("a", 0.1 + 0.15 * y + np.linspace(0, 0.01, ROWS))
    made = blend(["output/a"], "blend", tune="cut=0:1")
    assert (made.score, made.held_out_score, made.members["a"].score) == (1, 1, 0.5)
    assert submitted() == list(map(str, y))


@pytest.mark.parametrize("classes", [[3, 5, 7], ["01", "NA", "b "], [False, True]])
def test_hard_labels_are_voted_on(folder, classes):
    rng = np.random.default_rng(0)
    y = rng.integers(len(classes), size=ROWS)
    competition([classes[place] for place in y])
    votes = [np.where(rng.random(ROWS) < 0.6, y, rng.integers(len(classes), size=ROWS)) for _ in range(3)]
    for name, places in zip("ab", votes, strict=False):
        member(name, [classes[place] for place in places], metric="accuracy")
    outside = pd.DataFrame({"ID": IDS, "y": [classes[place] for place in votes[2]]})
    outside.to_csv("oof.csv", index=False)
    outside.assign(ID="t" + outside["ID"]).to_csv("other.csv", index=False)

    made = blend(["output/a", "output/b"], "blend", "mean", outside=[["oof.csv", "other.csv"]])
    expected = [Counter(sorted(row)).most_common(1)[0][0] for row in zip(*votes, strict=True)]
    assert submitted() == [str(classes[place]) for place in expected]
    assert made.score == pytest.approx((y == expected).mean())
    assert blend(["output/a", "output/b"], "hill", outside=[["oof.csv", "other.csv"]]).score >= made.score


def test_run_length_text_is_not_blended(folder):
    folder.write("metrics/any.py", "def calc_metric(cfg, predictions, rows, pre): return 1")
    competition(["1 2"] * ROWS)
    for name in "ab":
        stage(name, pd.DataFrame({"id": IDS, "y": f"{ord(name)} 3", "area": 0.5, "fold": FOLDS}), metric="any")
    with pytest.raises(UsageError, match="The text in y can be neither averaged nor voted on"):
        blend(["output/a", "output/b"], "blend")


def test_several_key_columns_join_the_members(folder):
    keys = pd.DataFrame({"shopper": [f"0{row // 6}" for row in range(ROWS)], "shop": np.arange(ROWS) % 6})
    y = np.random.default_rng(0).normal(size=ROWS)
    keys.assign(y=y, fold=FOLDS).to_csv("train.csv", index=False)
    keys.to_csv("test.csv", index=False)
    keys[::-1].assign(y=0.5).to_csv("sample.csv", index=False)
    own = keys.assign(y=y + 1).sample(frac=1, random_state=0)
    stage("a", own.assign(fold=FOLDS[own.index]), own, id_col=["shopper", "shop"])
    keys.assign(pred=y - 1).rename(columns=str.title)[::-1].to_csv("other.csv", index=False)

    made = blend(["output/a"], "blend", outside=[["other.csv", "other.csv"]])
    assert made.score == pytest.approx(0, abs=1e-9)
    submission = pd.read_csv("blend/submission.csv", dtype={"shopper": str})
    pd.testing.assert_frame_equal(submission, keys.assign(y=y)[::-1].reset_index(drop=True))


def outside(name, **columns):
    pd.DataFrame({"id": IDS, **columns}).to_csv(f"{name}_oof.csv", index=False)
    pd.DataFrame({"id": ["t" + name for name in IDS], **columns}).to_csv(f"{name}_test.csv", index=False)
    return [f"{name}_oof.csv", f"{name}_test.csv"]


def config_with_tables(**values):
    tables = {"train_df": "train.csv", "test_df": "test.csv", "sample_submission": "sample.csv"}
    return load_config(["-C", "cfg_toy"], overrides=tables | values)


@pytest.mark.parametrize("classes", [["01", "02", "10"], ["FALSE", "TRUE"], ["4.1", "4.10", "4.2"]])
def test_a_vote_is_not_split_between_the_spellings_of_a_class(folder, classes):
    y = np.resize(classes, ROWS)
    competition(y)
    votes = [np.where(np.arange(ROWS) % 4 == own, np.roll(y, 1), y) for own in range(3)]
    member("a", votes[0], metric="accuracy")
    made = blend(["output/a"], "blend", "mean", outside=[outside("b", y=votes[1]), outside("c", y=votes[2])])
    assert made.score == 1
    assert submitted() == y.tolist()


def test_outside_files_alone_vote_under_any_name(folder):
    y = np.resize([3, 5, 7], ROWS)
    competition(y)
    files = [outside(f"m{own}", pred=np.where(np.arange(ROWS) % 4 == own, np.roll(y, 1), y)) for own in range(3)]
    assert blend([], "blend", "mean", outside=files, cfg=config_with_tables(metric="accuracy")).score == 1


def test_the_order_of_an_outside_files_columns_does_not_pick_the_positive_class(folder):
    is_defect = np.arange(ROWS) % 2
    competition(np.array(["ok", "defect"])[is_defect])
    folder.append("configs/cfg_toy.py", "cfg.classes = ['ok', 'defect']")
    files = outside("a", y_defect=0.25 + is_defect / 2, y_ok=0.75 - is_defect / 2)
    blend([], "blend", outside=[files], cfg=config_with_tables(metric="roc_auc"))
    assert submitted()[:2] == ["0.25", "0.75"]

    competition(is_defect)
    member("b", 0.3 + 0.1 * is_defect, metric="roc_auc")
    files = outside("a", y_1=0.25 + is_defect / 2, y_0=0.75 - is_defect / 2)
    assert blend(["output/b"], "blend", "mean", outside=[files]).score == 1


def test_labels_and_fractions_are_averaged_and_cut_in_either_order(folder):
    y = np.arange(ROWS) // 15
    competition(y)
    errors = np.random.default_rng(0).normal(0, 0.6, (2, ROWS))
    member("a", (y + errors[0]).round().clip(0, 3), metric="qwk")
    member("b", y + errors[1], metric="qwk")
    scores = [
        blend([f"output/{name}" for name in order], order, "mean", thresholds=True).score for order in ("ab", "ba")
    ]
    assert scores[0] == pytest.approx(scores[1])
    assert submitted("ab") == submitted("ba")


def test_text_that_to_submission_needs_and_members_differ_in_is_named(folder):
    folder.append("postprocess/pp_stock.py", "def to_submission(cfg, p): return p[['id']].assign(y=p['code'])")
    competition(np.linspace(0, 1, ROWS))
    for name in "ab":
        oof = pd.DataFrame({"id": IDS, "y": 0.5, "code": f"{ord(name)} 3", "fold": FOLDS})
        stage(name, oof, oof.drop(columns="fold").assign(id="t" + oof["id"]))
    with pytest.raises(UsageError, match="The text in code can be neither"):
        blend(["output/a", "output/b"], "blend", "mean")


def test_an_own_metric_named_iou_keeps_the_columns_that_it_reads(folder):
    folder.write("metrics.py", "def calc_metric(cfg, predictions, rows, pre): return predictions['length'].mean()")
    competition(np.arange(ROWS) / 2)
    stage("a", pd.DataFrame({"id": IDS, "y": 0.5, "length": 4.0, "fold": FOLDS}), metric="iou")
    assert Experiment.load("output/a").stored_summary.score == 4
