import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset
from torchvision.transforms import v2

import foldwise as fw
from read_image import read_image


class CustomDataset(Dataset):
    def __init__(self, df: pd.DataFrame, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        columns: list[str] = np.atleast_1d(cfg.target_cols or []).tolist()
        for column in [cfg.image_col, *(columns if mode != "test" else [])]:
            if column not in df:
                raise fw.UsageError(f"The {mode} table has no column {column}. Set image_col and target_cols.")
        if cfg.task not in ("multiclass", "multilabel", "regression") or (
            cfg.task == "multiclass" and len(columns) != 1
        ):
            raise fw.UsageError("task is multiclass for one column of classes, or else multilabel or regression.")
        self.df, self.channels, self.cache_images = df, cfg.in_chans, cfg.cache_images
        self.cache: dict[int, np.ndarray] = {}
        self.height, self.width = np.broadcast_to(cfg.img_size, 2).tolist()
        self.aug = aug or (self.augmentation(cfg) if mode == "train" else None)
        table: Any = {"test": cfg.test_df, "val": cfg.val_df}.get(mode) or cfg.train_df
        named = (mode == "test" and cfg.test_data_folder) or cfg.data_folder
        self.folder = Path(named) if named else Path(np.atleast_1d(table)[0]).parent
        self.files = (df[cfg.image_col].astype(str) + cfg.image_suffix).to_numpy(str)

        # A row of numbers for each image, with NaN for what is not known.
        cfg.classes = find_classes(cfg, columns[0])
        known = df.reindex(columns=columns)
        if cfg.task == "multiclass":
            numbers = pd.Index(cfg.classes).get_indexer(known[columns[0]])[:, None]
            self.targets = np.where(numbers < 0, np.nan, numbers == np.arange(len(cfg.classes))).astype(np.float32)
        elif all(pd.api.types.is_numeric_dtype(kind) for kind in known.dtypes):
            self.targets = known.to_numpy(np.float32)
        else:
            raise fw.UsageError(f"The task {cfg.task} needs numbers in {', '.join(columns)}.")

    def augmentation(self, cfg: fw.Config) -> Any:
        steps = [v2.RandomHorizontalFlip(cfg.hflip)]
        if cfg.crop_scale < 1:
            shape = self.width / self.height
            steps.append(
                v2.RandomResizedCrop((self.height, self.width), (cfg.crop_scale, 1), (0.8 * shape, 1.25 * shape))
            )
        if cfg.erase:
            steps.append(v2.RandomErasing(cfg.erase))
        return v2.Compose(steps)

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if (pixels := self.cache.get(index)) is None:
            pixels = self.load(index)
            if self.cache_images:
                self.cache[index] = pixels
        image = torch.tensor(pixels).permute(2, 0, 1)
        return {"input": self.aug(image) if self.aug else image, "target": torch.tensor(self.targets[index])}

    def load(self, index: int) -> np.ndarray:
        pixels = read_image(self.folder / self.files[index], self.channels)
        method = cv2.INTER_AREA if len(pixels) > self.height else cv2.INTER_LINEAR
        return np.atleast_3d(cv2.resize(pixels, (self.width, self.height), interpolation=method))


def find_classes(cfg: fw.Config, column: str) -> list[Any] | None:
    """From the whole training table, so that all folds agree. The run keeps them, to predict without that table."""
    file = cfg.assets_dir / "classes.json"
    if cfg.use_assets:
        return json.loads(file.read_text())
    classes = cfg.classes
    if classes is None and cfg.task == "multiclass":
        tables = [
            fw.read_table(path, label_cols=[column], encoding=cfg.table_encoding)
            for path in np.atleast_1d(cfg.train_df or []).tolist()
        ]
        classes = sorted({label for table in tables for label in table[column].dropna().tolist()})
        if len(classes) < 2:
            raise fw.UsageError(f"Set classes, or a train_df whose column {column} has at least two.")
    if cfg.rank == 0:
        cfg.assets_dir.mkdir(exist_ok=True)
        file.write_text(json.dumps(classes and list(classes)))
    return classes
