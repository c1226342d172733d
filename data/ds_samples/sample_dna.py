"""Random DNA with two planted motifs, whose counts set two synthetic activities."""

from pathlib import Path
from typing import Any

import numpy as np

DATA_KEYS = ["sequences", "train_df"]
LENGTH = 64
MOTIFS = ["TAATCC", "CACGTG"]


def settings(folder: Path) -> dict[str, Any]:
    return {
        "sequences": folder / "train.fa",
        "test_sequences": folder / "test.fa",
        "train_df": folder / "train.csv",
        "test_df": folder / "test.csv",
        "target_cols": ["activity", "silencing"],
        "seq_len": LENGTH,
        "chunk_size": 200,
    }


def make_sample(folder: Path) -> None:
    rng = np.random.default_rng(0)
    records = [fasta_record(number, rng) for number in range(1200)]
    (folder / "train.fa").write_text("".join(records[:1000]))
    (folder / "test.fa").write_text("".join(records[1000:]))


def fasta_record(number: int, rng: np.random.Generator) -> str:
    pieces = ["".join(rng.choice(list("ACGT"), 8)) for _ in range(LENGTH // 8)]
    planted = rng.choice(3, len(pieces), p=[0.2, 0.2, 0.6])  # the first motif, the second, or none
    for place, motif in enumerate(planted):
        if motif < len(MOTIFS):
            pieces[place] = MOTIFS[motif] + pieces[place][6:]

    n_first = (planted == 0).sum()
    n_second = (planted == 1).sum()
    activity, silencing = rng.normal([n_first, n_second - n_first / 2], 0.3)
    start = 1000 * number
    strand = rng.choice(["+", "-"])
    region = f"chr{number % 10 + 1}:{start}-{start + LENGTH}({strand})"
    return f">{region} activity={activity:.3f} silencing={silencing:.3f}\n{''.join(pieces)}\n"
