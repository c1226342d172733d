"""42 rows in three folds, so that fold 0 trains on 28 (7 batches of 4); and 9 test rows."""

import numpy as np
import pandas as pd

DATA_KEYS = ["train_df"]


def table(rows, seed=0, prefix="r"):
    rng = np.random.default_rng(seed)
    df = pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=["a", "b", "c"])
    df.insert(0, "id", [f"{prefix}{row}" for row in range(rows)])
    return df.assign(y=(df.a - 2 * df.b + 0.5).round(3), w=rng.choice([1, 10, 100], rows), fold=np.arange(rows) % 3)


def settings(folder):
    return {name: folder / f"{name}.csv" for name in ("train_df", "test_df", "sample_submission")}


def make_sample(folder):
    table(42).to_csv(folder / "train_df.csv", index=False)
    test = table(9, seed=1, prefix="t")
    test.drop(columns=["y", "fold"]).to_csv(folder / "test_df.csv", index=False)
    test[["id"]][::-1].assign(y=0.5).to_csv(folder / "sample_submission.csv", index=False)
