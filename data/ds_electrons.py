"""Sparse detector frames, composed from simulated or recorded electrons. Endless in training."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import IterableDataset, get_worker_info

import foldwise as fw
from simulate_electrons import Events, compose, simulate, sparsify


class CustomDataset(IterableDataset):
    def __init__(self, df: pd.DataFrame | None, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        check(cfg, df, aug)
        self.df, self.cfg, self.mode = df, cfg, mode
        self.source = simulate if df is None else Recorded(df, cfg)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        cfg, info = self.cfg, get_worker_info()
        if self.mode == "train":
            for number in itertools.count():
                yield self.frame(number, np.random.default_rng(np.random.randint(2**31, size=2)))
        # Evaluation frames depend on their number alone, so every run is scored on the same ones.
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        count = cfg.test_frames if self.mode == "test" else cfg.val_frames
        for number in range(worker * cfg.world_size + cfg.rank, count, workers * cfg.world_size):
            yield self.frame(number, np.random.default_rng([number, self.mode == "test", 1]))

    def frame(self, number: int, rng: np.random.Generator) -> dict[str, Any]:
        fewest, most = self.cfg.electrons
        image, points = compose(self.source(int(rng.integers(fewest, most + 1)), self.cfg, rng), self.cfg, rng)
        pixels, charge = sparsify(image, self.cfg)
        return {
            "frame": number,
            "pixels": torch.from_numpy(pixels),
            "charge": torch.from_numpy(charge),
            "points": torch.from_numpy(points).float(),
        }


class Recorded:
    """Draws events, with replacement, from a table that prepare_electrons wrote."""

    def __init__(self, df: pd.DataFrame, cfg: fw.Config) -> None:
        if "file" not in df or not Path(df["file"].iloc[0]).is_file():
            raise fw.UsageError("An event table needs the HDF5 file that prepare_electrons names in its file column.")
        with fw.import_extra("h5py", "electrons").File(df["file"].iloc[0]) as file:
            source, self.pixels, self.charge = file.attrs["source"], file["pixels"][:], file["charge"][:]
        if cfg.train and cfg.pixel_table and source != Path(cfg.pixel_table).name:
            raise fw.UsageError(f"{cfg.train_df} was made from {source}. Delete it to convert {cfg.pixel_table}.")
        self.points = df[["entry_y", "entry_x"]].to_numpy(float)
        self.start, self.length = df["start"].to_numpy(), df["length"].to_numpy()

    def __call__(self, count: int, cfg: fw.Config, rng: np.random.Generator) -> Events:
        drawn = rng.integers(len(self.points), size=count)
        length = self.length[drawn]
        owner = np.arange(count).repeat(length)
        rows = np.arange(len(owner)) + (self.start[drawn] - length.cumsum() + length)[owner]
        return Events(self.points[drawn], self.pixels[rows], self.charge[rows], owner)


def check(cfg: fw.Config, df: pd.DataFrame | None, aug: Any) -> None:
    mistakes = {
        "Set simulate or pixel_table, not both.": cfg.simulate and (cfg.pixel_table or df is not None),
        "Recorded events need prepare = 'prepare_electrons', train_df, val_df and test_df.": (
            not cfg.simulate and df is None
        ),
        "The training stream is endless: set max_steps.": cfg.train and not cfg.max_steps,
        "electrons takes the fewest and the most in a frame, such as 100,200.": (
            len(cfg.electrons) != 2 or not 0 <= cfg.electrons[0] <= cfg.electrons[1]
        ),
        "ds_electrons takes no augmentation object.": aug is not None,
    }
    for key in ("noise_kev", "n_sigma", "max_pixels", "frame_size", "pixel_um", "beam_kev", "sensor_um"):
        mistakes[f"{key} must be above 0."] = getattr(cfg, key) <= 0
    for message, made in mistakes.items():
        if made:
            raise fw.UsageError(message)


def collate(items: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Frames differ in their numbers of pixels and points, so a batch holds lists."""
    return {key: [item[key] for item in items] for key in items[0]}


tr_collate_fn = val_collate_fn = collate
