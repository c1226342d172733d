"""Made-up pictures of one shape each, with targets for all three tasks."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

DATA_KEYS = ["train_df"]
SHAPES = ["disc", "cross", "frame"]


def settings(folder: Path) -> dict[str, Any]:
    return {
        "train_df": folder / "train.csv",
        "test_df": folder / "test.csv",
        "sample_submission": folder / "sample_submission.csv",
        "backbone": "resnet10t",
        "backbone_args": {"stem_width": 8, "channels": (16, 32, 32, 32)},
        "pretrained": False,
        "img_size": (32, 32),
        "num_workers": 0,
        "lr": 5e-3,
    }


def make_sample(folder: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    for number in range(460):
        shape, radius, red = SHAPES[number % 3], int(rng.integers(7, 15)), int(rng.integers(2))
        x, y = rng.integers(18, 30, size=2).tolist()
        colour = (60, 60, 240) if red else (240, 160, 60)
        image = rng.integers(0, 70, (48, 48, 3), dtype=np.uint8)
        if shape == "disc":
            cv2.circle(image, (x, y), radius, colour, -1)
        elif shape == "cross":
            cv2.drawMarker(image, (x, y), colour, cv2.MARKER_CROSS, 2 * radius, 3)
        else:
            cv2.rectangle(image, (x - radius, y - radius), (x + radius, y + radius), colour, 2)
        cv2.imencode(".png", image)[1].tofile(folder / f"{number:03d}.png")
        rows.append((f"{number:03d}", f"{number:03d}.png", shape, red, int(shape == "disc"), radius, number % 5))

    table = pd.DataFrame(rows, columns=["id", "path", "label", "red", "round", "radius", "fold"])
    table[:400].to_csv(folder / "train.csv", index=False)
    table[400:][["id", "path"]].to_csv(folder / "test.csv", index=False)
    table[400:][["id"]].assign(label=SHAPES[0]).to_csv(folder / "sample_submission.csv", index=False)
