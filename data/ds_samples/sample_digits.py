"""The digits of Alpaydin and Kaynak (UCI), which come with scikit-learn, laid out as a competition."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

DATA_KEYS = ["train_df"]


def settings(folder: Path) -> dict[str, Any]:
    return {
        "train_df": folder / "train.csv",
        "test_df": folder / "test.csv",
        "sample_submission": folder / "sample_submission.csv",
    }


def make_sample(folder: Path) -> None:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    table = pd.DataFrame(pixels.astype(int)).add_prefix("pixel").assign(label=labels)
    table.insert(0, "id", [f"{row:04d}" for row in range(len(table))])
    train, test = train_test_split(table, test_size=297, stratify=labels, random_state=0)

    train = train.sort_values("label", kind="stable")
    train["fold"] = np.arange(len(train)) % 5
    train.sort_index().to_csv(folder / "train.csv", index=False)
    test.drop(columns="label").to_csv(folder / "test.csv", index=False)
    test[["id"]].sort_index().assign(label=0).to_csv(folder / "sample_submission.csv", index=False)
