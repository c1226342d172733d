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
SCANS_PER_SHARD = 16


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
    n_variants = {"train_0": 2, "train_1": 2, "train_2": 2, "val_0": 1, "test_0": 1}
    for number, shard in enumerate(n_variants):
        keys = range(number * SCANS_PER_SHARD, (number + 1) * SCANS_PER_SHARD)
        for variant in range(n_variants[shard]):
            rng = np.random.default_rng(number)  # a shard's variants hold the same molecules
            scans = {str(key): scan(rng, blur=1 + 0.1 * variant) for key in keys}
            write_shard(folder / f"synthetic-K-{variant}_{shard}.tar", scans)


def write_shard(path: Path, scans: dict[str, dict[str, bytes]]) -> None:
    with tarfile.open(path, "w") as tar:
        for key, files in scans.items():
            for suffix, content in files.items():
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def scan(rng: np.random.Generator, blur: float) -> dict[str, bytes]:
    """Both tips see the atoms, more sharply from nearby. They feel the atoms' charges with opposite signs."""
    atoms = rng.uniform(7, SIZE - 7, (6, 2))
    charges = rng.uniform(-1, 1, 6)
    charges -= charges.mean()
    offsets = np.mgrid[:SIZE, :SIZE][..., None] - atoms.T[:, None, None]
    squared_distances = np.square(offsets).sum(axis=0)  # (x, y, atoms)

    files = {}
    for tip, sign in enumerate((1, -1)):
        for z, width in enumerate(np.linspace(4, 2, SLICES) * blur):
            force = np.exp(-squared_distances / (2 * width**2)) @ (1 + sign * charges / 2)
            grey = np.rot90(255 * force / force.max()).astype(np.uint8)
            png = io.BytesIO()
            Image.fromarray(grey).save(png, "png")
            files[f"{z:02d}.{tip}.png"] = png.getvalue()
    files["xyz"] = xyz_text(atoms, charges).encode()

    field = 0.03 * np.exp(-squared_distances / 18) @ charges
    npy = io.BytesIO()
    np.save(npy, field.astype(np.float32))
    files["desc_0.npy"] = npy.getvalue()
    return files


def xyz_text(atoms: np.ndarray, charges: np.ndarray) -> str:
    lines = [str(len(atoms)), "A synthetic sample, no real molecule"]
    for (x, y), charge in zip(atoms, charges, strict=True):
        lines.append(f"C {x / 4:.3f} {y / 4:.3f} 0 {charge:.3f}")
    return "\n".join(lines) + "\n"
