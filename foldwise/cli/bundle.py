"""Pack an experiment or a blend into a folder whose predict.py runs offline, as a code competition needs."""

import argparse
import shlex
import sys
from typing import TYPE_CHECKING

from foldwise.cli._shared import add_table_encoding, counted
from foldwise.core.secrets import scrub

if TYPE_CHECKING:
    from foldwise.workflow.bundle import Bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="an experiment's output_dir, or a blend's folder")
    add("-o", "--out", required=True, metavar="DIR", help="a new folder, or an earlier bundle to replace")
    add("--no_trial", "--no-trial", action="store_true", help="do not try the bundle offline on a few rows")
    add_table_encoding(parser)


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.bundle import bundle

    made = bundle(args.run, args.out, trial=not args.no_trial, table_encoding=args.table_encoding)
    for doubt in made.doubts:
        print(scrub(f"warning: {doubt}"), file=sys.stderr)
    done = f"Wrote {made.folder} ({counted(made.runs, 'run')}, {made.size / 1e6:,.1f} MB)"
    if not args.no_trial and not made.doubts:
        done += ", and tried it offline"
    print(f"{done}. To predict:\n\n  {_predict_command(made, args.table_encoding)}")


def _predict_command(made: "Bundle", table_encoding: str | None) -> str:
    words = ["python", str(made.folder / "predict.py")]
    words += ["--test_df", "test.csv", "--sample_submission", "sample_submission.csv", "-o", "submission.csv"]
    for name in made.outside:
        words += ["--outside", f"{name}=FILE"]
    if table_encoding:
        words += ["--table_encoding", table_encoding]
    return shlex.join(words)
