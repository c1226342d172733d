"""Time the leak guards on one large table of five folds, in CPU seconds. Reading the table is not counted."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.store.leaks.finding import Ancestor, leak_from, leak_in_split
from foldwise.store.leaks.record import Record
from foldwise.store.leaks.rows import Rows


@contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.process_time()
    yield
    print(f"  {what:<44}{time.process_time() - began:5.1f} s")


def tables(rows: int) -> Iterator[tuple[str, pd.DataFrame]]:
    random = np.random.default_rng(0)
    numbers = np.arange(rows)
    columns = {f"feature{number}": random.normal(size=rows).round(6) for number in range(8)}
    columns |= {"patient": numbers // 10, "target": random.integers(0, 2, rows), "fold": numbers // 10 % 5}
    yield "integer ids", pd.DataFrame({"id": numbers, **columns})
    yield "text ids", pd.DataFrame({"id": [f"img_{number:08x}" for number in numbers], **columns})


def measure(table: pd.DataFrame) -> None:
    cfg = Config(id_col="id", group_col="patient", target_cols="target", fold=0)
    train, val = table[table["fold"] != 0], table[table["fold"] == 0]
    with timed("a fold against its training rows"):
        assert leak_in_split(cfg, train, val) is None
    with timed("making the record"):
        record = Record.of([Rows.of(cfg, train)])
        sizes = len(record.to_bytes()), len(record.for_checkpoint())
    parent = Ancestor(record, "", "", "")
    with timed("against an honest checkpoint"):
        assert leak_from(parent, cfg, val) is None
    leaking = table[table["fold"] == 1]
    with timed("against a leaking checkpoint"):
        assert leak_from(parent, cfg, leaking)
    with timed("a val_df against train_df, row by row"):
        assert leak_in_split(Config(id_col="id", target_cols="target"), train, val) is None
    with timed("the same, where it leaks"):
        assert leak_in_split(Config(id_col="id", target_cols="target"), train, leaking)
    print(f"  the record has {sizes[0] / 1e6:.1f} MB, and {sizes[1] / 1e6:.1f} MB in a checkpoint")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    for name, table in tables(parser.parse_args().rows):
        print(name)
        measure(table)


if __name__ == "__main__":
    main()
