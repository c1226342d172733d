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
    rng, records = np.random.default_rng(0), []
    for number in range(1200):
        pieces = ["".join(rng.choice(list("ACGT"), 8)) for _ in range(LENGTH // 8)]
        planted = rng.choice(3, len(pieces), p=[0.2, 0.2, 0.6])
        pieces = [MOTIFS[k] + piece[6:] if k < 2 else piece for k, piece in zip(planted, pieces, strict=True)]
        first, second = (planted == 0).sum(), (planted == 1).sum()
        activity, silencing = rng.normal([first, second - first / 2], 0.3)
        region = f"chr{number % 10 + 1}:{1000 * number}-{1000 * number + LENGTH}({rng.choice(['+', '-'])})"
        records.append(f">{region} activity={activity:.3f} silencing={silencing:.3f}\n{''.join(pieces)}\n")
    (folder / "train.fa").write_text("".join(records[:1000]))
    (folder / "test.fa").write_text("".join(records[1000:]))
