"""Turn Fashion-MNIST's four IDX files into PNGs and two tables."""

import gzip
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from tqdm import tqdm

import foldwise as fw


def read_idx(file: Path, header_bytes: int) -> np.ndarray:
    if not file.is_file():
        raise fw.UsageError(f"{file} is missing. Install Debian's dataset-fashion-mnist, or set idx_folder.")
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)


def prepare(cfg: fw.Config) -> None:
    source, folder = Path(cfg.idx_folder), Path(cfg.data_folder)
    for part, table_path in (("t10k", cfg.test_df), ("train", cfg.train_df)):
        labels = read_idx(source / f"{part}-labels-idx1-ubyte.gz", 8)
        images = read_idx(source / f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        table = pd.DataFrame({"id": [f"{part}_{row}" for row in range(len(labels))], "label": labels})
        table["path"] = f"{part}/" + table["id"] + ".png"
        (folder / part).mkdir(parents=True, exist_ok=True)
        for path, image in zip(tqdm(table["path"], part, disable=None), images, strict=True):
            cv2.imencode(".png", image)[1].tofile(folder / path)
        if part == "train":
            table["fold"] = table.groupby("label").cumcount() % 20
        if table_path:
            table.to_csv(str(table_path), index=False)
