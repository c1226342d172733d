"""Read any image that OpenCV can: grey, colour or with alpha, and 8-bit, 16-bit or float."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import foldwise as fw


def read_image(path: Path, channels: int) -> np.ndarray:
    """Height x width x channels, as float32 from 0 to 1. Three channels are RGB, and four RGBA."""
    try:
        # Pillow reads just the header, and has a limit of pixels. What it cannot open is left to OpenCV's limit.
        with suppress(OSError, ValueError):
            Image.open(path).close()
        # Unlike imread, imdecode refuses a truncated JPEG. "Unchanged" keeps alpha, but ignores a JPEG's rotation.
        data = np.fromfile(path, np.uint8)
        is_jpeg = data[:2].tobytes() == b"\xff\xd8"
        decoded = cv2.imdecode(data, cv2.IMREAD_ANYCOLOR if is_jpeg else cv2.IMREAD_UNCHANGED)
    except OSError as error:
        raise fw.UsageError(f"Cannot read the image {path}: {error.strerror}.") from None
    except Image.DecompressionBombError as error:
        raise fw.UsageError(
            f"{path} is too large. {error} If you trust it, raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except cv2.error:
        decoded = None
    if decoded is None:
        raise fw.UsageError(f"{path} is damaged, too large, or no image that OpenCV reads.")

    white = np.iinfo(decoded.dtype.name).max if decoded.dtype.kind in "iu" else 1
    image = np.atleast_3d(decoded).astype(np.float32) / white
    if image.shape[2] == 4 and channels != 4:  # what is transparent shows white
        image = image[..., :3] * image[..., 3:] + 1 - image[..., 3:]
    conversion = {
        (1, 3): cv2.COLOR_GRAY2RGB,
        (1, 4): cv2.COLOR_GRAY2RGBA,
        (3, 1): cv2.COLOR_BGR2GRAY,
        (3, 3): cv2.COLOR_BGR2RGB,
        (3, 4): cv2.COLOR_BGR2RGBA,
        (4, 4): cv2.COLOR_BGRA2RGBA,
    }.get((image.shape[2], channels))
    if conversion is None and image.shape[2] != channels:
        raise fw.UsageError(f"{path} has {image.shape[2]} channel(s), which cannot become in_chans {channels}.")
    return image if conversion is None else np.atleast_3d(cv2.cvtColor(image, conversion))
