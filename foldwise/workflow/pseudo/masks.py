"""Masks as labels, in the form that the training table has: run-length text, nested lists or files."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, import_extra
from foldwise.predictions.arrays import as_cells
from foldwise.predictions.masks.overlap import mask_and_truth
from foldwise.predictions.masks.reading import is_run_length, read_mask
from foldwise.predictions.masks.run_length import rle_encode
from foldwise.predictions.table import Predictions
from foldwise.workflow.pseudo.labels import Labels, no_confidence
from foldwise.workflow.pseudo.sequences import require_finite
from foldwise.workflow.target_kinds import filled_cells, is_list

MASKS = "masks"  # the folder beside the tables
_EXAMPLES_READ = 20
_NAME_LENGTH = 20
_SUFFIXES = (".npy", ".nii.gz", ".nii", ".tif", ".tiff")  # any other picture becomes a PNG file


class MaskFiles:
    """They wait in `staging` until the tables are written.

    A file is named by its content. So other masks give another table, which the runs and the leak guards notice.
    """

    def __init__(self, staging: Path, out: Path) -> None:
        self._staging = staging
        self.folder = out / MASKS

    def add(self, mask: np.ndarray, suffix: str) -> Path:
        """Where it will lie."""
        content = hashlib.sha256(repr(mask.shape).encode() + mask.tobytes())
        name = content.hexdigest()[:_NAME_LENGTH] + suffix
        file = self._staging / name
        if suffix == ".npy":
            np.save(file, mask)
        elif suffix.startswith(".nii"):
            nibabel = import_extra("nibabel", "volume")
            nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), file)
        elif suffix.startswith(".tif"):
            import_extra("tifffile", "segment").imwrite(file, mask, photometric="minisblack", compression="zlib")
        else:
            Image.fromarray(mask).save(file)
        return self.folder / name

    def put_in_place(self) -> None:
        """And remove those of the tables that are replaced."""
        names = {file.name for file in self._staging.iterdir()}
        for file in self.folder.glob("[0-9a-f]" * _NAME_LENGTH + ".*"):
            if file.name not in names:
                file.unlink()
        for name in names:
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.move(self._staging / name, self.folder / name)


def mask_labels(cfg: Config, target: str, truth: pd.Series, predictions: Predictions, hard: bool) -> Labels:
    """Arrays stay as they are, so that `MaskForm.cells` need write only the rows that are kept."""
    if target not in predictions.array_columns:
        return _coded_masks(target, predictions, hard)
    require_finite(target, predictions)
    if not hard:
        return Labels({target: predictions.frame[target]})
    form = MaskForm(cfg, truth)
    confidence = [expected_dice(array, form.mask_of(array), target) for array in predictions.frame[target]]
    return Labels({target: predictions.frame[target]}, np.array(confidence))


def _coded_masks(target: str, predictions: Predictions, hard: bool) -> Labels:
    if hard:
        raise no_confidence(target, "text")
    if predictions.has_numbers_for(target) and predictions.frame[target].notna().any():
        raise UsageError(f"No label can be made of {target}: the table has masks, and the predictions numbers.")
    return Labels({target: predictions.frame[target]})


def expected_dice(probabilities: np.ndarray, mask: np.ndarray, target: str) -> float:
    """What the mask would score if the probabilities were true. The sure background, most pixels, earns nothing.

    An empty mask is as sure as its least sure pixel.
    """
    if probabilities.dtype.kind != "f":
        raise no_confidence(target, "a mask")
    channels = probabilities.reshape(-1, *mask.shape).astype(np.float32)
    if channels.min() < -0.5 or channels.max() > 1.5:  # resizing may overshoot a little
        raise no_confidence(target, "numbers outside 0 to 1")
    channels = channels.clip(0, 1)
    if len(channels) > 1:
        channels = channels[1:]  # less the background's
    scores = []
    for label, channel in enumerate(channels, 1):
        chosen = mask == label
        if chosen.any():
            scores.append(2 * channel[chosen].sum() / (chosen.sum() + channel.sum()))
    if not scores:
        return float(1 - channels.max())
    return float(np.mean(scores))


class MaskForm:
    """How a column of the training table holds its masks."""

    def __init__(self, cfg: Config, truth: pd.Series) -> None:
        self._cfg = cfg
        self._target = truth.name
        shaped = [cell for cell in filled_cells(truth) if not is_run_length(cell)][:_EXAMPLES_READ]
        self._cell: Any = ""  # run-length text
        self._axes = 0
        self._is_black_and_white = False
        for cell in shaped:
            example = read_mask(cfg, cell, ())
            self._cell = cell
            self._axes = example.squeeze().ndim
            self._is_black_and_white = example.dtype == bool
            if example.any():
                break

    def mask_of(self, predicted: np.ndarray) -> np.ndarray:
        """The one that is scored, under the config's `threshold` and `min_component_size`."""
        if predicted.dtype.kind == "f" and getattr(self._cfg, "threshold", None) is None and predicted.min() < -0.5:
            raise UsageError(f"{self._target} holds no probabilities. Apply a sigmoid or a softmax, or set threshold.")
        blank: Any = ""
        if self._axes:
            blank = np.zeros(predicted.squeeze().shape[-self._axes :], bool)
        return mask_and_truth(self._cfg, predicted, blank)[0]

    def cells(self, arrays: Iterable[np.ndarray], files: MaskFiles, start: Path) -> np.ndarray:
        """A file's path leads from the folder `start`."""
        return as_cells([self._cell_of(self.mask_of(array), files, start) for array in arrays])

    def _cell_of(self, mask: np.ndarray, files: MaskFiles, start: Path) -> Any:
        if not self._axes:
            if mask.max() > 1:
                raise UsageError(
                    f"No label can be made of {self._target}: the predictions have several classes, "
                    "and the table's run-length text holds one."
                )
            return rle_encode(mask)
        pixels = mask.astype(np.min_scalar_type(int(mask.max())))
        if is_list(self._cell):
            return json.dumps(pixels.tolist()) if isinstance(self._cell, str) else pixels.tolist()
        suffix = next(filter(str(self._cell).lower().endswith, _SUFFIXES), ".png")
        if self._is_black_and_white and pixels.max() <= 1 and suffix in (".png", ".tif", ".tiff"):
            pixels = pixels * 255
        return relative_path(files.add(pixels, suffix), start)


def relative_path(path: Path, start: Path) -> str:
    """It holds through links, where `..` leads out of the folder that is linked to."""
    return Path(os.path.relpath(os.path.realpath(path), os.path.realpath(start))).as_posix()
