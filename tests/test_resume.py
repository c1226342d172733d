"""Killed at any moment and started again, a run ends as its undisturbed twin does."""

import json
import shutil

import pytest
import torch

from harness import largest_difference
from reference import read_trace, traced_steps
from twins import EVERYTHING, assert_twins

TRACE = {"TOY_TRACE": "trace"}
KILLED = -9


def trained_again(project):
    return sorted({line["seen"] for line in read_trace(project, "forward")})


@pytest.mark.parametrize(("ranks", "moment"), [(1, "forward:44"), (1, "val:56"), (2, "forward:44"), (3, "forward:40")])
def test_a_killed_run_ends_bit_identical(project, ranks, moment):
    flags = [*EVERYTHING, "--save_steps", 1, "--num_workers", 2 if ranks == 1 else 0]
    project.train(*flags, "--name", "twin", ranks=ranks)
    project.train(*flags, ranks=ranks, env={"TOY_AT": f"{moment}:kill:0"}, status="failure")
    run = project.run()
    assert len(run.states) == 2
    assert not run.file("result", ".json").exists()

    assert "Resuming seed 1 after step" in project.train(*flags, ranks=ranks, env=TRACE).stdout
    assert trained_again(project)[0] >= 40
    assert_twins(run, project.run("twin"))
    assert not run.file("resume").exists()


def test_killed_in_the_final_prediction_it_predicts_again_and_does_not_train(project):
    project.train(*EVERYTHING, "--name", "twin")
    project.train(*EVERYTHING, env={"TOY_AT": "test:0:kill"}, status=KILLED)
    project.train(*EVERYTHING, env=TRACE)
    assert trained_again(project) == []
    assert_twins(project.run(), project.run("twin"))


def test_a_drawn_seed_is_resumed_and_then_a_new_one_is_drawn(project):
    flags = ["-C", "cfg_toy", "--seed", -1]
    project.train(*flags, env={"TOY_AT": "forward:40:kill"}, status=KILLED)
    seed = project.run().seed
    project.train(*flags, env=TRACE)
    assert project.run().result["seed"] == seed
    assert trained_again(project)[0] == 28
    project.train(*flags)
    assert len(list(project.run(seed=seed).folder.glob("result_seed*.json"))) == 2


def test_resuming_on_other_ranks_needs_the_same_step_and_says_so(project):
    flags = ["-C", "cfg_toy", "--noise", 0.3, "--dropout", 0.2, "--awp", "--save_steps", 1]
    project.train(*flags, "--name", "twin", ranks=2)
    project.train(*flags, ranks=2, env={"TOY_AT": "forward:44:kill:1"}, status="failure")
    run = project.run()
    before = sorted(run.folder.rglob("*"))

    assert "give --grad_accumulation 2" in project.train(*flags, status=2).stderr
    assert "3 ranks cannot" in project.train(*flags, ranks=3, status=2).stderr
    assert sorted(run.folder.rglob("*")) == before
    project.train(*flags, "--grad_accumulation", 2, env=TRACE)
    assert trained_again(project)[0] == 44
    assert largest_difference(run.weights(), project.run("twin").weights()) < 1e-6


def flip_a_byte(data):
    return data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], flip_a_byte])
def test_a_damaged_state_falls_back_to_the_one_before(project, damage):
    project.train(*EVERYTHING, "--name", "twin")
    project.train(*EVERYTHING, env={"TOY_AT": "forward:60:kill"}, status=KILLED)
    newest = project.run().states[-1]
    newest.write_bytes(damage(newest.read_bytes()))

    outcome = project.train(*EVERYTHING, env=TRACE)
    assert f"{newest.name} is damaged" in outcome.stderr
    assert trained_again(project)[0] == 28
    assert_twins(project.run(), project.run("twin"))


@pytest.mark.parametrize("what", ["state", "manifest"])
def test_a_newer_format_is_refused_and_left_alone(project, what):
    project.train("-C", "cfg_toy", env={"TOY_AT": "forward:40:kill"}, status=KILLED)
    run = project.run()
    if what == "state":
        torch.save(torch.load(run.states[-1], weights_only=True) | {"format": 99}, run.states[-1])
    else:
        run.file("run", ".json").write_text(json.dumps({"format": 99}))
    assert "has format 99" in project.train("-C", "cfg_toy", status=2).stderr
    assert len(run.states) == 1


def test_a_full_disk_is_told_and_leaves_the_earlier_state_whole(project):
    project.train(*EVERYTHING, "--name", "twin")
    project.train(*EVERYTHING, env={"TOY_AT": "forward:40:kill"}, status=KILLED)
    (state,) = project.run().states
    whole = state.read_bytes()
    project.append(
        "postprocess/pp_stock.py",
        """
        import os, resource
        if os.environ.get("LIMIT"):
            def post_process_pipeline(*args, stock=post_process_pipeline):
                resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["LIMIT"]), -1))
                return stock(*args)
        """,
    )
    outcome = project.train(*EVERYTHING, "--final_weights", "last", env={"LIMIT": len(whole) - 100}, status=1)
    assert "No space left" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert [file.read_bytes() for file in project.run().states] == [whole]
    assert not list(project.run().folder.rglob("*.partial"))
    project.train(*EVERYTHING, "--final_weights", "last")
    assert largest_difference(project.run().weights(), project.run("twin").weights()) == 0


SCORES = """
    SCORES = {}
    def calc_metric(cfg, *_):
        return SCORES[cfg.curr_epoch]
"""


