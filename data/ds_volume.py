from pathlib import Path
from typing import Any
from zlib import error as ZlibError

import numpy as np
import pandas as pd
import torch

import foldwise as fw
from ds_parts.mask_dataset import Item, MaskDataset, for_each_axis, join_tiles, list_images
from ds_parts.mask_tiles import resize_image, resize_masks

tr_collate_fn = join_tiles
val_collate_fn = list_images


class CustomDataset(MaskDataset):
    def __init__(self, df: pd.DataFrame, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        if cfg.window and not (np.shape(cfg.window) == (2,) and cfg.window[0] < cfg.window[1]):
            raise fw.UsageError(f"window is {cfg.window}, and must be the lowest value and the highest.")
        super().__init__(df, cfg, aug, mode, for_each_axis(cfg, "tile_size", 3))

    def load(self, index: int) -> Item:
        path = self.folder / self.files[index]
        voxels, affine = read_volume(path, self.cfg.in_chans)
        axes, flips = turn_to_ras(affine)
        image = torch.from_numpy(normalize(voxels, self.cfg.window)).flip(flips).permute(axes)

        size = list(image.shape[1:])
        if self.cfg.spacing:
            if affine is None:
                raise fw.UsageError(f"spacing is set, but {path} does not tell its voxels' size, as NIfTI does.")
            spacing = np.linalg.norm(affine[:3, :3], axis=0)[np.array(axes[1:]) - 1]
            size = np.rint(size * spacing / for_each_axis(self.cfg, "spacing", 3)).clip(min=1).astype(int).tolist()

        item = {"input": resize_image(image, size), "shape": torch.tensor(image.shape[1:])}
        item |= {"axes": torch.tensor(axes), "flips": torch.tensor(flips)}  # for the model, which turns its masks back
        if self.mode != "test":
            masks = torch.from_numpy(self.read_masks(index, voxels.shape[1:], affine))
            item["target"] = resize_masks(masks.flip(flips).permute(axes), size)
        return item


def read_volume(path: Path, channels: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The voxels as float32 with the channels first, and a NIfTI file's affine."""
    nibabel = fw.import_extra("nibabel", "volume")
    try:
        if path.suffix == ".npy":
            voxels, affine = np.load(path).astype(np.float32), None
        else:
            file = nibabel.load(path)
            voxels, affine = file.get_fdata(dtype=np.float32), file.affine
    except (OSError, ValueError, EOFError, ZlibError, nibabel.filebasedimages.ImageFileError) as error:
        raise fw.UsageError(f"Cannot read the volume {path}: {error}.") from None

    if voxels.ndim == 3:
        voxels = voxels[..., None]
    if voxels.shape[3:] != (channels,):
        raise fw.UsageError(f"{path} has the shape {voxels.shape}, and needs 3 axes and then in_chans, {channels}.")
    return np.nan_to_num(np.moveaxis(voxels, 3, 0), posinf=0, neginf=0), affine


def turn_to_ras(affine: np.ndarray | None) -> tuple[list[int], list[int]]:
    """The order of the axes, and those to flip before, so that they run to the right, the front and the top."""
    if affine is None:
        return [0, 1, 2, 3], []
    places, directions = fw.import_extra("nibabel", "volume").io_orientation(affine).T
    return [0, *(places.argsort() + 1).tolist()], (np.flatnonzero(directions < 0) + 1).tolist()


def normalize(voxels: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
    if window:
        low, high = window
        return (voxels.clip(low, high) - low) / (high - low)
    spread = voxels.std(axis=(1, 2, 3), keepdims=True)
    return (voxels - voxels.mean(axis=(1, 2, 3), keepdims=True)) / np.where(spread > 0, spread, 1)
