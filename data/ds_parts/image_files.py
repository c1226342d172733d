"""Read any image that OpenCV can: grey, colour or with alpha, and 8-bit, 16-bit or float."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import foldwise as fw

JPEG_START = b"\xff\xd8"
# By the channels that a file has and those that are wanted.
CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2RGB,
    (1, 4): cv2.COLOR_GRAY2RGBA,
    (3, 1): cv2.COLOR_BGR2GRAY,
    (3, 3): cv2.COLOR_BGR2RGB,
    (3, 4): cv2.COLOR_BGR2RGBA,
    (4, 4): cv2.COLOR_BGRA2RGBA,
}


def image_folder(cfg: fw.Config, mode: str) -> Path:
    """The folder that the config names, else the one that the table lies in."""
    if mode == "test" and cfg.test_data_folder:
        return Path(cfg.test_data_folder)
    if cfg.data_folder:
        return Path(cfg.data_folder)
    table = {"val": cfg.val_df, "test": cfg.test_df}.get(mode) or cfg.train_df
    return Path(fw.as_list(table)[0]).parent


def read_image(path: Path, channels: int) -> np.ndarray:
    """Height x width x channels, as float32 from 0 to 1. Three channels are RGB, and four RGBA."""
    check_size(path)
    decoded = decode(path)
    image = np.atleast_3d(decoded).astype(np.float32)
    if decoded.dtype.kind in "iu":
        image /= np.iinfo(decoded.dtype.name).max
    if image.shape[2] == 4 and channels != 4:  # what is transparent shows white
        alpha = image[..., 3:]
        image = image[..., :3] * alpha + 1 - alpha

    found = image.shape[2]
    if (found, channels) in CONVERSIONS:
        return np.atleast_3d(cv2.cvtColor(image, CONVERSIONS[found, channels]))
    if found != channels:
        raise fw.UsageError(f"{path} has {found} channel(s), which cannot become in_chans {channels}.")
    return image


def check_size(path: Path) -> None:
    """Pillow reads just the header, and has a limit of pixels. What it cannot open is left to OpenCV's limit."""
    try:
        with suppress(OSError, ValueError):
            Image.open(path).close()
    except Image.DecompressionBombError as error:
        advice = "If you trust it, raise PIL.Image.MAX_IMAGE_PIXELS."
        raise fw.UsageError(f"{path} is too large. {error} {advice}") from None


def decode(path: Path) -> np.ndarray:
    try:
        data = np.fromfile(path, np.uint8)
    except OSError as error:
        raise fw.UsageError(f"Cannot read the image {path}: {error.strerror}.") from None
    flag = cv2.IMREAD_UNCHANGED  # keeps alpha, but would ignore a JPEG's rotation
    if data[:2].tobytes() == JPEG_START:
        flag = cv2.IMREAD_ANYCOLOR
    try:
        decoded = cv2.imdecode(data, flag)  # unlike imread, it refuses a truncated JPEG
    except cv2.error:
        decoded = None
    if decoded is None:
        raise fw.UsageError(f"{path} is damaged, too large, or no image that OpenCV reads.")
    return decoded