def test_the_best_and_early_stopping_survive_a_resume_and_a_nan_score(project):
    project.write("metrics.py", SCORES.format('[0.2, 0.9, float("nan"), 0.5, 0.9, 1.0]'))
    flags = ["-C", "cfg_toy", "--metric", "None", "--epochs", 6, "--early_stopping", 3, "--keep_checkpoints", 4]
    flags += ["--final_weights", "best", "--report_best", 3]
    project.train(*flags, env={"TOY_AT": "forward:90:kill"}, status=KILLED)
    assert "Stopping early" in project.train(*flags).stdout

    run = project.run()
    assert (run.result["best_epoch"], run.result["steps"], run.result["stopped_early"]) == (1, 35, True)
    assert run.result["mean_of_best"] == pytest.approx((0.9 + 0.9 + 0.5) / 3)
    kept = sorted(file.name for file in run.folder.glob("checkpoint_step*"))
    assert kept == [f"checkpoint_step{step}_seed1.pth" for step in (14, 21, 28, 35)]
    assert largest_difference(run.weights("best"), run.weights("step14")) == 0
    assert largest_difference(run.weights("last"), run.weights("step35")) == 0
    assert run.result["val_loss"] == run.logged("val_loss")[1] != run.logged("val_loss")[-1]


@pytest.mark.parametrize("final_weights", ["last", "best"])
def test_once_a_metric_is_mended_the_same_command_goes_on(project, final_weights):
    flags = ["-C", "cfg_toy", "--metric", "None", "--epochs", 3, "--final_weights", final_weights]
    project.write("metrics.py", SCORES.format("[0.5]"))
    assert "IndexError" in project.train(*flags, status=1).stderr
    project.write("metrics.py", SCORES.format("[0.5, 0.7, 0.6]"))
    project.train(*flags, env=TRACE)
    assert trained_again(project)[0] == 56
    assert project.run().result["best_epoch"] == 1


def test_resume_always_goes_on_with_the_new_settings(project):
    flags = ["-C", "cfg_toy", "--schedule", "linear"]
    project.train(*flags, env={"TOY_AT": "forward:40:kill"}, status=KILLED)
    outcome = project.train(*flags, "--lr", 0.01, "--resume", "always")
    assert "lr 0.05 -> 0.01" in outcome.stderr
    rates = [(0.05 if step < 7 else 0.01) * (1 - step / 14) for step in range(14)]
    assert project.run().logged("lr") == pytest.approx(rates)


def test_resume_always_trains_a_finished_run_for_longer(project):
    flags = ["-C", "cfg_toy", "--schedule", "constant", "--noise", 0.2]
    project.train(*flags, "--epochs", 3, "--name", "twin")
    project.train(*flags)
    project.train(*flags, "--epochs", 3, "--resume", "always", env=TRACE)
    assert trained_again(project)[0] == 56
    assert largest_difference(project.run().weights(), project.run("twin").weights()) == 0
    assert list(project.run().folder.glob("replaced/*/result_seed1.json"))


def test_resume_from_takes_another_runs_state_and_its_seed(project):
    project.train("-C", "cfg_toy", "--noise", 0.2, "--name", "twin")
    project.train("-C", "cfg_toy", "--noise", 0.2, "--name", "old", env={"TOY_AT": "forward:40:kill"}, status=KILLED)
    shutil.move(project.run("old").file("resume"), project / "resume_seed1")
    project.train("-C", "cfg_toy", "--noise", 0.2, "--seed", -1, "--resume_from", "resume_seed1", env=TRACE)
    assert trained_again(project)[0] == 28
    assert largest_difference(project.run().weights(), project.run("twin").weights()) == 0
    assert "does not exist" in project.train("-C", "cfg_toy", "--resume_from", "nowhere", status=2).stderr
    assert project.run().result


def test_save_minutes_saves_within_an_epoch(project):
    project.train("-C", "cfg_toy", "--save_minutes", 1e-9, env={"TOY_AT": "forward:12:kill"}, status=KILLED)
    assert [file.name[:13] for file in project.run().states] == ["step000000002", "step000000003"]


def test_numpy_values_in_a_state_still_load_safely(project):
    project.append(
        "utils.py",
        """
        import numpy as np
        def get_scheduler(cfg, optimizer, total_steps, _):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / total_steps))
        """,
    )
    project.train("-C", "cfg_toy", env={"TOY_AT": "forward:40:kill"}, status=KILLED)
    project.train("-C", "cfg_toy")
    assert type(project.run().load("checkpoint_last")["optimizer"]["param_groups"][0]["lr"]) is float


def test_resume_always_with_no_step_left_keeps_a_last_checkpoint(project):
    project.train("-C", "cfg_toy")
    weights = project.run().weights()
    project.train("-C", "cfg_toy", "--noise", 0.1, "--resume", "always")
    assert largest_difference(project.run().weights(), weights) == 0


def test_resume_always_with_a_smaller_batch_repeats_no_row(project):
    flags = ["-C", "cfg_toy", "--epochs", 1, "--save_steps", 1]
    project.train(*flags, env=TRACE | {"TOY_AT": "forward:12:kill"}, status=KILLED)
    project.train(*flags, "--batch_size", 2, "--grad_accumulation", 2, "--resume", "always", env=TRACE)
    assert project.run().result["samples"] == len({name for ids in traced_steps(project) for name in ids}) == 28
