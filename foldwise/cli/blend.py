"""Blend experiments, and outside predictions too, on the competition's metric.

Each RUN is an experiment's output_dir. Writes oof.csv, submission.csv and blend.json. Trust held_out_score: it comes
from weights fitted on the other folds.
"""

import argparse
from itertools import takewhile

from foldwise.core.errors import UsageError

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # The RUNs are read with the overrides: as a positional argument they would take an override's value for one.
    parser.usage = "%(prog)s RUN... -o DIR [options]"
    add("-o", "--out", required=True, metavar="DIR", help="the folder to write")
    add(
        "--method",
        choices=["hill", "mean", "rank", "rank-hill"],
        default="hill",
        help="weights by hill climbing (the default), the mean, the mean of ranks, or hill climbing on ranks",
    )
    add(
        "--outside",
        nargs="+",
        action="append",
        default=[],
        metavar=("OOF", "TEST"),
        help="another model's OOF file and test file; give it again for each model",
    )
    add("--thresholds", action="store_true", help="fit thresholds too, for a metric on labels such as f1 or qwk")
    add("-C", "--config", help="take the metric and the tables from this config, and not from the first RUN")


def run(args: argparse.Namespace) -> None:
    from foldwise.config.loading import load_config
    from foldwise.workflow.blend import blend

    runs = list(takewhile(lambda word: not word.startswith("-"), args.overrides))
    flags = args.overrides[len(runs) :]
    if flags and not args.config:
        raise UsageError(f"{flags[0].partition('=')[0]} is no flag of this command, and overrides need -C.")
    cfg = load_config(["-C", args.config, *flags]) if args.config else None
    made = blend(runs, args.out, args.method, outside=args.outside, thresholds=args.thresholds, cfg=cfg)

    def figure(score: float | None) -> str:
        return "none" if score is None else f"{score:.5g}"

    width, metric = max(map(len, [*made.weights, "blend, held out"])), made.metric or "score"
    print(f"{'':{width}}  weight  {metric}")
    for name, weight in sorted(made.weights.items(), key=lambda item: -item[1]):
        print(f"{name:{width}}  {weight:6.3f}  {figure(made.members[name]['score'])}")
    print(f"{'blend':{width}}  {'':6}  {figure(made.score)}")
    print(f"{'blend, held out':{width}}  {'':6}  {figure(made.held_out_score)}")
    for target, rule in list(made.thresholds.items())[:10]:
        cuts = ", ".join(f"{cut:.4g}" for cut in rule.get("cuts", [])) or "one for each class"
        print(f"Thresholds of {target}: {cuts}")
    if made.held_out_score is None:
        print("A held-out score needs at least two folds.")
    if made.partial:
        print(f"The OOF is partial: its {made.rows:,} rows are not all of the table's.")
    written = [name for name in ("oof.csv", "blend.json", "submission.csv") if (made.path / name).exists()]
    print(f"Wrote {', '.join(written)} in {made.path}.")
