"""How long the sample of a data folder takes: python benchmarks/data_identity.py [--files 100000]

The images have 20 kB. A fifth are test images that only the test table tells apart, which is the slowest case.
"""

import argparse
import os
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import pandas as pd

from foldwise.config.options import Config
from foldwise.store.identity.named_data import NamedData


def make_data(files: int) -> None:
    Path("images").mkdir()
    for number in range(files):
        Path(f"images/{number}.png").write_bytes(os.urandom(20_000))
    table = pd.DataFrame({"id": range(files), "label": 0})
    table[files // 5 :].to_csv("train.csv", index=False)
    table[: files // 5].to_csv("test.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_data(files)
        cfg = Config(train_df="train.csv", test_df="test.csv", project_dir=Path.cwd())
        started = time.perf_counter()
        os.listdir("images")
        listed = time.perf_counter()
        NamedData(cfg).with_samples("data_folder", "images")
        seconds = time.perf_counter() - listed
    print(f"{files:,} files: {seconds:.2f} s, {seconds / (listed - started):.0f} times as long as listing them")


if __name__ == "__main__":
    main()
