"""Time `read_table` against `pandas.read_csv` on clean files, by the clock, taking turns."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from foldwise.core.tables import read_table


def seconds(read: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    read(*args)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()

    random, numbers = np.random.default_rng(0), np.arange(args.rows)
    columns = {
        "feature": random.normal(size=args.rows).round(6),
        "label": random.choice(["cat", "dog", "bird"], args.rows),
        "target": random.random(args.rows).round(6),
        "fold": numbers % 5,
    }
    cases = {"integer ids": numbers, "text ids": [f"img_{number:08x}" for number in numbers]}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.csv"
        for name, ids in cases.items():
            pd.DataFrame({"id": ids, **columns}).to_csv(path, index=False)
            pairs = [(seconds(pd.read_csv, path), seconds(read_table, path, "id")) for _ in range(args.repeats)]
            theirs, ours = map(statistics.median, zip(*pairs, strict=True))
            ratios = [mine / reference for reference, mine in pairs]
            print(
                f"{name}, {path.stat().st_size / 1e6:.0f} MB: pandas {theirs:.2f} s, read_table {ours:.2f} s, "
                f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
