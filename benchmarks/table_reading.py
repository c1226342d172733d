"""Time `read_table` against `pandas.read_csv` on clean files, taking turns, by the clock and in CPU time."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from foldwise.core.tables import read_table


class Seconds(NamedTuple):
    clock: float
    cpu: float


def measure(read: Callable[..., object], *args: object) -> Seconds:
    clock = time.perf_counter()
    cpu = time.process_time()
    read(*args)
    return Seconds(time.perf_counter() - clock, time.process_time() - cpu)


def tables(rows: int) -> Iterator[tuple[str, pd.DataFrame]]:
    random = np.random.default_rng(0)
    numbers = np.arange(rows)
    columns = {
        "feature": random.normal(size=rows).round(6),
        "label": random.choice(["cat", "dog", "bird"], rows),
        "target": random.random(rows).round(6),
        "fold": numbers % 5,
    }
    yield "integer ids", pd.DataFrame({"id": numbers, **columns})
    yield "text ids", pd.DataFrame({"id": [f"img_{number:08x}" for number in numbers], **columns})

    few = rows // 500
    yield "1,000 float columns", pd.DataFrame(random.random((few, 1000))).add_prefix("x").assign(id=range(few))
    words = ["a", "word,", '"quoted"', "café", "line\n", "and", "some", "more"]
    essays = [" ".join(random.choice(words, 1000)) for _ in range(few)]
    yield "quoted essays", pd.DataFrame({"id": range(few), "text": essays})


def report(name: str, path: Path, repeats: int) -> None:
    pairs = [(measure(pd.read_csv, path), measure(read_table, path, "id")) for _ in range(repeats)]
    pandas_seconds = statistics.median(theirs.clock for theirs, _ in pairs)
    our_seconds = statistics.median(ours.clock for _, ours in pairs)
    ratios = [ours.clock / theirs.clock for theirs, ours in pairs]
    cpu_ratio = statistics.median(ours.cpu / theirs.cpu for theirs, ours in pairs)
    print(
        f"{name}, {path.stat().st_size / 1e6:.0f} MB: pandas {pandas_seconds:.2f} s, read_table {our_seconds:.2f} s, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), in CPU time {cpu_ratio:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.csv"
        for name, df in tables(args.rows):
            df.to_csv(path, index=False)
            report(name, path, args.repeats)


if __name__ == "__main__":
    main()
