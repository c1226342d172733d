"""A small table of simulated events, in the form that recorded ones take."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw
from ds_parts.electrons_simulator import simulate

DATA_KEYS = ["simulate", "pixel_table", "train_df"]


def settings(folder: Path) -> dict[str, Any]:
    return {
        "pixel_table": folder / "simulated_pixels.csv",
        "prepare": "prepare_electrons",
        "train_df": folder / "train.csv",
        "val_df": folder / "val.csv",
        "test_df": folder / "test.csv",
        "width": 48,
        "depth": 2,
        "batch_size": 1,
        "max_steps": 400,
        "eval_steps": 100,
        "val_frames": 10,
        "test_frames": 10,
    }


def make_sample(folder: Path) -> None:
    sensor = fw.Config(beam_kev=100.0, sensor_um=18.0, pixel_um=10.0, diffusion_um=3.0)
    events = simulate(4000, sensor, np.random.default_rng(0))
    table = pd.DataFrame(events.pixels, columns=["y", "x"]).assign(event=events.owner, charge=events.charge)
    table = table.groupby(["event", "y", "x"], as_index=False).sum().query("charge > 0.02")
    table[["entry_y", "entry_x"]] = events.points[table["event"]]
    table.to_csv(folder / "simulated_pixels.csv", index=False, float_format="%.4f")
