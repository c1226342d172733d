"""CPU time and peak memory of `compare` and `report` on two experiments of many float16 masks of 512 x 512.

The temporary folder needs 2.1 MB for each mask.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from foldwise.predictions.arrays import as_cells
from foldwise.predictions.masks.run_length import rle_encode
from foldwise.predictions.table import Predictions
from foldwise.workflow.jobs.project import ProjectSpec
from foldwise.workflow.summary import write_summary

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import Project
from staged import stage_run

DIFFERENT_MASKS = 50


def disc(radius: float) -> np.ndarray:
    y, x = np.ogrid[:512, :512]
    return (0.5 + (radius - np.hypot(y - 256, x - 256)) / 20).clip(0, 1).astype(np.float16)


def lay_out(rows: int) -> None:
    random = np.random.default_rng(0)
    radii = random.uniform(20, 200, DIFFERENT_MASKS)
    chosen = random.integers(DIFFERENT_MASKS, size=rows)
    texts = np.array([rle_encode(disc(radius) > 0.5) for radius in radii], object)
    train = pd.DataFrame({"id": np.arange(rows), "y": texts[chosen], "fold": np.arange(rows) % 5})
    train.to_csv("train.csv", index=False)
    for name in ("first", "second"):
        masks = as_cells([disc(radius + random.normal(0, 5)) for radius in radii])
        for fold, part in train.assign(y=masks[chosen]).groupby("fold"):
            overrides = {"name": name, "train_df": "train.csv", "metric": "dice", "fold": int(fold)}
            cfg = ProjectSpec(Path.cwd(), "cfg_toy", overrides).load()
            Predictions.from_frame(part[["id", "y"]], cfg).save(stage_run(cfg).predictions("val"))
        write_summary(Path("output", name))


def measure(command: str) -> str:
    """The memory is that which no file stands behind, looked at 20 times a second."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = psutil.Popen([sys.executable, "-m", "foldwise", command], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    assert process.returncode == 0
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{seconds:.1f} s, {peak / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Project(folder, python=None)
        lay_out(args.rows)
        print("compare:", measure("compare"))
        print("compare again:", measure("compare"))
        print("report:", measure("report"), f"for a page of {Path('output/report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
