"""Try every stage of a config on a few batches, and audit its tables.

It leaves no run behind, and reaches no bucket or tracker. Other flags override the config, as for train.py.
"""

import argparse
from typing import TYPE_CHECKING

from foldwise.cli._shared import counted

if TYPE_CHECKING:
    from foldwise.workflow.check import Checked

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-C", "--config", required=True, help="the config to check")
    add("--rows", type=int, help="rows to take from each table or stream (two steps' worth, and at least 32)")
    add("--ranks", type=int, default=1, help="run this many processes under torchrun (1)")


def run(args: argparse.Namespace) -> int:
    from foldwise.config.loading import load_config
    from foldwise.workflow.check import check

    cfg = load_config(["-C", args.config, *args.overrides])
    checked = check(cfg, args.rows, args.ranks)
    for stage, words in checked.stages.items():
        print(f"  {stage:<11} {words}")
    for finding in checked.findings:
        print(f"{finding.level}: {finding.message}")
    print(f"{cfg.name} {_verdict(checked)}.")
    return checked.status


def _verdict(checked: "Checked") -> str:
    outcome = "passed"
    if checked.status:
        outcome = "failed"
    verdict = f"{outcome} the check in {checked.seconds:.0f} s"

    problems = []
    if checked.failure:
        problems.append("the error above in its dry run")
    levels = [finding.level for finding in checked.findings]
    for level in ("error", "warning"):
        if level in levels:
            problems.append(counted(levels.count(level), level))
    if problems:
        verdict += f", with {' and '.join(problems)}"
    return verdict
