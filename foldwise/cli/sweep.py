"""Search cfg.search_space with Optuna, and write the best settings as a config file.

The same command goes on with a stopped or killed sweep, and in another terminal adds a worker. Other flags override
the config for every trial.
"""

import argparse
import shlex

from foldwise.cli.cv import add_device_arguments, whole_numbers

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, **how: object) -> None:
        parser.add_argument(*dict.fromkeys([flag, flag.replace("_", "-")]), **how)  # type: ignore[arg-type]

    parser.add_argument("-C", "--config", required=True, help="a config that sets search_space")
    add("--trials", type=int, required=True, metavar="N", help="how many the sweep is to have in all")
    add("--objective", action="append", default=[], metavar="NAME[:max|min]", help="repeat for several (the score)")
    add("--folds", type=folds, metavar="0,1|all", help="a trial's value is its mean over these (one fold)")
    parser.add_argument("-o", "--out", metavar="DIR", help="the sweep's folder (sweep/ in output_dir)")
    add("--storage", metavar="URL", help="an Optuna storage URL, or a journal file (journal.log in DIR)")
    add("--prune_after", type=int, default=2, metavar="N", help="prune from a trial's Nth evaluation; 0 never (2)")
    add("--startup_trials", type=int, default=5, metavar="N", help="trials that are random and never pruned (5)")
    add("--sampler_seed", type=int, default=0, metavar="S", help="another seed draws other trials (0)")
    add("--keep_weights", action="store_true", help="keep every trial's checkpoints, and not only the best's")
    add_device_arguments(parser)


def folds(text: str) -> list[int] | str:
    return text if text == "all" else whole_numbers(text)


def run(args: argparse.Namespace) -> None:
    from foldwise.config.loading import load_config
    from foldwise.workflow.sweep import in_words, sweep

    names = ("folds", "out", "storage", "prune_after", "startup_trials", "sampler_seed", "keep_weights")
    how = {name: getattr(args, name) for name in (*names, "jobs", "gpus", "gpus_per_job")}
    swept = sweep(load_config(["-C", args.config, *args.overrides]), args.trials, objectives=args.objective, **how)

    table, best = swept.trials, swept.summary["best"]
    states = ", ".join(f"{count} {state}" for state, count in table["state"].value_counts().items())
    print(f"\n{len(table)} trial{'s' * (len(table) > 1)}: {states}. All are in {swept.folder / 'trials.csv'}.")
    for number in best:
        trial = next(trial for trial in swept.summary["trials"] if trial["number"] == number)
        print(
            f"\nBest: trial {number}, {in_words(trial['values'])}, with its weights in {swept.folder / trial['folder']}"
        )
        print(f"  {in_words(trial['params'])}")
        print(f"  torchrun train.py -C {shlex.quote(str(swept.configs[number]))}")
