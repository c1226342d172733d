"""Exact evaluation: whole batches are dealt to the ranks, and their outputs joined in the dataset's order."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, did_you_mean
from foldwise.engine.data.fetch import Batch, Ticket, TicketLoader, is_stream, stream_batches
from foldwise.engine.monitor.monitor import bar_is_shown
from foldwise.engine.parallel import ranks
from foldwise.engine.process import memory
from foldwise.engine.process.seeding import reseed
from foldwise.engine.step.gradients import losses_in, weighted_means

_BYTES_BETWEEN_TRIMS = 1 << 26


class Kept(NamedTuple):
    """What evaluation keeps of one batch, on the CPU."""

    place: tuple[int, int]
    outputs: dict[str, Any]
    losses: list[tuple[str, float, float]]


class EvalLoader:
    """This rank's batches of the "val", "test" or "train_val" stage."""

    def __init__(self, dataset: Any, cfg: Config, stage: str = "val") -> None:
        self.dataset, self._cfg, self.stage = dataset, cfg, stage
        self.batch_size: int = (cfg.batch_size_test if stage == "test" else cfg.batch_size_val) or cfg.batch_size
        self._loader = None if is_stream(dataset) else TicketLoader(cfg, dataset, stage)
        if self._loader and not len(dataset):
            raise UsageError(f"The {stage} dataset has no items.")

    def __iter__(self) -> Iterator[Any]:
        cfg, size = self._cfg, self.batch_size
        stage, cfg.curr_stage = cfg.curr_stage, self.stage
        numbers: range | None = None
        if self._loader is None:  # a stream has split itself by rank already, so every rank must read its part
            batches = stream_batches(cfg, self.dataset, self.stage, size)
        else:
            rows = range(len(self.dataset))
            numbers = range(math.ceil(len(rows) / size))
            numbers = numbers[cfg.rank :: cfg.world_size] if cfg.eval_ddp else numbers[: 0 if cfg.rank else None]
            batches = self._loader.fetch(
                Ticket((cfg.seed, self.stage, k), list(rows[k * size : (k + 1) * size]), cfg.curr_epoch, cfg.curr_step)
                for k in numbers
            )
        total = None if numbers is None else len(numbers)
        bar = tqdm(batches, self.stage, total, leave=False, delay=2, disable=not bar_is_shown(cfg))
        try:
            for count, batch in enumerate(bar):
                self._batch: Batch = batch
                self._place = (cfg.rank, count) if numbers is None else (0, numbers[count])
                reseed((*batch.key, "forward"), cfg.device)
                yield batch.data
        finally:
            cfg.curr_stage = stage

    def keep(self, output: Any) -> Kept:
        """Take the model's output for the batch that was just yielded."""
        cfg = self._cfg
        if not isinstance(output, Mapping):
            raise UsageError(f"Net.forward must return a dict, not a {type(output).__name__}.")
        weight = self._batch.items if output.get("batch_weight") is None else float(output["batch_weight"])
        losses = [(name, float(value), weight) for name, value in losses_in(output).items()]
        if cfg.simple_eval and self.stage != "test":
            return Kept(self._place, {}, losses)
        return Kept(self._place, {k: _on_cpu(output[k]) for k in cfg.keep_outputs or output if k in output}, losses)


def get_dataloader(dataset: Any, cfg: Config, mode: str = "val") -> EvalLoader:
    """The loader of an evaluation stage. Training takes its batches from a `Feed`."""
    if mode == "train":
        raise ValueError("Training takes its batches from foldwise.Feed.")
    return EvalLoader(dataset, cfg, mode)


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Evaluation mode, with rank 0's buffers on every rank. Afterwards each module has its own mode back."""
    modes = [(module, module.training) for module in net.modules()]
    if ranks.joined():
        ranks.barrier()  # rank 0 may be slow to get here, which must not trip dist_timeout
        for buffer in net.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, 0)
            if shared is not buffer and dist.get_rank():
                buffer.copy_(shared)
    net.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        net.train(modes[0][1])  # an overridden train() may have more to undo than the flags
        for module, training in modes:
            module.training = training


def _on_cpu(value: Any) -> Any:
    """A copy, since an output may be a view of something large, or be overwritten by the next batch."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else value.dtype
        if value.layout != torch.strided or value.is_nested or not value.numel():
            return value.detach().to("cpu", dtype, copy=True)
        # In numpy's memory: torch's aligned blocks do not fit the gaps that freed ones leave, which doubles the use.
        block = torch.from_numpy(np.empty(value.numel() * dtype.itemsize, np.uint8))
        return block.view(dtype).view(value.shape).copy_(value.detach())
    if isinstance(value, Mapping):
        return {key: _on_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_on_cpu(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def join_outputs(cfg: Config, kept: list[Kept]) -> tuple[dict[str, Any], dict[str, float]]:
    """All batches' outputs as one dict, and the mean losses. It empties the batches as it goes, to save memory."""
    kept.sort(key=lambda batch: batch.place)
    losses, _ = weighted_means(entry for batch in kept for entry in batch.losses)
    outputs = _join([batch.outputs for batch in kept]) if kept else {}
    for key in (cfg.keep_outputs or []) if outputs or not cfg.simple_eval else []:
        if key not in outputs and key not in losses and "loss" not in key:
            raise UsageError(f"keep_outputs names {key}, which the model does not return.{did_you_mean(key, outputs)}")
    return outputs, losses


def _join(values: list[Any]) -> Any:
    present = [value for value in values if value is not None]
    if not present:
        return None
    if all(isinstance(value, dict) for value in present):
        keys = dict.fromkeys(key for value in present for key in value)
        return {key: _join([value.pop(key, None) for value in present]) for key in keys}
    if all(isinstance(value, Tensor | int | float) for value in present):
        tensors = [torch.atleast_1d(torch.as_tensor(value)) for value in present]
        filled = [tensor for tensor in tensors if len(tensor)] or tensors[:1]
        if all(tensor.shape[1:] == filled[0].shape[1:] for tensor in filled):
            del present, tensors, values[:]
            return _concatenate(filled)
        present = tensors
    return [row for value in present for row in (value if isinstance(value, list | Tensor) else [value])]


def _concatenate(parts: list[Tensor]) -> Tensor:
    """Empties the list as it goes, so that memory is given back while the whole fills."""
    if parts[0].layout != torch.strided:
        return torch.cat(parts)
    end, dtype = sum(map(len, parts)), functools.reduce(torch.promote_types, {part.dtype for part in parts})
    whole, freed = torch.empty(end, *parts[0].shape[1:], dtype=dtype), 0
    while parts:
        start, freed = end - len(parts[-1]), freed + parts[-1].nbytes
        whole[start:end], end = parts.pop(), start
        if freed > _BYTES_BETWEEN_TRIMS:
            freed = 0
            memory.give_back()
    return whole
