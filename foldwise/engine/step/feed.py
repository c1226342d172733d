"""The feed yields one optimizer step at a time. Epochs, `max_steps` and streams differ only here."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.core.errors import UsageError
from foldwise.engine.data.fetch import Batch, BatchRequest, MapLoader, is_stream, stream_batches
from foldwise.engine.data.sampling import epoch_order
from foldwise.engine.process import cuda
from foldwise.engine.process.context import Position
from foldwise.engine.process.lifecycle import process
from foldwise.engine.process.seeding import reseed
from foldwise.engine.step.progress import Progress, Step


class Feed:
    def __init__(self, cfg: Config, build_dataset: Callable[[], Any]) -> None:
        self._cfg = cfg
        self._build_dataset = build_dataset
        self._batches_a_step = cfg.world_size * cfg.grad_accumulation  # on all ranks
        self._loader: MapLoader | None = None  # a stream has none
        self._load_dataset(epoch=0)
        self.steps_per_epoch = self._count_steps()  # None for a stream with no length
        self.total_steps: int | None = None
        if cfg.max_steps:
            self.total_steps = cfg.max_steps
        elif self.steps_per_epoch:
            self.total_steps = self.steps_per_epoch * cfg.epochs

    def steps(self, progress: Progress) -> Iterator[Step]:
        """The steps from where `progress` stands until it is done."""
        epoch, batches_done = progress.epoch, progress.position
        if progress.epoch_ended:
            epoch, batches_done = epoch + 1, 0
        while not progress.done:
            progress.begin_epoch(epoch)
            if self._cfg.reload_train_loader and epoch != self._dataset_epoch:
                self._load_dataset(epoch)
            if self._loader is None:
                steps = self._stream_steps(epoch, batches_done)
            else:
                steps = self._map_steps(self._loader, epoch, batches_done, progress.samples)
            for number, step in enumerate(steps):
                step.starts_epoch = number == 0
                progress.begin_step(step)
                yield step
                if progress.done:
                    break
            epoch, batches_done = epoch + 1, 0
        self._loader = None  # ends the workers

    def _load_dataset(self, epoch: int) -> None:
        reseed((self._cfg.seed, epoch, "dataset"))
        self.dataset = self._build_dataset()
        self._dataset_epoch = epoch
        self._loader = None
        if not is_stream(self.dataset):
            self._loader = MapLoader(self._cfg, self.dataset, "train")

    def _count_steps(self) -> int | None:
        cfg = self._cfg
        items_a_step = cfg.batch_size * self._batches_a_step
        if not is_stream(self.dataset):
            return math.ceil(len(epoch_order(cfg, self.dataset, 0)) / items_a_step)
        if cfg.data_sample > 0 or cfg.random_sampler_frac or cfg.group_by_length:
            raise UsageError("data_sample, random_sampler_frac and group_by_length need a map-style dataset.")
        length = self._stream_length()
        if length is None:
            return None
        return max(1, math.ceil(length / items_a_step))

    def _map_steps(self, loader: MapLoader, epoch: int, batches_done: int, samples_done: int) -> Iterator[Step]:
        size = self._cfg.batch_size
        order = epoch_order(self._cfg, self.dataset, epoch)
        count = math.ceil(len(order) / size)
        starts = range(batches_done, count, self._batches_a_step)  # each step's first micro-batch
        loaded = loader.fetch(self._requests(order, starts, epoch, samples_done))
        for start in starts:
            batches = []
            for number in self._own_batches(start, count):
                batch = next(loaded)
                if number >= count:
                    batch = batch._replace(items=0)
                batches.append(batch)
            end = min(start + self._batches_a_step, count)
            samples = min(end * size, len(order)) - start * size
            yield Step(batches, samples, epoch, position=end, ends_epoch=end == count)

    def _requests(self, order: np.ndarray, starts: range, epoch: int, samples_done: int) -> Iterator[BatchRequest]:
        size, count = self._cfg.batch_size, starts.stop
        for start in starts:
            position = Position(epoch, samples_done + (start - starts.start) * size)
            for number in self._own_batches(start, count):
                if number >= count:
                    number = start  # a filler
                rows = order[number * size : (number + 1) * size].tolist()
                yield BatchRequest((self._cfg.seed, epoch, number), rows, position)

    def _own_batches(self, start: int, count: int) -> range:
        """The numbers of this rank's micro-batches in a step. In a short last step, some lie beyond `count`."""
        ranks = self._cfg.world_size
        for_each_rank = math.ceil(min(self._batches_a_step, count - start) / ranks)
        return range(start + self._cfg.rank, start + for_each_rank * ranks, ranks)

    def _stream_steps(self, epoch: int, batches_done: int) -> Iterator[Step]:
        cfg = self._cfg
        loaded = stream_batches(cfg, self.dataset, "train", cfg.batch_size, epoch)
        if batches_done:
            say(f"Replaying {batches_done // self._batches_a_step} steps of the stream.")
        batches, sizes_by_rank = self._read_step(loaded)
        if not any(sizes_by_rank):
            raise UsageError(f"The training stream gave no items in epoch {epoch}.")

        position = epoch_samples = 0
        while any(sizes_by_rank):
            next_batches, next_sizes = self._read_step(loaded)  # only looking ahead tells that this step ends the epoch
            ends_epoch = not any(next_sizes)
            samples = sum(sum(sizes) for sizes in sizes_by_rank)
            position += self._batches_a_step
            epoch_samples += samples
            if position > batches_done:
                batches = _with_fillers(batches, [len(sizes) for sizes in sizes_by_rank])
                if ends_epoch and epoch == 0 and not cfg.row_limit:
                    self._check_length(epoch_samples)
                yield Step(batches, samples, epoch, position, ends_epoch)
            batches, sizes_by_rank = next_batches, next_sizes

    def _read_step(self, loaded: Iterator[Batch]) -> tuple[list[Batch], list[list[int]]]:
        """This rank's next batches of a stream, and the sizes of every rank's."""
        batches = list(itertools.islice(loaded, self._cfg.grad_accumulation))
        return batches, process.ranks.exchange([batch.items for batch in batches])

    def _stream_length(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def _check_length(self, total: int) -> None:
        length = self._stream_length()
        if length is not None and length != total:
            warn(
                f"The stream gave {total} items on all ranks and workers, but its __len__ is {length}. "
                "It must split itself by cfg.rank and worker, and count the whole in __len__."
            )


def _with_fillers(batches: list[Batch], counts_by_rank: list[int]) -> list[Batch]:
    """As many batches as the rank with the most has. That rank lends one of its own to those that ran dry."""
    most = max(counts_by_rank)
    if min(counts_by_rank) == most:
        return batches
    lender = counts_by_rank.index(most)
    offered = None
    if process.ranks.rank == lender:
        offered = cuda.back_on_cpu(batches[0])
    filler = process.ranks.broadcast_in_step(offered, lender)._replace(items=0)
    return batches + [filler] * (most - len(batches))
