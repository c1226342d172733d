"""The checkpoints hold the weights that were scored, whatever an edited train.py does to the model."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

from harness import ROOT, largest_difference
from reference import Reference, traced_steps
from twins import assert_twins

TOY = ["-C", "cfg_toy", "--epochs", 4, "--schedule", "constant"]
TRACE = {"TOY_TRACE": "trace"}
KILLED = -9
SCHEDULE_FREE = """
import schedulefree

def get_optimizer(model, cfg):
    return schedulefree.AdamWScheduleFree(get_parameter_groups(model, cfg))
"""


def apply_documented_edit(project, heading):
    diff = re.search(rf"### {heading}\n.*?```diff\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1]
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        project.edit("train.py", old, "".join(line[1:] for line in lines if line[0] != "-"))


def rmse_of(project, weights):
    reference = Reference(project)
    reference.net.load_state_dict(weights)
    rows = reference.table.query("fold == 0")
    return np.sqrt(np.mean((reference.predict(rows.index).detach().numpy() - rows.y) ** 2))


def assert_scored_is_shipped(project):
    run = project.run()
    assert run.result["score"] == pytest.approx(rmse_of(project, run.weights()), abs=1e-6)
    assert run.result["best"] == pytest.approx(rmse_of(project, run.weights("best")), abs=1e-6)
    project.foldwise("predict", "output/cfg_toy", "--test_df", "input/sample_toy/test_df.csv", "-o", "out.csv")
    assert pd.read_csv(project / "out.csv").y.tolist() == pytest.approx(run.table("predictions_test").y, abs=1e-6)


@pytest.mark.parametrize("ranks", [1, 2])
def test_swa_ships_the_mean_of_the_last_epochs(project, ranks):
    apply_documented_edit(project, "Stochastic weight averaging")
    project.train(*TOY, ranks=ranks, env=TRACE)

    reference, steps, seen = Reference(project), traced_steps(project), []
    reference.train(steps, after_step=lambda: seen.append({k: v.clone() for k, v in reference.weights.items()}))
    third, fourth = seen[len(steps) * 3 // 4 - 1], seen[-1]
    checkpoint = project.run().load("checkpoint_last")
    assert largest_difference(checkpoint["model"], {key: (third[key] + fourth[key]) / 2 for key in third}) < 1e-5
    assert largest_difference(checkpoint["raw_model"], fourth) < 1e-5
    assert largest_difference(third, fourth) > 1e-3
    assert_scored_is_shipped(project)


def test_a_schedule_free_optimizer_ships_what_it_evaluates(project):
    schedulefree = pytest.importorskip("schedulefree")
    project.append("utils.py", SCHEDULE_FREE)
    apply_documented_edit(project, "A schedule-free optimizer")
    project.train(*TOY, env=TRACE)

    reference = Reference(project)
    optimizer = schedulefree.AdamWScheduleFree(reference.net.parameters(), lr=0.05)
    optimizer.train()
    reference.train(traced_steps(project), optimizer)
    optimizer.eval()
    assert largest_difference(project.run().weights(), reference.weights) < 1e-4
    assert_scored_is_shipped(project)


@pytest.mark.parametrize("heading", ["Stochastic weight averaging", "A schedule-free optimizer"])
@pytest.mark.slow
def test_the_documented_edits_survive_kills(project, heading):
    if "schedule-free" in heading:
        pytest.importorskip("schedulefree")
        project.append("utils.py", SCHEDULE_FREE)
    apply_documented_edit(project, heading)
    project.train(*TOY, "--name", "twin")
    for moment in ("forward:96", "val:112", "test:0"):
        project.train(*TOY, env={"TOY_AT": f"{moment}:kill"}, status=KILLED)
    project.train(*TOY)
    assert_twins(project.run(), project.run("twin"))


HALVE = "{0}for parameter in net.parameters():\n{0}    parameter.data *= 0.5\n"


@pytest.mark.parametrize("flags", [[], ["--ema_decay", 0.5], ["--save_weights_only"]])
def test_weights_that_are_changed_after_the_run_is_marked_trained_are_shipped_too(project, flags):
    project.edit("train.py", "    return last_metrics\n", HALVE.format("    ") + "    return last_metrics\n")
    project.train(*TOY, *flags)
    assert project.run().result["score"] > 1.5 * project.run().result["best"]
    assert_scored_is_shipped(project)


def test_a_change_after_the_final_weights_are_settled_is_refused_and_nothing_is_trained_twice(project):
    project.edit(
        "train.py", '        if "test" in loaders:\n', HALVE.format(" " * 8) + '        if "test" in loaders:\n'
    )
    assert "changed the weights after run.load_final_weights" in project.train(*TOY, status=2).stderr
    assert not project.run().file("result", ".json").exists()
    assert "is trained, and predicts again" in project.train(*TOY).stdout
    assert_scored_is_shipped(project)


@pytest.mark.parametrize("flags", [[], ["--ema_decay", 0.5, "--batchnorm", "--channels_last"]])
def test_an_unedited_run_validates_once_an_epoch_and_keeps_its_checkpoint(project, flags):
    project.train(*TOY, *flags, env=TRACE)
    assert (project / "trace").read_text().count('"where": "val"') == 4 * 4
    assert ("raw_model" in torch.load(project.run().file("checkpoint_last", ".pth"))) == bool(flags)
