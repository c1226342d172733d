"""Time `foldwise report` on 50 runs of 100,000 logged steps each, and weigh its page.

The runs are made up: 10 experiments of 5 folds, with logs of the engine's layout and predictions for 20,000 rows.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from foldwise.config.loading import load_config

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from staged import stage_run

ROOT = Path(__file__).resolve().parent.parent
FOLDS = 5
ROWS = 20_000
EPOCHS = 100
TIMES = ("data", "forward", "backward", "update", "evaluation", "saving", "samples", "samples_per_second")
random = np.random.default_rng(0)


def write_log(path: Path, steps: int) -> None:
    with path.open("w") as file:
        noise = random.lognormal(0, 0.2, (steps, 2)).tolist()
        for step, (loss_noise, grad_norm) in enumerate(noise, 1):
            line = {"step": step, "epoch": (step - 1) * EPOCHS // steps, "curr_step": 32 * step, "lr": 1e-3 / step**0.5}
            line |= {"loss": 2 * loss_noise / step**0.2, "grad_norm": grad_norm}
            line["grad_norm_after_clip"] = min(grad_norm, 1.0)
            line["batch_weight"] = 32.0
            if step % (steps // EPOCHS) == 0:
                line |= dict.fromkeys(["epoch_loss", "val_loss", "val_score", "val_rmse"], line["loss"])
                line |= {f"time/{name}": round(grad_norm, 6) for name in TIMES}
            print(json.dumps(line), file=file)


def write_run(number: int, fold: int, table: pd.DataFrame) -> None:
    overrides = {"name": f"experiment_{number}", "lr": 1e-3 * (1 + number), "fold": fold, "seed": 0, "metric": "rmse"}
    overrides |= {"train_df": "train.csv", "id_col": "id", "target_cols": ["y"], "log_level": "error"}
    cfg = load_config(["-C", "cfg_digits"], ROOT, overrides)
    rows = table[table.fold == fold]
    errors = random.normal(0, 0.3 + 0.01 * number, len(rows))
    run = stage_run(cfg, score=float(np.sqrt(np.mean(errors**2))))
    os.link(f"log{fold}", run.log)  # each is read all the same
    rows[["id"]].assign(y=rows.y + errors).to_csv(run.predictions("val"), index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=10)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        table = pd.DataFrame({"id": range(ROWS), "y": random.normal(size=ROWS), "fold": np.arange(ROWS) % FOLDS})
        table.to_csv("train.csv", index=False)
        for fold in range(FOLDS):
            write_log(Path(f"log{fold}"), args.steps)
            for number in range(args.experiments):
                write_run(number, fold, table)
        logs = sum(log.stat().st_size for log in Path("output").rglob("log_seed*"))

        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "foldwise", "report", "-o", "report.html"], check=True)
        seconds = time.perf_counter() - began
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{args.experiments * FOLDS} runs of {args.steps:,} steps, {logs / 1e6:,.0f} MB of logs: "
            f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {seconds:.1f} s by the clock; "
            f"{Path('report.html').stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
