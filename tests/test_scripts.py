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


def test_importing_the_package_changes_nothing_in_the_process(project):
    """The signal handlers of clean_exit show that an effect would be seen."""
    project.write("script.py", IMPORT_EVERYTHING)
    effects = json.loads(project.spawn("script.py").wait().stdout)
    assert effects == ["foldwise.engine.process.signals calls signal"] * 2
