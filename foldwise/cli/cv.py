"""Train folds x seeds, and write oof.csv, cv.json and submission.csv.

Finished runs are skipped and unfinished ones resumed, so the same command can be given again, or on several machines
that share the folder. Any other flag overrides a key of the config, as for train.py.
"""

import argparse
from pathlib import Path
from typing import Any

from foldwise.core.errors import first_few

TAKES_OVERRIDES = True


def whole_numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes whole numbers such as 0,1,2, not {text!r}") from None


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=int, metavar="N", help="jobs at a time (one for each GPU, or 1 on a CPU)")
    add("--gpus", type=whole_numbers, metavar="0,1", help="the GPUs to use (all)")
    add("--gpus_per_job", "--gpus-per-job", type=int, default=1, metavar="N", help="ranks in each job (1)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-C", "--config", required=True, help="a module in configs/")
    add("--folds", type=whole_numbers, metavar="0,1", help="the folds to train (all); -1 trains on all rows")
    add("--seeds", type=whole_numbers, metavar="0,1", help="the seeds to train (the config's, or 0)")
    add_device_arguments(parser)
    add("--retries", type=int, default=2, metavar="N", help="how often to try a crashed run again (2)")
    add("--pause", type=float, default=10.0, metavar="SECONDS", help="before the first retry; it doubles (10)")


def run(args: argparse.Namespace) -> None:
    from foldwise.config.loading import load_config
    from foldwise.workflow.cv import cross_validate

    cfg = load_config(["-C", args.config, *args.overrides])
    options = {name: getattr(args, name) for name in ("jobs", "gpus", "gpus_per_job", "retries", "pause")}
    try:
        done = cross_validate(cfg, args.folds, args.seeds, **options)
    except KeyboardInterrupt:
        print("Stopped. Give the same command again to go on.")
        raise
    if done.passed_over:
        print(f"Passed over, since another process holds them: {first_few(done.passed_over)}.")
    if done.summary:
        _tell(done.summary, Path(str(cfg.output_dir)))
    elif not done.failure:
        print("No fold has finished here, so there is no OOF.")
    if done.failure:
        raise done.failure


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"


def _tell(summary: dict[str, Any], path: Path) -> None:
    how = f"pooled over {summary['rows']:,} rows" if summary["pooled"] else "the mean of the folds"
    print(f"\n{summary['metric'] or 'score'} {_figure(summary['score'])}, {how}")
    for kind in ("fold", "seed"):
        if len(scores := summary[f"{kind}s"]) > 1:
            each = "  ".join(f"{key}: {_figure(score)}" for key, score in scores.items())
            print(f"  by {kind}  {each}  (std {_figure(summary[f'{kind}_std'])})")
    if summary["partial"]:
        runs = [run for run in summary["missing_runs"] if run["fold"] not in summary["missing_folds"]]
        lacks = [f"fold {fold}" for fold in summary["missing_folds"]]
        lacks += [f"fold {run['fold']} seed {run['seed']}" for run in runs]
        lacks += [f"{summary['missing_rows']:,} of the table's rows"] * bool(summary["missing_rows"])
        print(f"The OOF is partial. It lacks {first_few(lacks, 8)}.")
    written = [name for name in ("oof.csv", "cv.json", "submission.csv") if (path / name).exists()]
    print(f"Wrote {', '.join(written)} in {path}, from {len(summary['runs'])} run(s).")
