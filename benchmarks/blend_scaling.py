"""CPU time and peak memory of `foldwise blend` on RMSE, at a number of rows and at a tenth of it."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import Table, csv

from compare_listing import measure

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import Project
from staged import stage


def write(table: pd.DataFrame, path: str) -> None:
    """Quicker than pandas, which would take longer to write the members than the blend takes to read them."""
    with open(path, "wb") as file:
        file.write(",".join(table).encode() + b"\n")
        csv.write_csv(Table.from_pandas(table), file, csv.WriteOptions(include_header=False))


def lay_out(rows: int, members: int) -> list[str]:
    """One experiment and outside files for the rest, each with test predictions for a tenth as many rows.

    Returns the arguments that name them to `blend`.
    """
    random = np.random.default_rng(0)
    train = pd.DataFrame({"id": np.arange(rows), "y": random.normal(size=rows), "fold": np.arange(rows) % 5})
    test = pd.DataFrame({"id": rows + np.arange(rows // 10), "y": 0.0})
    write(train, "train.csv")
    write(test[["id"]], "test.csv")
    write(test, "sample.csv")
    shared_error = random.normal(size=rows)
    arguments = ["output/first"]
    for member in range(members):
        oof = train.assign(y=train.y + 0.3 * shared_error + random.uniform(0.4, 0.8) * random.normal(size=rows))
        predicted = test.assign(y=random.normal(size=len(test)))
        if member == 0:
            stage("first", oof, predicted)
        else:
            write(oof, f"oof{member}.csv")
            write(predicted, f"test{member}.csv")
            arguments += ["--outside", f"oof{member}.csv", f"test{member}.csv"]
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--members", type=int, default=20)
    args = parser.parse_args()
    costs = []
    for rows in (args.rows // 10, args.rows):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Project(folder, None).root):
            seconds, megabytes = measure("blend", *lay_out(rows, args.members), "-o", "blend")
            made = json.loads(Path("blend/blend.json").read_text())
        best = min(member["score"] for member in made["members"].values())
        print(
            f"{args.members} members x {rows:,} rows: {seconds:.1f} CPU s, {megabytes:.0f} MB; "
            f"RMSE {best:.4f} for the best member, {made['held_out_score']:.4f} held out",
            flush=True,
        )
        costs.append((seconds, megabytes))
    time_ratio, memory_ratio = np.divide(costs[1], costs[0])
    print(f"ten times the rows: {time_ratio:.1f} x the time, {memory_ratio:.1f} x the memory")


if __name__ == "__main__":
    main()
