"""Force-microscope scans, streamed from tar shards."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

import foldwise as fw
from ds_parts.afm_augment import augment, normalise
from ds_parts.afm_shards import deal, decode_maps, decode_stacks, find_shards, read_shard
from ds_parts.streams import this_reader


class CustomDataset(IterableDataset):
    def __init__(self, df: None, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        if df is not None or aug is not None:
            raise fw.UsageError("ds_afm takes no table and no augmentation object. Set shard_dir, and see cfg_afm.")
        self.df = df
        self.cfg = cfg
        self.mode = mode
        self.shards = find_shards(cfg, mode)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        scans = self.read_scans()
        if self.mode == "train":
            scans = shuffled(scans, self.cfg.shuffle_buffer)
        n_pictures = self.cfg.picture_batches * self.cfg.batch_size_test
        for count, files in enumerate(scans):
            item = self.item(files)
            item["pictured"] = self.mode == "test" and count < n_pictures
            yield item

    def epoch_shards(self) -> list[Path]:
        """The same on every rank and worker. Evaluation keeps to the first variant, so that epochs compare."""
        if self.mode != "train":
            return [variants[0] for variants in self.shards]
        rng = random.Random(f"{self.cfg.seed} {self.cfg.curr_epoch}")
        return [rng.choice(variants) for variants in rng.sample(self.shards, len(self.shards))]

    def read_scans(self) -> Iterator[dict[str, Any]]:
        """This reader's scans, undecoded. Its log gets a line for each shard."""
        reader, n_readers = this_reader(self.cfg)
        log = self.cfg.run_dir / f"shards_seed{self.cfg.seed}" / f"reader{reader}.log"
        log.parent.mkdir(exist_ok=True)
        for shard, first, stride in deal(self.epoch_shards(), reader, n_readers):
            with log.open("a", encoding="utf-8") as file:
                print(self.mode, self.cfg.curr_epoch, shard.name, f"{first + 1}/{stride}", sep="\t", file=file)
            yield from islice(read_shard(shard), first, None, stride)

    def item(self, files: dict[str, Any]) -> dict[str, Any]:
        cfg = self.cfg
        name = f"{files['__url__']}/{files['__key__']}"
        try:
            stacks = normalise(torch.from_numpy(decode_stacks(files, cfg.tips, cfg.n_slices)))
            maps = decode_maps(files, (len(cfg.components), *stacks.shape[2:]))
        except (ValueError, OSError, EOFError) as error:
            raise fw.UsageError(f"Cannot use the scan {name}: {error}.") from None
        if maps is None and (self.mode != "test" or cfg.score_test):
            raise fw.UsageError(f"The scan {name} has no desc_0.npy. Only test scans may lack it, with score_test off.")

        item = {"scan": name, "stacks": stacks, "xyz": files.get("xyz", b"").decode(errors="replace")}
        if maps is not None:
            item["maps"] = torch.from_numpy(maps)
        if self.mode == "train":
            item["stacks"], item["maps"] = augment(stacks, item["maps"], cfg)
        return item


def shuffled(items: Iterable[Any], size: int) -> Iterator[Any]:
    buffer: list[Any] = []
    for item in items:
        buffer.append(item)
        if len(buffer) > size:
            yield buffer.pop(random.randrange(len(buffer)))
    random.shuffle(buffer)
    yield from buffer
