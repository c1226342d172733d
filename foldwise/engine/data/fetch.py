"""Turn a dataset's items into seeded batches, in this process or in a loader worker."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from foldwise.config.options import Config
from foldwise.core.errors import FoldwiseError, first_few
from foldwise.engine.data.workers import load, make_loader
from foldwise.engine.process import cuda
from foldwise.engine.process.context import Position, context
from foldwise.engine.process.device import batch_to_device
from foldwise.engine.process.seeding import SeedKey, own_generators, reseed
from foldwise.predictions.keys import has_key, ids_of, key_name


class BatchRequest(NamedTuple):
    key: SeedKey
    rows: list[int]
    position: Position  # travels with it, since a persistent worker never sees `cfg` change


class Batch(NamedTuple):
    data: Any
    items: int
    key: SeedKey  # seeds its forward pass


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


class MapLoader:
    """Batches of a map-style dataset. Its workers last as long as it does."""

    def __init__(self, cfg: Config, dataset: Any, stage: str) -> None:
        self._cfg = cfg
        self._stage = stage
        self._sampler = _RequestSampler()
        self._loader = make_loader(cfg, _MapBatches(cfg, dataset, stage), self._sampler)

    def fetch(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        self._sampler.requests = requests
        return _uploaded_ahead(self._cfg, self._stage, load(self._loader))


def stream_batches(cfg: Config, dataset: Any, stage: str, batch_size: int, epoch: int = 0) -> Iterator[Batch]:
    """One pass over this rank's part of a stream."""
    batches = _StreamBatches(cfg, dataset, stage, batch_size, epoch)
    return _uploaded_ahead(cfg, stage, load(make_loader(cfg, batches)))


class _RequestSampler:
    requests: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        yield from self.requests


class _MapBatches(Dataset[Any]):
    def __init__(self, cfg: Config, dataset: Any, stage: str) -> None:
        self.cfg = cfg
        self.dataset = dataset
        self.stage = stage
        self.collate = _collate_function(cfg, stage)
        self.augmentations = own_generators(dataset, cfg)

    def __getitem__(self, request: BatchRequest) -> Batch | FoldwiseError:
        request.position.copy_to(self.cfg)
        reseed((*request.key, "fetch"), augmentations=self.augmentations)
        try:
            return Batch(self._load(request.rows), len(request.rows), request.key)
        except FoldwiseError as error:
            return error
        except StopIteration as error:  # the loader would take it for the end of the data
            raise RuntimeError("The dataset raised StopIteration.") from error
        finally:
            context.position.copy_to(self.cfg)  # this batch may have been fetched a step ahead

    def _load(self, rows: list[int]) -> Any:
        loading = rows
        try:
            if hasattr(self.dataset, "__getitems__"):
                items = self.dataset.__getitems__(rows)
            else:
                items = []
                for row in rows:
                    loading = [row]
                    items.append(self.dataset[row])
                loading = rows
            if isinstance(items, Mapping) and self.collate is default_collate:  # a finished batch
                return items
            return self.collate(items)
        except Exception as error:
            error.add_note(f"While loading {self._name(loading)} of the {self.stage} dataset.")
            raise

    def _name(self, rows: list[int]) -> str:
        words = f"rows {first_few(rows)}"
        if len(rows) == 1:
            words = f"row {rows[0]}"
        df = getattr(self.dataset, "df", None)
        id_col = self.cfg.id_col
        if isinstance(df, pd.DataFrame) and has_key(df, id_col) and len(df) == len(self.dataset):
            words += f" ({key_name(id_col)} {first_few(ids_of(df.iloc[rows], id_col))})"
        return words


class _StreamBatches(IterableDataset[Any]):
    def __init__(self, cfg: Config, dataset: Any, stage: str, batch_size: int, epoch: int) -> None:
        self.cfg = cfg
        self.dataset = dataset
        self.stage = stage
        self.batch_size = batch_size
        self.epoch = epoch
        self.collate = _collate_function(cfg, stage)
        self.augmentations = own_generators(dataset, cfg)

    def __iter__(self) -> Iterator[Batch | FoldwiseError]:
        worker = get_worker_info()
        key = (self.cfg.seed, self.stage, self.epoch, self.cfg.rank, worker.id if worker else 0)
        reseed((*key, "start", "fetch"), augmentations=self.augmentations)
        number = 0
        try:
            stream = itertools.islice(self.dataset, self.cfg.row_limit or None)
            for number in itertools.count():
                reseed((*key, number, "fetch"), augmentations=self.augmentations)
                items = list(itertools.islice(stream, self.batch_size))
                if not items:
                    return
                yield Batch(self.collate(items), len(items), (*key, number))
        except Exception as error:
            first_item = number * self.batch_size
            error.add_note(f"While loading batch {number} (from item {first_item}) of the {self.stage} stream.")
            if not isinstance(error, FoldwiseError):
                raise
            yield error


def _collate_function(cfg: Config, stage: str) -> Callable[[Any], Any]:
    if stage == "train":
        return cfg.tr_collate_fn or default_collate
    return cfg.val_collate_fn or default_collate


def _uploaded_ahead(cfg: Config, stage: str, batches: Iterator[Batch]) -> Iterator[Batch]:
    """On CUDA, the next batch is copied while this one computes."""
    if not cuda.is_cuda(cfg.device):
        return batches
    if getattr(cfg, "batch_to_device", None) is not batch_to_device:  # a plug-in's own expects its batch on the CPU
        return batches
    if stage == "train" and cfg.grad_accumulation > 1:  # the host runs ahead anyway, and holds fewer batches there
        return batches
    uploads = ((batch, cuda.Upload(batch.data, cfg.device)) for batch in batches)
    return (batch._replace(data=upload.finish()) for batch, upload in _one_ahead(uploads))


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
