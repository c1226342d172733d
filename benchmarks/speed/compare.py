"""foldwise beside other trainers, in interleaved rounds: python benchmarks/speed/compare.py [WORKLOAD...]

Prints each one's speed as a multiple of the plain loop's in the same round: the median, and the quartiles.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import statistics
import sys

import torch
from referee import Result, Workload, race

NAMES = {
    "plain": "plain loop",
    "usual": "usual Kaggle loop",
    "lightning": "Lightning",
    "accelerate": "Accelerate",
    "transformers": "HF Trainer",
    "tuned": "tuned by hand",
    "foldwise": "foldwise",
}
PEERS = ("lightning", "accelerate", "transformers")
COLUMNS = {
    "defaults": {},
    "fast settings": {"fast": True},
    "compiled": {"fast": True, "compile_model": True, "compile_mode": "reduce-overhead"},
}

MLP = {"net": "mlp", "shape": [64], "rows": 128_000, "epochs": 100}
RESNET18 = {"net": "resnet18", "shape": [3, 64, 64], "rows": 128_000}
SMALL_BERT = {"net": "bert-small", "shape": [32], "rows": 128_000, "awp": True}
RESNET50 = {"net": "resnet50", "shape": [3, 224, 224], "rows": 256_000, "batch_size": 64, "num_workers": 4}
BERT = {"net": "bert-base", "shape": [256], "rows": 128_000, "batch_size": 16, "num_workers": 1, "awp": True}
WORKLOADS = {
    "mlp": Workload(MLP, steps=500),
    "resnet18": Workload(RESNET18, steps=5),
    "bert-small-awp": Workload(SMALL_BERT, steps=3),
    "evaluation": Workload(MLP | {"rows": 16_000, "val_rows": 16_000}, steps=500),  # a turn is an epoch
    "two-ranks": Workload(RESNET18, steps=4, ranks=2),
    "resnet50": Workload(RESNET50, steps=20, lead=10),
    "bert-base-awp": Workload(BERT, steps=8, lead=3),
}
FOR_GPU = ["resnet50", "bert-base-awp"]


def spread(slower: Result, faster: Result) -> str:
    """How many times as fast `faster` is, round by round."""
    ratios = [a / b for a, b in zip(slower.seconds, faster.seconds, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def print_table(results: dict[tuple[str, str], Result], columns: list[str]) -> None:
    plain = results["plain", "defaults"]
    print("| " + " | ".join(["", *columns, "peak memory"]) + " |")
    print("|---" * (len(columns) + 2) + "|")
    for trainer, name in NAMES.items():
        if (trainer, "defaults") not in results:
            continue
        cells = dict.fromkeys(columns, "")
        for column in columns:
            if (trainer, column) in results:
                cells[column] = spread(plain, results[trainer, column])
        memory = results[trainer, "defaults"].peak_bytes / plain.peak_bytes
        print("| " + " | ".join([name, *cells.values(), f"{memory:.2f}"]) + " |")


def print_rivals(results: dict[tuple[str, str], Result], columns: list[str]) -> None:
    rivals = {"the usual loop": [("usual", "defaults")]}
    rivals |= {f"tuned by hand ({column})": [("tuned", column)] for column in columns}
    rivals |= {f"the best peer ({column})": [(peer, column) for peer in PEERS] for column in columns}
    for column in columns:
        if ("foldwise", column) not in results:
            continue
        print(f"foldwise ({column}) against:")
        for words, keys in rivals.items():
            found = [results[key] for key in keys if key in results]
            if found:
                best = min(found, key=lambda result: statistics.median(result.seconds))
                print(f"    {words}: {spread(best, results['foldwise', column])}", flush=True)


def show(name: str, results: dict[tuple[str, str], Result], rounds: int) -> None:
    step = statistics.median(results["plain", "defaults"].seconds) / WORKLOADS[name].steps
    print(f"\n{name}: the plain loop's step takes {step * 1e3:.2f} ms; {rounds} rounds\n")
    measured = {column for _, column in results}
    columns = [column for column in COLUMNS if column in measured]
    print_table(results, columns)
    print()
    print_rivals(results, columns)


def default_workloads(gpus: int) -> list[str]:
    if gpus > 1:
        return [*FOR_GPU, "two-ranks"]
    if gpus:
        return FOR_GPU
    return [name for name in WORKLOADS if name not in FOR_GPU]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--trainers", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--compile", nargs="+", choices=NAMES, default=[], help="also run these with torch.compile")
    parser.add_argument("--cpu", action="store_true", help="even where there is a GPU")
    flags = parser.parse_args()
    unknown = set(flags.workloads) - set(WORKLOADS)
    if unknown:
        parser.error(f"unknown workload {', '.join(unknown)}")
    if flags.rounds < 2:
        parser.error("a spread needs two rounds")

    gpus = 0 if flags.cpu else torch.cuda.device_count()
    trainers = [name for name in NAMES if name in ("plain", *flags.trainers)]
    missing = [name for name in trainers if name in PEERS and not importlib.util.find_spec(name)]
    libraries = ["torch", *(name for name in trainers if name in PEERS and name not in missing)]
    if gpus:
        print(torch.cuda.get_device_name(), end=", ")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    versions += [f"no {name}" for name in missing]
    print(f"{os.cpu_count()} cores; {', '.join(versions)}")

    keys = [(name, "defaults") for name in trainers if name not in missing]
    keys += [(name, "fast settings") for name, _ in keys if name not in ("plain", "usual")]
    keys += [(name, "compiled") for name in flags.compile]
    entries = {(name, column): (name, COLUMNS[column] | {"gpu": 0 if gpus else -1}) for name, column in keys}
    complete = True
    for name in flags.workloads or default_workloads(gpus):
        results = race(WORKLOADS[name], entries, flags.rounds)
        complete &= len(results) == len(entries)
        if ("plain", "defaults") in results:
            show(name, results, flags.rounds)
    if not complete:
        sys.exit(1)


if __name__ == "__main__":
    main()
