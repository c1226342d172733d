"""Force-microscope scans, streamed from tar shards."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

import foldwise as fw
from augment_afm import augment, normalise
from shards_afm import deal, decode_maps, decode_stacks, find_shards, read_shard


class CustomDataset(IterableDataset):
    def __init__(self, df: None, cfg: fw.Config, aug: Any = None, mode: str = "train") -> None:
        if df is not None or aug is not None:
            raise fw.UsageError("ds_afm takes no table and no augmentation object. Set shard_dir, and see augment_afm.")
        self.df, self.cfg, self.mode = df, cfg, mode
        self.shards = find_shards(cfg, mode)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        cfg, info = self.cfg, get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        scans = self.read(worker * cfg.world_size + cfg.rank, workers * cfg.world_size)
        if self.mode == "train":
            scans = shuffled(scans, cfg.shuffle_buffer)
        pictures = cfg.picture_batches * cfg.batch_size_test if self.mode == "test" else 0
        for count, files in enumerate(scans):
            yield self.item(files) | {"pictured": count < pictures}

    def epoch_shards(self) -> list[Path]:
        """The same on every rank and worker. Evaluation keeps to the first variant, so that epochs compare."""
        if self.mode != "train":
            return [variants[0] for variants in self.shards]
        rng = random.Random(f"{self.cfg.seed} {self.cfg.curr_epoch}")
        return [rng.choice(variants) for variants in rng.sample(self.shards, len(self.shards))]

    def read(self, reader: int, readers: int) -> Iterator[dict[str, Any]]:
        log = self.cfg.run_dir / f"shards_seed{self.cfg.seed}" / f"reader{reader}.log"
        log.parent.mkdir(exist_ok=True)
        for shard, first, stride in deal(self.epoch_shards(), reader, readers):
            with log.open("a", encoding="utf-8") as file:
                print(self.mode, self.cfg.curr_epoch, shard.name, f"{first + 1}/{stride}", sep="\t", file=file)
            yield from islice(read_shard(shard), first, None, stride)

    def item(self, files: dict[str, Any]) -> dict[str, Any]:
        cfg, name = self.cfg, f"{files['__url__']}/{files['__key__']}"
        try:
            stacks = normalise(torch.from_numpy(decode_stacks(files, cfg.tips, cfg.n_slices)))
            maps = decode_maps(files, (len(cfg.components), *stacks.shape[2:]))
        except (ValueError, OSError, EOFError) as error:
            raise fw.UsageError(f"Cannot use the scan {name}: {error}.") from None
        item = {"scan": name, "stacks": stacks, "xyz": files.get("xyz", b"").decode(errors="replace")}
        if maps is None:
            if self.mode != "test" or cfg.score_test:
                raise fw.UsageError(
                    f"The scan {name} has no desc_0.npy. Only test scans may lack it, with score_test off."
                )
        elif self.mode == "train":
            item["stacks"], item["maps"] = augment(stacks, torch.from_numpy(maps), cfg)
        else:
            item["maps"] = torch.from_numpy(maps)
        return item


def shuffled(items: Iterable[Any], size: int) -> Iterator[Any]:
    buffer: list[Any] = []
    for item in items:
        buffer.append(item)
        if len(buffer) > size:
            yield buffer.pop(random.randrange(len(buffer)))
    random.shuffle(buffer)
    yield from buffer
