"""Find WebDataset shards, deal them to ranks and workers, and decode their scans."""

import gzip
import io
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import foldwise as fw

VARIANT = re.compile(r"(?<![A-Za-z0-9])K-\d+")
SLICE = re.compile(r"(\d+)\.(\d+)\.png")
MAP = re.compile(r"desc_(\d+)\.npy")
END_OF_TAR = bytes(1024)


def find_shards(cfg: fw.Config, split: str) -> list[list[Path]]:
    """A split's shards, each as the list of its variants."""
    pattern = cfg.shard_pattern.replace("{split}", split)
    variants = defaultdict(list)
    for path in sorted(Path(cfg.shard_dir).expanduser().glob(pattern)):
        variants[path.with_name(VARIANT.sub("K", path.name))].append(path)
    if not variants:
        raise fw.UsageError(f"No file in {cfg.shard_dir} matches {pattern}. Mend shard_dir or shard_pattern.")
    return [variants[name] for name in sorted(variants)]


def deal(shards: list[Path], reader: int, readers: int) -> list[tuple[Path, int, int]]:
    """What one reader reads, as (shard, first scan, stride). Readers share a shard only if there are too few."""
    if len(shards) >= readers:
        return [(shard, 0, 1) for shard in shards[reader::readers]]
    place, shard = divmod(reader, len(shards))
    return [(shards[shard], place, len(range(shard, readers, len(shards))))]


def read_shard(path: Path) -> Iterator[dict[str, Any]]:
    """Each scan's files, undecoded, by what follows the first dot of their names."""
    tars = fw.import_extra("webdataset.tariterators", "afm")
    try:
        with open_whole(path) as stream:
            yield from tars.group_by_keys(tars.tar_file_expander([{"url": path.name, "stream": stream}]))
    except (tarfile.TarError, zlib.error, gzip.BadGzipFile, EOFError, ValueError) as error:
        raise fw.UsageError(f"{path} is damaged, or is no tar file: {error.args[0]}.") from None


def open_whole(path: Path) -> io.BufferedIOBase:
    """By itself, tarfile takes a shard that was cut off between two files for a shorter one."""
    with path.open("rb") as file:
        if file.read(2) == b"\x1f\x8b":
            return gzip.open(path)
        file.seek(max(path.stat().st_size - len(END_OF_TAR), 0))
        if file.read() != END_OF_TAR:
            raise EOFError("its end is missing")
    return path.open("rb")


def decode_stacks(files: dict[str, Any], tips: list[int], n_slices: int) -> np.ndarray:
    """The nearest slices of each tip, (tips, slices, x, y), turned to line up with the maps."""
    names = {(int(found[2]), int(found[1])): name for name in files if (found := SLICE.fullmatch(name))}
    last = max([n_slices - 1, *(z for _, z in names)])
    wanted = [(tip, z) for tip in tips for z in range(last + 1 - n_slices, last + 1)]
    for tip, z in wanted:
        if (tip, z) not in names:
            raise ValueError(f"it lacks {z:02d}.{tip}.png, which tips = {tips} and n_slices = {n_slices} ask for")
    images = [np.asarray(Image.open(io.BytesIO(files[names[key]])).convert("F")) for key in wanted]
    stacks = np.stack(images).reshape(len(tips), n_slices, *images[0].shape)
    return np.rot90(stacks, -1, axes=(2, 3)).copy()


def decode_maps(files: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray | None:
    """The maps of desc_0.npy, desc_1.npy and so on, (components, x, y). A measured scan has none."""
    names = sorted((int(found[1]), name) for name in files if (found := MAP.fullmatch(name)))
    if not names:
        return None
    arrays = [np.load(io.BytesIO(files[name])) for _, name in names]
    maps = np.concatenate([array.reshape(-1, *array.shape[-2:]) for array in arrays]).astype(np.float32)
    if maps.shape != shape:
        raise ValueError(f"its maps have the shape {maps.shape}, but components and its images ask for {shape}")
    return maps
