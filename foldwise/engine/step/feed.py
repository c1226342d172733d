"""The feed yields one optimizer step at a time. Epochs, `max_steps` and streams differ only here."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.core.errors import UsageError
from foldwise.engine.data.fetch import Batch, Ticket, TicketLoader, is_stream, stream_batches
from foldwise.engine.data.sampling import epoch_order
from foldwise.engine.parallel import ranks
from foldwise.engine.process import cuda, stopping
from foldwise.engine.process.seeding import reseed
from foldwise.engine.step.progress import Progress


@dataclass
class Step:
    """This rank's share of one optimizer step.

    Every rank has as many batches. One that lacks its own has fillers of 0 items, copies of a real batch of the
    step, which keep the collectives in line.
    """

    batches: list[Batch]
    samples: int  # on all ranks
    position: int  # the epoch's micro-batches that are done after this step
    ends_epoch: bool
    starts_epoch: bool = False  # also the first step after a resume


class Feed:
    def __init__(self, cfg: Config, build_dataset: Callable[[], Any]) -> None:
        self._cfg, self._build_dataset = cfg, build_dataset
        self._window = cfg.world_size * cfg.grad_accumulation
        self._load(0)
        self.steps_per_epoch: int | None = None
        if not is_stream(self.dataset):
            self.steps_per_epoch = math.ceil(len(epoch_order(cfg, self.dataset, 0)) / (cfg.batch_size * self._window))
        elif cfg.data_sample > 0 or cfg.random_sampler_frac or cfg.group_by_length:
            raise UsageError("data_sample, random_sampler_frac and group_by_length need a map-style dataset.")
        elif (length := self._stream_length()) is not None:
            self.steps_per_epoch = max(1, math.ceil(length / (cfg.batch_size * self._window)))
        self.total_steps = cfg.max_steps or (self.steps_per_epoch and self.steps_per_epoch * cfg.epochs)

    def _load(self, epoch: int) -> None:
        reseed((self._cfg.seed, epoch, "dataset"))
        self.dataset, self._loaded_for = self._build_dataset(), epoch
        self._loader = None if is_stream(self.dataset) else TicketLoader(self._cfg, self.dataset, "train")

    def _stream_length(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def steps(self, progress: Progress) -> Iterator[Step]:
        """The steps from where `progress` stands until it is done."""
        cfg = self._cfg
        epoch, position = (progress.epoch + 1, 0) if progress.epoch_ended else (progress.epoch, progress.position)
        while not progress.done:
            cfg.curr_epoch = epoch
            if cfg.reload_train_loader and epoch != self._loaded_for:
                self._load(epoch)
            steps = self._from_stream(position) if self._loader is None else self._from_rows(epoch, position)
            for number, step in enumerate(steps):
                stopping.defer(True)
                cfg.neptune_run.start_step(progress.step + 1)
                step.starts_epoch = number == 0
                yield step
                cuda.empty_cache_if_due(cfg, progress.step)
                if progress.done:
                    break
            epoch, position = epoch + 1, 0
        self._loader = None  # ends the workers

    def _from_rows(self, epoch: int, first: int) -> Iterator[Step]:
        cfg, size = self._cfg, self._cfg.batch_size
        order = epoch_order(cfg, self.dataset, epoch)
        count = math.ceil(len(order) / size)
        seen_before = cfg.curr_step - first * size

        def share(start: int) -> range:
            ours = math.ceil(min(self._window, count - start) / cfg.world_size)
            return range(start + cfg.rank, start + ours * cfg.world_size, cfg.world_size)

        def tickets() -> Iterator[Ticket]:
            for start in range(first, count, self._window):
                for k in (k if k < count else start for k in share(start)):
                    rows = order[k * size : (k + 1) * size].tolist()
                    yield Ticket((cfg.seed, epoch, k), rows, epoch, seen_before + start * size)

        assert self._loader
        loaded = self._loader.fetch(tickets())
        for start in range(first, count, self._window):
            batches = [next(loaded) if k < count else next(loaded)._replace(items=0) for k in share(start)]
            end = min(start + self._window, count)
            yield Step(batches, min(end * size, len(order)) - start * size, end, ends_epoch=end == count)

    def _from_stream(self, first: int) -> Iterator[Step]:
        cfg = self._cfg
        loaded = stream_batches(cfg, self.dataset, "train", cfg.batch_size)

        def read_step() -> tuple[list[Batch], list[list[int]]]:
            batches = list(itertools.islice(loaded, cfg.grad_accumulation))
            return batches, ranks.exchange([batch.items for batch in batches])

        if first:
            say(f"Replaying {first // self._window} steps of the stream.")
        position = total = 0
        batches, items = read_step()
        if not any(items):
            raise UsageError(f"The training stream gave no items in epoch {cfg.curr_epoch}.")
        while any(items):
            following = read_step()  # only looking ahead tells that this step ends the epoch
            position, samples = position + self._window, sum(map(sum, items))
            total += samples
            if position > first:
                counts = [len(of_rank) for of_rank in items]
                if min(counts) < max(counts):
                    own = batches and cuda.back_on_cpu(batches[0])
                    filler = ranks.share_from(counts.index(max(counts)), own)
                    batches += [filler._replace(items=0)] * (max(counts) - len(batches))
                ends_epoch = not any(following[1])
                if ends_epoch and cfg.curr_epoch == 0 and not cfg.row_limit:
                    self._check_length(total)
                yield Step(batches, samples, position, ends_epoch)
            batches, items = following

    def _check_length(self, total: int) -> None:
        length = self._stream_length()
        if length is not None and length != total:
            warn(
                f"The stream gave {total} items on all ranks and workers, but its __len__ is {length}. "
                "It must split itself by cfg.rank and worker, and count the whole in __len__."
            )
