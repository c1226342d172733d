"""CPU time and peak memory of `foldwise compare` on many experiments of five folds, start-up included."""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from foldwise.core.files import sha256

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import Project
from staged import stage

# A child's peak memory starts at its parent's, so a small process stands in between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1000)
"""


def measure(*words: str) -> tuple[float, float]:
    """The CPU seconds and peak megabytes of one foldwise command."""
    command = [sys.executable, "-c", METER, sys.executable, "-m", "foldwise", *words]
    seconds, megabytes = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(seconds), float(megabytes)


def lay_out(experiments: int, rows: int) -> None:
    """One experiment is staged. The others are copies with their own learning rate, OOF and score."""
    random = np.random.default_rng(0)
    train = pd.DataFrame({"id": np.arange(rows), "y": random.normal(size=rows), "fold": np.arange(rows) % 5})
    train.to_csv("train.csv", index=False)
    first = stage("exp0", train.assign(y=train.y + random.normal(size=rows)))
    for number in range(1, experiments):
        copy = Path(shutil.copytree(first, f"output/exp{number}"))
        error = random.uniform(1, 1.2) * random.normal(size=rows)
        train.assign(y=train.y + error).to_csv(copy / "oof.csv", index=False)
        summary = json.loads((copy / "cv.json").read_text()) | {"score": np.sqrt(np.mean(error**2))}
        summary["made_from"]["oof"] = sha256(copy / "oof.csv")
        (copy / "cv.json").write_text(json.dumps(summary))
        for file in copy.glob("fold*/run_seed0.json"):
            file.write_text(file.read_text().replace('"lr": 0.05', f'"lr": {number / 1000}'))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=200)
    parser.add_argument("--rows", type=int, default=10_000)
    args = parser.parse_args()
    cases = {
        "the listing alone": ["--resamples", "0"],
        "every gap tested, with no resampled scores stored": [],
        "every gap tested, with them stored, as cv leaves them": [],
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Project(folder, None).root):
        lay_out(args.experiments, args.rows)
        print(f"{args.experiments} experiments x {args.rows:,} rows")
        for name, flags in cases.items():
            seconds, megabytes = measure("compare", *flags)
            print(f"{name}: {seconds:.2f} CPU s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
