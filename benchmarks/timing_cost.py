"""What watching costs, as shares of the step of a small MLP (64-256-256-10, batch 32), by CPU time on one thread.

The timing is far cheaper than two runs differ by chance, so it is run by itself, around steps that do nothing.
"""

import logging
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from foldwise.config.options import Config
from foldwise.core.console import logger
from foldwise.core.files import write_json
from foldwise.engine.monitor.monitor import Monitor
from foldwise.engine.process.context import Position, context
from foldwise.engine.step.progress import Progress
from foldwise.store.log import RunLog
from foldwise.store.run_folder import RunFolder
from foldwise.sync.trackers.process import TrackerProcess

STEPS_IN_AN_EPOCH, ROUNDS, LOGGED_STEPS = 100, 7, 20_000
net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(net.parameters(), fused=True)


def seconds_a_step(epoch: Callable[[], None], epochs: int) -> float:
    start = time.process_time()
    for _ in range(epochs):
        epoch()
    return (time.process_time() - start) / (epochs * STEPS_IN_AN_EPOCH)


def plain_epoch() -> None:
    x, y = torch.randn(32, 64), torch.randint(10, (32,))
    for _ in range(STEPS_IN_AN_EPOCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()


def empty_steps() -> Iterator[Any]:
    yield from [SimpleNamespace(samples=32)] * STEPS_IN_AN_EPOCH


def timed_epoch(monitor: Monitor) -> None:
    """Every call that timing adds to train.py and to the monitor."""
    for number, _ in enumerate(monitor.timed(empty_steps(), net), 1):
        for phase in ("forward", "backward", "update", "saving"):
            monitor.lap(phase)
        monitor._period_ends = number == STEPS_IN_AN_EPOCH or monitor._progress.due("val")
    monitor._log_times()


def tensorboard_seconds(run: RunFolder, steps: int) -> float:
    log = RunLog(run)
    write_json(run.config, {"name": "cost"})
    for step in range(1, steps + 1):
        log.start_step(step)
        log.write({"epoch": 0, "curr_step": 32 * step, "lr": 1e-3 / step, "loss": 1 / step, "grad_norm": step**-0.5})
    log.flush()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    tracker = TrackerProcess("tensorboard", run)
    tracker.begin("cost", 0)
    tracker.end(finished=True)
    tracker.wait(time.monotonic() + 600)
    tracker.kill()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    torch.set_num_threads(1)
    logger.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cfg = Config(rank=0, world_size=1, device="cpu", autocast_dtype=None, run_dir=folder)
        context.open(cfg, RunLog(RunFolder(folder, 0)), Position())
        monitor = Monitor(cfg, Progress(cfg), None)
        plain_epoch()
        rounds = [
            (seconds_a_step(plain_epoch, 3), seconds_a_step(lambda: timed_epoch(monitor), 100)) for _ in range(ROUNDS)
        ]
        step, timing = map(statistics.median, zip(*rounds, strict=True))
        shares = [cost / whole for whole, cost in rounds]
        print(f"a step: {step * 1e6:.0f} us")
        print(
            f"timing: {timing * 1e6:.1f} us, {statistics.median(shares):.2%} ({min(shares):.2%} to {max(shares):.2%})"
        )
        start = tensorboard_seconds(RunFolder(folder, 1), 1)
        each = (tensorboard_seconds(RunFolder(folder, 2), LOGGED_STEPS) - start) / LOGGED_STEPS
        print(f"TensorBoard, in its own process: {start:.2f} s to start, then {each * 1e6:.0f} us, {each / step:.1%}")


if __name__ == "__main__":
    main()
