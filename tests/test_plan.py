"""The plan for each thing that a command may want and find, with no file and no process. See also test_runs.py."""

from dataclasses import replace
from pathlib import Path

import pytest

from foldwise.core.errors import NewerFormat, UsageError
from foldwise.store.identity import MICRO_BATCHES_A_STEP
from foldwise.store.identity.changes import prediction_values
from foldwise.store.plan import Action, Found, Wanted, is_current, make_plan
from foldwise.store.records import Fingerprint, Manifest, TrainingSummary
from foldwise.store.run_folder import RunFolder

FOLDER = RunFolder(Path("nowhere/fold0"), 1)
LAST = FOLDER.checkpoint("last")
PARTS = Fingerprint({"lr": 0.1, MICRO_BATCHES_A_STEP: 2}, {"metric": "rmse"}, {}, {})
MANIFEST = Manifest(
    id="one",
    started=0.0,
    seed=1,
    seed_drawn=False,
    fold=0,
    config="cfg_x",
    fingerprint="f",
    parts=PARTS,
    predicted_with=prediction_values(PARTS),
    world_size=2,
    inference_only=False,
    resume_from=None,
    bucket=None,
)

EMPTY = Found(FOLDER)
UNFINISHED = Found(FOLDER, MANIFEST, has_states=True)
TRAINED = Found(FOLDER, replace(MANIFEST, trained=TrainingSummary(steps=5)), entries=frozenset([LAST]))
FINISHED = replace(TRAINED, finished=True)

SAME = Wanted(PARTS, world_size=2)
OTHER_LR = replace(SAME, fingerprint=replace(PARTS, weights=PARTS.weights | {"lr": 0.2}))
OTHER_METRIC = replace(SAME, fingerprint=replace(PARTS, score={"metric": "mae"}))
ONE_RANK = Wanted(replace(PARTS, weights=PARTS.weights | {MICRO_BATCHES_A_STEP: 1}), world_size=1)
OUTSIDE_WEIGHTS = replace(SAME, train=False, pretrained="other.pth", pretrained_exists=True)
OTHER_WEIGHTS = replace(
    OUTSIDE_WEIGHTS, fingerprint=replace(PARTS, weights=PARTS.weights | {"pretrained_weights": ["#other"]})
)


@pytest.mark.parametrize(
    ("wanted", "found", "action", "replaces", "reason"),
    [
        (SAME, EMPTY, Action.TRAIN, True, "they have no manifest"),
        (SAME, UNFINISHED, Action.RESUME, False, ""),
        (SAME, TRAINED, Action.PREDICT, False, ""),
        (SAME, FINISHED, Action.NOTHING, False, ""),
        (replace(SAME, resume="never"), FINISHED, Action.TRAIN, True, "resume is never"),
        (OTHER_LR, UNFINISHED, Action.TRAIN, True, "lr 0.1 -> 0.2"),
        (OTHER_LR, FINISHED, Action.TRAIN, True, "lr 0.1 -> 0.2"),
        (replace(OTHER_LR, resume="always"), UNFINISHED, Action.RESUME, False, ""),
        (replace(OTHER_LR, train=False), FINISHED, Action.PREDICT, False, ""),
        (OTHER_METRIC, UNFINISHED, Action.RESUME, False, ""),
        (OTHER_METRIC, FINISHED, Action.PREDICT, False, "metric 'rmse' -> 'mae'"),
        (replace(OTHER_METRIC, score_decides_weights=True), FINISHED, Action.TRAIN, True, "metric 'rmse' -> 'mae'"),
        (OUTSIDE_WEIGHTS, EMPTY, Action.PREDICT, True, "this predicts with pretrained_weights"),
    ],
)
def test_the_plan(wanted, found, action, replaces, reason):
    plan = make_plan(wanted, found)
    assert (plan.action, plan.replaces, plan.reason) == (action, replaces, reason)


def test_a_finished_run_goes_on_or_predicts_from_its_own_checkpoint():
    assert make_plan(replace(OTHER_LR, resume="always"), FINISHED).start_from == LAST
    assert make_plan(OTHER_METRIC, FINISHED).weights == LAST


@pytest.mark.parametrize(
    ("wanted", "found", "words"),
    [
        (ONE_RANK, UNFINISHED, "give --grad_accumulation 2"),
        (OTHER_METRIC, replace(FINISHED, entries=frozenset()), "kept no"),
        (replace(SAME, train=False), UNFINISHED, "has not finished"),
        (replace(SAME, train=False), EMPTY, "pretrained_weights is not set"),
        (OTHER_WEIGHTS, FINISHED, "would displace"),
        (OTHER_WEIGHTS, UNFINISHED, "would displace"),
        (OTHER_LR, replace(FINISHED, own_pretrained=LAST), "a file that this run would replace"),
    ],
)
def test_what_cannot_be_done_is_refused_and_is_not_current(wanted, found, words):
    with pytest.raises(UsageError, match=words):
        make_plan(wanted, found)
    assert not is_current(wanted, found)


def test_only_a_finished_run_with_the_same_settings_is_current():
    assert [is_current(SAME, found) for found in (EMPTY, UNFINISHED, TRAINED, FINISHED)] == [False, False, False, True]
    assert not is_current(OTHER_METRIC, FINISHED)


def test_a_manifest_comes_back_as_it_was_written_and_a_damaged_or_newer_one_is_named():
    content = TRAINED.manifest.to_json()
    assert Manifest.from_json(content, "run.json") == TRAINED.manifest
    assert "trained" not in MANIFEST.to_json()
    with pytest.raises(UsageError, match=r"run\.json is damaged: it lacks parts"):
        Manifest.from_json({key: value for key, value in content.items() if key != "parts"}, "run.json")
    with pytest.raises(NewerFormat):
        Manifest.from_json({"format": 99}, "run.json")
