"""Turn Fashion-MNIST's four IDX files into PNGs and two tables."""

import gzip
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from tqdm import tqdm

import foldwise as fw

N_FOLDS = 20


def prepare(cfg: fw.Config) -> None:
    test = write_images(cfg, "t10k")
    if cfg.test_df:
        test.to_csv(cfg.test_df, index=False)
    train = write_images(cfg, "train")
    # Each class is dealt out in the file's order. The recipe's documented scores are on these folds.
    train["fold"] = train.groupby("label").cumcount() % N_FOLDS
    train.to_csv(cfg.train_df, index=False)


def write_images(cfg: fw.Config, part: str) -> pd.DataFrame:
    """Returns their table."""
    source = Path(cfg.idx_folder)
    labels = read_idx(source / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    images = read_idx(source / f"{part}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28, 28)
    table = pd.DataFrame({"id": [f"{part}_{row}" for row in range(len(labels))], "label": labels})
    table["path"] = f"{part}/" + table["id"] + ".png"

    folder = Path(cfg.data_folder)
    (folder / part).mkdir(parents=True, exist_ok=True)
    for path, image in zip(tqdm(table["path"], part, disable=None), images, strict=True):
        _, png = cv2.imencode(".png", image)
        png.tofile(folder / path)
    return table


def read_idx(file: Path, header_bytes: int) -> np.ndarray:
    if not file.is_file():
        raise fw.UsageError(f"{file} is missing. Install Debian's dataset-fashion-mnist, or set idx_folder.")
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)
