"""A true and a predicted mask as small pictures, which the page lays over that of the input."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageOps

from foldwise.core.errors import import_extra

_LONGEST_SIDE = 320
_CLASS_COLOURS = ("#ffd43b", "#38d9a9", "#faa2c1", "#ff922b", "#a9e34b", "#99e9f2", "#a9805b", "#d0bfff")
# Where a picture is shrunk, the later one wins.
_OUTCOMES = {"right": "#c8ced6", "missed": "#339af0", "spurious": "#fa5252", "wrong class": "#cc5de8"}
_CLASSES_NAMED = 16


def describe_masks(mask: np.ndarray, truth: np.ndarray, image: np.ndarray | None) -> dict[str, Any]:
    """The masks have one shape, that of an image or a volume."""
    mask, truth = (np.atleast_2d(each.squeeze()) for each in (mask, truth))
    outcomes = _outcomes(mask, truth)
    counts = np.bincount(outcomes.ravel(), minlength=len(_OUTCOMES) + 1)[1:]
    described: dict[str, Any] = {"pixels": dict(zip(_OUTCOMES, counts.tolist(), strict=True))}
    if image is not None:
        image = _beside(image.squeeze(), mask.shape)
    places = []
    while mask.ndim > 2:
        axis, index = _telling_slice(outcomes)
        places.append(f"slice {index} of axis {axis}")
        mask, truth, outcomes = (each.take(index, axis) for each in (mask, truth, outcomes))
        if image is not None:
            image = image.take(index, axis)

    classes = np.union1d(mask, truth)
    described |= {
        "slice": ", ".join(places),
        "classes": [int(label) for label in classes[classes > 0][:_CLASSES_NAMED]],
        "true": _layer(_colour_codes(truth), _CLASS_COLOURS),
        "predicted": _layer(_colour_codes(mask), _CLASS_COLOURS),
        "errors": _layer(outcomes, tuple(_OUTCOMES.values())),
    }
    if image is not None:
        described["input"] = _photograph(image, _shrunk(outcomes).shape)
    return described


def colours() -> dict[str, Any]:
    """For the legend."""
    return {"classes": _CLASS_COLOURS, "outcomes": _OUTCOMES}


def read_image(path: Path) -> np.ndarray:
    name = path.name.lower()
    if name.endswith(".npy"):
        return np.load(path, mmap_mode="r")
    if name.endswith((".nii", ".nii.gz")):
        return np.asarray(import_extra("nibabel", "volume").load(path).dataobj)
    if name.endswith((".tif", ".tiff")):
        return import_extra("tifffile", "segment").imread(path)
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image) if image.format == "JPEG" else image
        if upright.mode in ("P", "1", "LA", "RGBA", "CMYK"):
            upright = upright.convert("RGB")
        return np.asarray(upright)


def _outcomes(mask: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each pixel's place in `_OUTCOMES`, from 1. The background is 0."""
    predicted, true = mask != 0, truth != 0
    conditions = [true & (mask == truth), true & ~predicted, predicted & ~true, mask != truth]
    return np.select(conditions, np.arange(1, 5, dtype=np.uint8), np.uint8(0))


def _telling_slice(outcomes: np.ndarray) -> tuple[int, int]:
    """Of the largest slices, the one with the most wrong voxels, and then with the most right ones."""
    axis = int(np.argmin(outcomes.shape))
    others = tuple(other for other in range(outcomes.ndim) if other != axis)
    right, wrong = (np.count_nonzero(chosen, axis=others) for chosen in (outcomes == 1, outcomes > 1))
    return axis, int(np.lexsort([right, wrong])[-1])


def _beside(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """With the mask's axes first, and then any channels. A flat image may be of another size."""
    if image.shape[: len(shape)] == shape and image.ndim <= len(shape) + 1:
        return image
    if image.shape[1:] == shape:
        return np.moveaxis(image, 0, -1)
    if len(shape) == 2 and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] == 3)):
        return image
    return None


def _colour_codes(mask: np.ndarray) -> np.ndarray:
    """The colours come round again for many classes."""
    labels = mask.astype(np.int32)
    return np.where(labels > 0, (labels - 1) % len(_CLASS_COLOURS) + 1, 0).astype(np.uint8)


def _shrunk(codes: np.ndarray) -> np.ndarray:
    """By the highest code of each block, so that a speck or a thin line still shows."""
    step = math.ceil(max(codes.shape) / _LONGEST_SIDE)
    for axis in (0, 1):
        codes = np.maximum.reduceat(codes, np.arange(0, codes.shape[axis], step), axis)
    return codes


def _layer(codes: np.ndarray, palette: tuple[str, ...]) -> str:
    picture = Image.fromarray(_shrunk(codes))
    picture.putpalette([level for colour in ("black", *palette) for level in ImageColor.getrgb(colour)])
    return _data_url(picture, "png", transparency=0)


def _photograph(image: np.ndarray, shape: tuple[int, ...]) -> str:
    """Three channels are RGB, and of any others the first is shown. Scans are dark, so the contrast is stretched."""
    if image.ndim == 3 and image.shape[2] != 3:
        image = image[..., 0]
    step = max(1, max(image.shape[:2]) // (2 * _LONGEST_SIDE))
    levels = np.nan_to_num(image[::step, ::step].astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(levels, [0.1, 99.9])
    levels = np.clip((levels - low) / ((high - low) or 1), 0, 1)
    picture = Image.fromarray((255 * levels).astype(np.uint8)).resize((shape[1], shape[0]), Image.Resampling.BOX)
    if max(shape) <= _LONGEST_SIDE // 4:  # it is enlarged, and JPEG's blocks would show
        return _data_url(picture, "png")
    return _data_url(picture, "jpeg", quality=80)


def _data_url(picture: Image.Image, file_format: str, **options: Any) -> str:
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return f"data:image/{file_format};base64,{base64.b64encode(file.getvalue()).decode()}"
