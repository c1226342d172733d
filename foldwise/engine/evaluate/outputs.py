"""A model's outputs: copied to the CPU batch by batch, gathered from the ranks, and joined in the dataset's order."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, did_you_mean
from foldwise.engine.process import memory
from foldwise.engine.process.lifecycle import process
from foldwise.engine.step.losses import weighted_means

_BYTES_BETWEEN_TRIMS = 1 << 26


class BatchOutputs(NamedTuple):
    """What evaluation keeps of one batch."""

    place: tuple[int, int]  # sorts the batches of all ranks
    outputs: dict[str, Any]
    losses: list[tuple[str, float, float]]  # name, value and weight


def copy_to_cpu(value: Any) -> Any:
    """A copy, since an output may be a view of something large, or be overwritten by the next batch."""
    if isinstance(value, Tensor):
        return _copy_tensor(value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            return _copy_tensor(torch.from_numpy(value.copy()))
        return copy_to_cpu(value.tolist())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: copy_to_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_to_cpu(item) for item in value]
    return value


def sync_across_gpus(value: Any, world_size: int | None = None, dst: int | None = None) -> Any:
    """Join every rank's tensor (along its first dimension) or list, in rank order. Their lengths may differ.

    Every rank gets the whole, or with `dst` only that rank, and the others None.
    """
    ranks = process.ranks
    if world_size not in (None, ranks.count):
        raise ValueError(f"world_size is {world_size}, but the run has {ranks.count} rank(s).")
    if not isinstance(value, Tensor):
        return ranks.gather(list(value), dst)
    if not ranks.joined:
        return torch.atleast_1d(value)
    parts = ranks.gather([torch.atleast_1d(value.detach().to("cpu", copy=True))], dst)
    if parts is None:
        return None
    return torch.cat(_without_empty(parts)).to(value.device)


def join_outputs(cfg: Config, batches: list[BatchOutputs]) -> tuple[dict[str, Any], dict[str, float]]:
    """All batches' outputs as one dict, and the mean losses. It empties the batches as it goes, to save memory."""
    batches.sort(key=lambda batch: batch.place)
    losses, _ = weighted_means(entry for batch in batches for entry in batch.losses)
    outputs = _join([batch.outputs for batch in batches])
    if cfg.simple_eval and not outputs:
        return outputs, losses
    for key in cfg.keep_outputs or []:
        if key not in outputs and "loss" not in key:  # a test stage may have no loss
            raise UsageError(f"keep_outputs names {key}, which the model does not return.{did_you_mean(key, outputs)}")
    return outputs, losses


def _copy_tensor(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype
    if dtype in (torch.float16, torch.bfloat16):
        dtype = torch.float32
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return tensor.detach().to("cpu", dtype, copy=True)
    # In numpy's memory: torch's aligned blocks do not fit the gaps that freed ones leave, which doubles the use.
    block = torch.from_numpy(np.empty(tensor.numel() * dtype.itemsize, np.uint8))
    return block.view(dtype).view(tensor.shape).copy_(tensor.detach())


def _join(values: list[Any]) -> Any:
    """One key's values from all batches. The list is emptied, so that nothing else holds their memory."""
    values[:] = [value for value in values if value is not None]
    if not values:
        return None
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _join([value.pop(key, None) for value in values]) for key in keys}
    if all(isinstance(value, Tensor | int | float) for value in values):
        values[:] = _without_empty([torch.atleast_1d(torch.as_tensor(value)) for value in values])
        if len({tensor.shape[1:] for tensor in values}) == 1:
            return _concatenate(values)
    rows: list[Any] = []
    for value in values:
        if isinstance(value, list | Tensor):
            rows.extend(value)
        else:
            rows.append(value)
    return rows


def _without_empty(tensors: list[Tensor]) -> list[Tensor]:
    """An empty tensor may have any shape. If all are empty, one stays."""
    return [tensor for tensor in tensors if len(tensor)] or tensors[:1]


def _concatenate(parts: list[Tensor]) -> Tensor:
    """Empties the list from its end, so that memory is given back while the whole fills."""
    if parts[0].layout != torch.strided:
        return torch.cat(parts)
    dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    end = sum(len(part) for part in parts)
    whole = torch.empty(end, *parts[0].shape[1:], dtype=dtype)
    freed = 0
    while parts:
        start = end - len(parts[-1])
        freed += parts[-1].nbytes
        whole[start:end] = parts.pop()
        end = start
        if freed > _BYTES_BETWEEN_TRIMS:
            freed = 0
            memory.give_back()
    return whole
