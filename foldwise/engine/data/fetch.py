"""Turn a dataset's items into seeded batches, in this process or in a loader worker."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from foldwise.config.options import Config
from foldwise.core.errors import FoldwiseError, first_few
from foldwise.engine.data.workers import load, make_loader
from foldwise.engine.process import cuda
from foldwise.engine.process.device import batch_to_device
from foldwise.engine.process.seeding import own_generators, reseed


class Ticket(NamedTuple):
    """An order for one batch. The epoch travels in it, since a persistent worker never sees `cfg` change."""

    key: tuple[Any, ...]
    rows: list[int]
    epoch: int
    samples_seen: int


class Batch(NamedTuple):
    data: Any
    items: int
    key: tuple[Any, ...]  # seeds its forward pass


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


class _Source:
    def __init__(self, cfg: Config, dataset: Any, stage: str) -> None:
        self.cfg, self.dataset, self.stage = cfg, dataset, stage
        self.collate = (cfg.tr_collate_fn if stage == "train" else cfg.val_collate_fn) or default_collate
        self.augmentations = own_generators(dataset, cfg)

    def reseed(self, key: tuple[Any, ...]) -> None:
        reseed((*key, "fetch"), augmentations=self.augmentations)


class _ByTicket(_Source, Dataset[Any]):
    def __getitem__(self, ticket: Ticket) -> Batch | FoldwiseError:
        samples_seen = self.cfg.curr_step
        self.cfg.curr_epoch, self.cfg.curr_step = ticket.epoch, ticket.samples_seen
        self.reseed(ticket.key)
        rows = ticket.rows
        try:
            if hasattr(self.dataset, "__getitems__"):
                items = self.dataset.__getitems__(rows)
            else:
                items = []
                for row in ticket.rows:
                    rows = [row]
                    items.append(self.dataset[row])
                rows = ticket.rows
            whole = isinstance(items, Mapping) and self.collate is default_collate
            return Batch(items if whole else self.collate(items), len(rows), ticket.key)
        except Exception as error:
            error.add_note(f"While loading {self._name(rows)} of the {self.stage} dataset.")
            if isinstance(error, FoldwiseError):
                return error
            if isinstance(error, StopIteration):  # the loader would take it for the end of the data
                raise RuntimeError("The dataset raised StopIteration.") from error
            raise
        finally:
            self.cfg.curr_step = samples_seen  # this batch may be fetched a step ahead

    def _name(self, rows: list[int]) -> str:
        words = f"row{'s' if len(rows) > 1 else ''} {first_few(rows)}"
        df, id_col = getattr(self.dataset, "df", None), self.cfg.id_col
        if isinstance(df, pd.DataFrame) and id_col in df and len(df) == len(self.dataset):
            words += f" ({id_col} {first_few(df[id_col].iloc[rows])})"
        return words


class _FromStream(_Source, IterableDataset[Any]):
    size: int

    def __iter__(self) -> Iterator[Batch | FoldwiseError]:
        cfg, worker = self.cfg, get_worker_info()
        epoch = cfg.curr_epoch if self.stage == "train" else 0
        key = (cfg.seed, self.stage, epoch, cfg.rank, worker.id if worker else 0)
        self.reseed((*key, "start"))
        number = 0
        try:
            items = itertools.islice(self.dataset, cfg.row_limit or None)
            for number in itertools.count():
                self.reseed((*key, number))
                if not (batch := list(itertools.islice(items, self.size))):
                    return
                yield Batch(self.collate(batch), len(batch), (*key, number))
        except Exception as error:
            error.add_note(f"While loading batch {number} (from item {number * self.size}) of the {self.stage} stream.")
            if not isinstance(error, FoldwiseError):
                raise
            yield error


class TicketLoader:
    """Batches of a map-style dataset. Its workers last as long as it does."""

    def __init__(self, cfg: Config, dataset: Any, stage: str) -> None:
        self._cfg, self._stage, self._tickets = cfg, stage, _Tickets()
        self._loader = make_loader(cfg, _ByTicket(cfg, dataset, stage), self._tickets)

    def fetch(self, tickets: Iterable[Ticket]) -> Iterator[Batch]:
        self._tickets.waiting = tickets
        return _sent_ahead(self._cfg, self._stage, load(self._loader))


class _Tickets:
    waiting: Iterable[Ticket] = ()

    def __iter__(self) -> Iterator[Ticket]:
        yield from self.waiting


def stream_batches(cfg: Config, dataset: Any, stage: str, size: int) -> Iterator[Batch]:
    """One pass over this rank's part of a stream."""
    source = _FromStream(cfg, dataset, stage)
    source.size = size
    return _sent_ahead(cfg, stage, load(make_loader(cfg, source)))


def _sent_ahead(cfg: Config, stage: str, batches: Iterator[Batch]) -> Iterator[Batch]:
    """On CUDA, the next batch is copied while this one computes.

    A plug-in's own batch_to_device expects its batch on the CPU. With accumulation the host runs ahead anyway, so
    copies overlap without a whole step's batches being held on the GPU.
    """
    stock = getattr(cfg, "batch_to_device", None) is batch_to_device
    if not (cuda.is_cuda(cfg.device) and stock) or (stage == "train" and cfg.grad_accumulation > 1):
        return batches
    uploads = _one_ahead((batch, cuda.Upload(batch.data, cfg.device)) for batch in batches)
    return (batch._replace(data=upload.finish()) for batch, upload in uploads)


def _one_ahead(items: Iterable[Any]) -> Iterator[Any]:
    """Make each item before the last is used. An error still comes in its turn."""
    made: list[Any] = []
    try:
        for item in items:
            made.append(item)
            if len(made) > 1:
                yield made.pop(0)
    except Exception:
        yield from made
        raise
    yield from made
