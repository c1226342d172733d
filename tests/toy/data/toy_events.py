"""Tests steer the toy plug-ins through the environment, which is no part of a fingerprint."""

import json
import os
import signal
import time
from pathlib import Path

from foldwise.sync import views

if not os.environ.get("TOY_CHART"):  # the history's picture takes a third of a toy run's time
    views.ChartProcess = lambda: None


def happen(where, cfg, **facts):
    """TOY_TRACE names a file that gets a line for each call.

    TOY_AT="forward:40:kill:1" acts in the forward pass once 40 samples are seen, on rank 1 (on all, if left out).
    """
    if trace := os.environ.get("TOY_TRACE"):
        line = {"where": where, "rank": cfg.rank, "pid": os.getpid(), "epoch": cfg.curr_epoch, "seen": cfg.curr_step}
        with open(trace, "a") as file:
            file.write(json.dumps(line | facts) + "\n")
    place, samples, action, rank = [*os.environ.get("TOY_AT", "::").split(":"), cfg.rank][:4]
    if place != where or cfg.curr_step < int(samples) or int(rank) != cfg.rank:
        return
    if where == "forward" and action != "raise":
        cfg.neptune_run.sync()  # quick steps are logged together, and tests look for the last ones
    if action == "kill":
        time.sleep(0.2)  # for the state that is being written
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "raise":
        raise KeyError("the plug-in's own fault")
    elif action == "wait":  # until the test says go
        Path(f"waiting{cfg.rank}").touch()
        while not Path("go").exists():
            time.sleep(0.01)
