"""Exact evaluation: whole batches are dealt to the ranks, so that none is padded or cut."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from foldwise.config.options import Config
from foldwise.core.errors import UsageError
from foldwise.core.mapped import ArraySpace
from foldwise.engine.data.fetch import Batch, BatchRequest, MapLoader, is_stream, stream_batches
from foldwise.engine.evaluate.outputs import BatchOutputs, copy_to_cpu
from foldwise.engine.monitor.monitor import bar_is_shown
from foldwise.engine.process.context import Position, context
from foldwise.engine.process.lifecycle import process
from foldwise.engine.process.seeding import reseed
from foldwise.engine.step.losses import losses_in


class EvalLoader:
    """This rank's batches of the "val", "test" or "train_val" stage."""

    def __init__(self, dataset: Any, cfg: Config, stage: str = "val") -> None:
        self.dataset = dataset
        self.stage = stage
        self.batch_size: int = cfg.batch_size_val or cfg.batch_size
        if stage == "test":
            self.batch_size = cfg.batch_size_test or cfg.batch_size
        self._cfg = cfg
        self._loader: MapLoader | None = None
        if not is_stream(dataset):
            if len(dataset) == 0:
                raise UsageError(f"The {stage} dataset has no items.")
            self._loader = MapLoader(cfg, dataset, stage)
        self._batch: Batch
        self._place: tuple[int, int]
        self._space = ArraySpace()

    def __iter__(self) -> Iterator[Any]:
        cfg = self._cfg
        self._space = ArraySpace(context.run_dir)
        with context.in_stage(cfg, self.stage):
            if self._loader is None:  # a stream has split itself by rank already, so every rank must read its part
                stream = stream_batches(cfg, self.dataset, self.stage, self.batch_size)
                placed = (((cfg.rank, number), batch) for number, batch in enumerate(stream))
                total = None
            else:
                numbers = self._own_batches()
                batches = self._loader.fetch(self._requests(numbers, context.position))
                placed = (((0, numbers[index]), batch) for index, batch in enumerate(batches))
                total = len(numbers)
            for place, batch in tqdm(placed, self.stage, total, leave=False, delay=2, disable=not bar_is_shown(cfg)):
                self._place, self._batch = place, batch
                reseed((*batch.key, "forward"), cfg.device)
                yield batch.data
        self._space = ArraySpace(context.run_dir)  # lets go of its last file

    def keep(self, output: Any) -> BatchOutputs:
        """Take the model's output for the batch that was just yielded."""
        cfg = self._cfg
        if not isinstance(output, Mapping):
            raise UsageError(f"Net.forward must return a dict, not a {type(output).__name__}.")
        weight: float = self._batch.items
        if output.get("batch_weight") is not None:
            weight = float(output["batch_weight"])
        losses = [(name, float(value), weight) for name, value in losses_in(output).items()]
        if cfg.simple_eval and self.stage != "test":
            return BatchOutputs(self._place, {}, losses)
        keys = [key for key in cfg.keep_outputs or output if key in output]
        outputs = {key: copy_to_cpu(output[key], self._space, self._batch.items) for key in keys}
        return BatchOutputs(self._place, outputs, losses)

    def _own_batches(self) -> range:
        cfg = self._cfg
        count = math.ceil(len(self.dataset) / self.batch_size)
        if cfg.eval_ddp:
            return range(cfg.rank, count, cfg.world_size)
        if cfg.rank == 0:
            return range(count)
        return range(0)

    def _requests(self, numbers: range, position: Position) -> Iterator[BatchRequest]:
        rows, size = range(len(self.dataset)), self.batch_size
        for number in numbers:
            key = (self._cfg.seed, self.stage, number)
            yield BatchRequest(key, list(rows[number * size : (number + 1) * size]), position)


def get_dataloader(dataset: Any, cfg: Config, mode: str = "val") -> EvalLoader:
    """The loader of an evaluation stage. Training takes its batches from a `Feed`."""
    if mode == "train":
        raise ValueError("Training takes its batches from foldwise.Feed.")
    return EvalLoader(dataset, cfg, mode)


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Evaluation mode, with rank 0's buffers on every rank. Afterwards each module has its own mode back."""
    was_training = net.training
    modes = [(module, module.training) for module in net.modules()]
    if process.ranks.joined:
        process.ranks.barrier()  # rank 0 may be slow to get here, which must not trip dist_timeout
        _take_buffers_of_rank_0(net)
    context.before_evaluation(net)
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        net.train(was_training)  # an overridden train() may have more to undo than the flags
        for module, training in modes:
            module.training = training


def _take_buffers_of_rank_0(net: nn.Module) -> None:
    for buffer in net.buffers():
        contiguous = buffer.contiguous()
        dist.broadcast(contiguous, 0)
        if contiguous is not buffer and process.ranks.rank > 0:
            buffer.copy_(contiguous)
