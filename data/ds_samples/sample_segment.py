"""Made-up pictures of several sizes, with discs to find among frames. Some have no disc."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

import foldwise as fw

DATA_KEYS = ["train_df"]


def settings(folder: Path) -> dict[str, Any]:
    return {
        "train_df": folder / "train.csv",
        "test_df": folder / "test.csv",
        "sample_submission": folder / "sample_submission.csv",
        "backbone": "test_resnet",
        "pretrained": False,
        "decoder_channels": [16, 16],
        "tile_size": (32, 32),
        "epochs": 8,
        "num_workers": 0,
        "lr": 1e-2,
    }


def make_sample(folder: Path) -> None:
    """The discs are in `mask_path` and in `rle`, the frames in `frames`, and both as classes in `classes_path`."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(100):
        name = f"{number:03d}"
        labels = draw(rng, discs=min(number % 8, 2))
        colours = np.array([(40, 40, 40), (190, 120, 60), (60, 120, 190)])
        image = (colours[labels] + rng.normal(0, 30, (*labels.shape, 3))).clip(0, 255)
        files = {f"{name}.png": image, f"{name}_mask.png": (labels == 1) * 255, f"{name}_classes.png": labels}
        for file, pixels in files.items():
            cv2.imencode(".png", pixels.astype(np.uint8))[1].tofile(folder / file)
        rows.append((name, *files, fw.rle_encode(labels == 1), fw.rle_encode(labels == 2), number % 5))

    table = pd.DataFrame(rows, columns=["id", "path", "mask_path", "classes_path", "rle", "frames", "fold"])
    table[:90].to_csv(folder / "train.csv", index=False)
    table[90:][["id", "path"]].to_csv(folder / "test.csv", index=False)
    table[90:][["id"]].assign(rle="1 1").to_csv(folder / "sample_submission.csv", index=False)


def draw(rng: np.random.Generator, discs: int) -> np.ndarray:
    height, width = rng.integers(24, 56, size=2).tolist()
    labels = np.zeros((height, width), np.uint8)
    x, y = rng.integers([width - 12, height - 12]).tolist()
    cv2.rectangle(labels, (x, y), (x + 12, y + 12), 2, 3)
    for _ in range(discs):
        cv2.circle(labels, rng.integers([width, height]).tolist(), int(rng.integers(5, 10)), 1, -1)
    return labels
