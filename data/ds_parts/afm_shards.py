"""Find WebDataset shards, deal them to ranks and workers, and decode their scans."""

import gzip
import io
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import foldwise as fw

VARIANT = re.compile(r"(?<![A-Za-z0-9])K-\d+")
SLICE = re.compile(r"(?P<z>\d+)\.(?P<tip>\d+)\.png")
MAP = re.compile(r"desc_(?P<number>\d+)\.npy")
GZIP_START = b"\x1f\x8b"
END_OF_TAR = bytes(1024)


class Share(NamedTuple):
    """The scans of a shard that one reader takes."""

    shard: Path
    first: int
    stride: int


def find_shards(cfg: fw.Config, split: str) -> list[list[Path]]:
    """A split's shards, each as the list of its variants."""
    pattern = cfg.shard_pattern.replace("{split}", split)
    variants = defaultdict(list)
    for path in sorted(Path(cfg.shard_dir).expanduser().glob(pattern)):
        variants[path.with_name(VARIANT.sub("K", path.name))].append(path)
    if not variants:
        raise fw.UsageError(f"No file in {cfg.shard_dir} matches {pattern}. Fix shard_dir or shard_pattern.")
    return [variants[name] for name in sorted(variants)]


def deal(shards: list[Path], reader: int, n_readers: int) -> list[Share]:
    """What one reader reads. Readers share a shard only if there are too few."""
    if len(shards) >= n_readers:
        return [Share(shard, first=0, stride=1) for shard in shards[reader::n_readers]]
    first, index = divmod(reader, len(shards))
    readers_of_shard = range(index, n_readers, len(shards))
    return [Share(shards[index], first, stride=len(readers_of_shard))]


def read_shard(path: Path) -> Iterator[dict[str, Any]]:
    """Each scan's files, undecoded, by what follows the first dot of their names."""
    tars = fw.import_extra("webdataset.tariterators", "afm")
    try:
        with open_whole(path) as stream:
            files = tars.tar_file_expander([{"url": path.name, "stream": stream}])
            yield from tars.group_by_keys(files)
    except (tarfile.TarError, zlib.error, gzip.BadGzipFile, EOFError, ValueError) as error:
        raise fw.UsageError(f"{path} is damaged, or is no tar file: {error.args[0]}.") from None


def open_whole(path: Path) -> io.BufferedIOBase:
    """By itself, tarfile takes a shard that was cut off between two files for a shorter one."""
    with path.open("rb") as file:
        if file.read(2) == GZIP_START:
            return gzip.open(path)
        file.seek(max(path.stat().st_size - len(END_OF_TAR), 0))
        if file.read() != END_OF_TAR:
            raise EOFError("its end is missing")
    return path.open("rb")


def decode_stacks(files: dict[str, Any], tips: list[int], n_slices: int) -> np.ndarray:
    """The nearest slices of each tip, (tips, slices, x, y), turned to line up with the maps."""
    pngs = {}
    nearest = n_slices - 1
    for name, content in files.items():
        match = SLICE.fullmatch(name)
        if match:
            z = int(match["z"])
            pngs[int(match["tip"]), z] = content
            nearest = max(nearest, z)

    images = []
    for tip in tips:
        for z in range(nearest + 1 - n_slices, nearest + 1):
            if (tip, z) not in pngs:
                raise ValueError(f"it lacks {z:02d}.{tip}.png, which tips = {tips} and n_slices = {n_slices} ask for")
            image = Image.open(io.BytesIO(pngs[tip, z]))
            images.append(np.asarray(image.convert("F")))
    stacks = np.stack(images).reshape(len(tips), n_slices, *images[0].shape)
    return np.rot90(stacks, -1, axes=(2, 3)).copy()


def decode_maps(files: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray | None:
    """The maps of desc_0.npy, desc_1.npy and so on, (components, x, y). A measured scan has none."""
    arrays = {}
    for name, content in files.items():
        match = MAP.fullmatch(name)
        if match:
            array = np.load(io.BytesIO(content))
            arrays[int(match["number"])] = array.reshape(-1, *array.shape[-2:])
    if not arrays:
        return None
    maps = np.concatenate([arrays[number] for number in sorted(arrays)]).astype(np.float32)
    if maps.shape != shape:
        raise ValueError(f"its maps have the shape {maps.shape}, but components and its images ask for {shape}")
    return maps
