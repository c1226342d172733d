"""Pack an experiment or a blend into a folder whose predict.py runs offline, as a code competition needs."""

import argparse
import shlex
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="an experiment's output_dir, or a blend's folder")
    add("-o", "--out", required=True, metavar="DIR", help="a new folder, or an earlier bundle to replace")
    add("--no_trial", "--no-trial", action="store_true", help="do not try the bundle offline on a few rows")


def run(args: argparse.Namespace) -> None:
    from foldwise.core.secrets import scrub
    from foldwise.workflow.bundle import bundle

    made = bundle(args.run, args.out, trial=not args.no_trial)
    for doubt in made.doubts:
        print(scrub(f"warning: {doubt}"), file=sys.stderr)
    tried = "" if args.no_trial or made.doubts else ", and tried it offline"
    print(
        f"Wrote {made.folder} ({made.runs} run{'s' * (made.runs > 1)}, {made.size / 1e6:,.1f} MB){tried}. To predict:"
    )
    flags = ["--test_df", "test.csv", "--sample_submission", "sample_submission.csv", "-o", "submission.csv"]
    flags += [word for name in made.outside for word in ("--outside", f"{name}=FILE")]
    print(f"\n  {shlex.join(['python', str(made.folder / 'predict.py'), *flags])}")
