"""Made-up pictures of one shape each, with targets for all three tasks."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

DATA_KEYS = ["train_df"]
SHAPES = ["disc", "cross", "frame"]
COLOURS = [(240, 160, 60), (60, 60, 240)]  # blue and red, as BGR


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
    rng = np.random.default_rng(0)
    rows = []
    for number in range(460):
        name = f"{number:03d}"
        shape = SHAPES[number % 3]
        radius = int(rng.integers(7, 15))
        red = int(rng.integers(2))
        _, png = cv2.imencode(".png", draw(shape, radius, COLOURS[red], rng))
        png.tofile(folder / f"{name}.png")
        rows.append((name, f"{name}.png", shape, red, int(shape == "disc"), radius, number % 5))

    table = pd.DataFrame(rows, columns=["id", "path", "label", "red", "round", "radius", "fold"])
    table[:400].to_csv(folder / "train.csv", index=False)
    table[400:][["id", "path"]].to_csv(folder / "test.csv", index=False)
    table[400:][["id"]].assign(label=SHAPES[0]).to_csv(folder / "sample_submission.csv", index=False)


def draw(shape: str, radius: int, colour: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    x, y = rng.integers(18, 30, size=2).tolist()
    image = rng.integers(0, 70, (48, 48, 3), dtype=np.uint8)
    if shape == "disc":
        cv2.circle(image, (x, y), radius, colour, -1)
    elif shape == "cross":
        cv2.drawMarker(image, (x, y), colour, cv2.MARKER_CROSS, 2 * radius, 3)
    else:
        cv2.rectangle(image, (x - radius, y - radius), (x + radius, y + radius), colour, 2)
    return image
