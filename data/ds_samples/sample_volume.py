"""Made-up scans of several sizes and intensity scales, each with a bright ball (class 1) and a dark one (class 2)."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw

DATA_KEYS = ["train_df"]
AFFINES = [np.eye(4), np.diag([-1.0, -1, 1, 1]), np.eye(4)[[1, 2, 0, 3]]]  # scanners store their axes differently


def settings(folder: Path) -> dict[str, Any]:
    return {
        "train_df": folder / "train.csv",
        "test_df": folder / "test.csv",
        "sample_submission": folder / "sample_submission.csv",
        "num_classes": 2,
        "channels": [8, 8, 8],
        "tile_size": (16, 16, 16),
        "epochs": 6,
        "num_workers": 0,
        "lr": 2e-2,
    }


def make_sample(folder: Path) -> None:
    nibabel = fw.import_extra("nibabel", "volume")
    rng = np.random.default_rng(0)
    rows = []
    for number in range(34):
        name = f"{number:02d}"
        labels = draw(rng)
        voxels = (np.array([4, 7, 1])[labels] + rng.normal(size=labels.shape)) * 10 ** rng.uniform(0, 3)
        files = {f"{name}.nii.gz": voxels.astype(np.float32), f"{name}_mask.nii.gz": labels}
        for file, array in files.items():
            nibabel.save(nibabel.Nifti1Image(array, AFFINES[number % 3]), folder / file)
        rows.append((name, *files, number % 5))

    table = pd.DataFrame(rows, columns=["id", "path", "mask_path", "fold"])
    table[:30].to_csv(folder / "train.csv", index=False)
    table[30:][["id", "path"]].to_csv(folder / "test.csv", index=False)
    table[30:][["id"]].assign(bright="1 1", dark="1 1").to_csv(folder / "sample_submission.csv", index=False)


def draw(rng: np.random.Generator) -> np.ndarray:
    shape = rng.integers(14, 24, size=3)
    places = np.moveaxis(np.indices(shape.tolist()), 0, -1)
    labels = np.zeros(shape, np.uint8)
    for label in [1, 2]:
        centre = (label - 1) * (shape // 2) + rng.integers(shape // 2)
        labels[np.linalg.norm(places - centre, axis=-1) < rng.uniform(4, 6)] = label
    return labels
