"""Write one self-contained HTML page on experiments and sweeps, finished or not."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="experiments, sweeps, or folders that hold them (output/)")
    add("-o", "--out", default="output/report.html", metavar="FILE.html", help="the page (output/report.html)")
    add("--resamples", type=int, help="for the intervals of the gaps, as in compare; 0 leaves them out")


def run(args: argparse.Namespace) -> None:
    from foldwise.core.console import warn
    from foldwise.workflow.report import report

    written = report(args.runs, args.out, **({} if args.resamples is None else {"resamples": args.resamples}))
    for note in written.notes:
        warn(note)
    print(f"Wrote {written.path} ({written.path.stat().st_size / 1e6:.1f} MB). It opens in a browser, offline.")
