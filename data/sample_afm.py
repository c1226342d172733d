"""A synthetic stand-in for force-microscope shards: blurred random atoms, with no physics behind them."""

import io
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

DATA_KEYS = ["shard_dir"]
SIZE = 32
SLICES = 4


def settings(folder: Path) -> dict[str, Any]:
    return {
        "shard_dir": folder,
        "n_slices": SLICES,
        "crop": 24,
        "widths": [12, 24, 32],
        "epochs": 12,
        "eval_epochs": 2,
        "ema_decay": 0.8,
        "batch_size": 4,
        "picture_batches": 1,
    }


def make_sample(folder: Path) -> None:
    splits = ["train_0", "train_1", "train_2", "val_0", "test_0"]
    for number, split in enumerate(splits):
        for variant in range(2 if "train" in split else 1):
            rng = np.random.default_rng(number)  # a shard's variants hold the same molecules
            scans = {f"{number * 16 + n}": scan(rng, blur=1 + 0.1 * variant) for n in range(16)}
            write_shard(folder / f"synthetic-K-{variant}_{split}.tar", scans)


def write_shard(path: Path, scans: dict[str, dict[str, bytes]]) -> None:
    with tarfile.open(path, "w") as tar:
        for key, files in scans.items():
            for suffix, content in files.items():
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def scan(rng: np.random.Generator, blur: float) -> dict[str, bytes]:
    """Both tips see the atoms, more sharply from nearby. They feel the atoms' charges with opposite signs."""
    atoms, charges = rng.uniform(7, SIZE - 7, (6, 2)), rng.uniform(-1, 1, 6)
    charges -= charges.mean()
    squared = np.square(np.mgrid[:SIZE, :SIZE][..., None] - atoms.T[:, None, None]).sum(axis=0)
    files = {}
    for tip, sign in enumerate((1, -1)):
        for z, width in enumerate(np.linspace(4, 2, SLICES) * blur):
            force = np.exp(-squared / (2 * width**2)) @ (1 + sign * charges / 2)
            grey = np.rot90(255 * force / force.max()).astype(np.uint8)
            Image.fromarray(grey).save(png := io.BytesIO(), "png")
            files[f"{z:02d}.{tip}.png"] = png.getvalue()
    np.save(field := io.BytesIO(), (0.03 * np.exp(-squared / 18) @ charges).astype(np.float32))
    lines = [f"C {x / 4:.3f} {y / 4:.3f} 0 {charge:.3f}" for (x, y), charge in zip(atoms, charges, strict=True)]
    xyz = "\n".join([str(len(atoms)), "A synthetic sample, no real molecule", *lines, ""])
    return files | {"xyz": xyz.encode(), "desc_0.npy": field.getvalue()}
