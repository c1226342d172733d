"""What users may do to utils.py and to `cfg`, and what importing the package does to their process."""

import json
import re

import pytest
import torch

from harness import largest_difference
from reference import Reference, traced_steps
from twins import EVERYTHING, assert_twins

IMPORT_EVERYTHING = """
import atexit, csv, importlib, json, os, pkgutil, signal, sys, threading
import foldwise

effects = []

def watch(owner, name):
    real = getattr(owner, name)
    def watched(*arguments, **named):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("foldwise"):
            effects.append(f"{caller} calls {name}")
        return real(*arguments, **named)
    setattr(owner, name, watched)

watch(os, "register_at_fork"), watch(csv, "field_size_limit"), watch(signal, "signal")
watch(atexit, "register"), watch(threading.Thread, "start")
for module in pkgutil.walk_packages(foldwise.__path__, "foldwise."):
    if not module.name.endswith("__main__") and ".trackers." not in module.name:
        importlib.import_module(module.name)
with foldwise.clean_exit():
    print(json.dumps(effects))
"""


def test_the_examples_in_utils_train_as_plain_torch_does(project):
    source = (project / "utils.py").read_text()
    source, examples = re.subn(
        r"    # .* of your own.*:\n((?:    # .*\n)+)", lambda found: found[1].replace("    # ", "    "), source
    )
    assert examples == 3
    project.write("utils.py", source)
    project.train("-C", "cfg_toy", "--weight_decay", 0.1, env={"TOY_TRACE": "trace"})

    reference = Reference(project)
    groups = [
        {"params": reference.net.head.parameters(), "lr": 0.05, "weight_decay": 0.0},
        {"params": reference.net.backbone.parameters(), "lr": 0.005, "weight_decay": 0.1},
    ]
    optimizer = torch.optim.NAdam(groups, betas=(0.9, 0.98), decoupled_weight_decay=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.005], total_steps=14)
    reference.train(traced_steps(project), optimizer, after_step=scheduler.step)
    assert largest_difference(project.run().weights(), reference.net.state_dict()) < 1e-6


@pytest.mark.parametrize("workers", [0, 1])
def test_a_model_that_overwrites_the_runs_values_on_cfg_disturbs_nothing(project, workers):
    project.append(
        "models/mdl_toy.py",
        """
        import os

        class Net(Net):
            def forward(self, batch):
                output = super().forward(batch)
                if os.environ.get("OVERWRITE"):
                    cfg = self.cfg
                    cfg.curr_epoch, cfg.curr_step, cfg.curr_stage, cfg.neptune_run = 99, -1, "test", None
                return output
        """,
    )
    flags = [*EVERYTHING, "--adv_start_epoch", 1, "--num_workers", workers]
    project.train(*flags, "--name", "twin")
    project.train(*flags, env={"OVERWRITE": 1})
    assert_twins(project.run(), project.run("twin"))


def test_a_loop_without_the_monitors_timing_still_logs_each_step(project):
    project.edit("train.py", "monitor.timed(feed.steps(progress), net)", "feed.steps(progress)")
    project.train("-C", "cfg_toy")
    assert [line["step"] for line in project.run().log if "loss" in line] == list(range(1, 15))


def test_a_second_accumulator_makes_its_own_first_pass_over_a_step(project):
    second = """
        for batch, _ in other.micro_batches(step):
            other.weighted_loss(net(batch)).backward()
        cfg.neptune_run["other_loss"] = other.read()[0]["loss"]
"""
    project.edit("train.py", "    ema = fw.EMA", "    other = fw.Accumulator(cfg, net, model)\n    ema = fw.EMA")
    project.edit("train.py", '                monitor.lap("backward")\n', second)
    project.train("-C", "cfg_toy")
    assert project.run().logged("other_loss") == project.run().logged("loss")


def test_what_train_py_adds_to_the_summary_stays_in_the_result(project):
    project.edit("train.py", "progress.summary()", 'progress.summary() | {"mine": 2 * progress.summary()["steps"]}')
    project.train("-C", "cfg_toy")
    project.train("-C", "cfg_toy", "--metric", "mae")
    assert (project.run().result["mine"], project.run().result["steps"]) == (28, 14)


def test_a_submission_py_that_is_a_notebooks_export_is_left_alone(project):
    project.write("submission.py", "!pip install timm")
    project.train("-C", "cfg_toy")
    assert len(project.run().table("submission")) == 9


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plug_in_reads_its_own_tables_in_the_configs_encoding(project, workers):
    project.append("utils.py", "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)")
    (project / "towns.csv").write_bytes("town\nŁódź\n".encode("cp1250"))
    project.append(
        "data/ds_toy.py",
        """
        import foldwise as fw

        class CustomDataset(CustomDataset):
            def __getitem__(self, index):
                assert fw.read_table("towns.csv")["town"].tolist() == ["Łódź"]
                return super().__getitem__(index)
        """,
    )
    flags = ["-C", "cfg_toy", "--epochs", 1, "--val", False, "--test", False]
    assert "towns.csv, line 2: not UTF-8" in project.train(*flags, status=2).stderr
    project.train(*flags, "--table_encoding", "cp1250", "--num_workers", workers)


def test_importing_the_package_changes_nothing_in_the_process(project):
    """The signal handlers of clean_exit show that an effect would be seen."""
    project.write("script.py", IMPORT_EVERYTHING)
    effects = json.loads(project.spawn("script.py").wait().stdout)
    assert effects == ["foldwise.engine.process.signals calls signal"] * 2
