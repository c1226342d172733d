"""A step's gradient: the mean over all its items, however they are split into micro-batches and ranks."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from foldwise.config.options import Config
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.engine.data.fetch import Batch
from foldwise.engine.parallel.reduce import mean_in_rank_order
from foldwise.engine.process import cuda
from foldwise.engine.process.lifecycle import process
from foldwise.engine.process.nested import map_tensors
from foldwise.engine.process.seeding import own_generators, reseed
from foldwise.engine.step.buffers import Buffers
from foldwise.engine.step.losses import is_scalar, losses_in, weighted_means
from foldwise.engine.step.progress import Step

Number = Tensor | float  # a tensor stays on its device until `read`


class Accumulator:
    """Weighs each micro-batch's loss by its items or its `batch_weight`, and keeps the losses for the log."""

    def __init__(self, cfg: Config, net: nn.Module, model: nn.Module) -> None:
        self._cfg = cfg
        self._net = net
        self.parameters = list(net.parameters())
        self._before_step = Buffers(net)
        self._before_filler = Buffers(net)
        self._augmentations = own_generators(cfg, *net.modules())
        self._uses_graphs = cuda.uses_graphs(cfg)
        self._checked_for_unused = cfg.find_unused_parameters
        if cfg.world_size > 2 and (cfg.device == "cpu" or cfg.deterministic):
            model.register_comm_hook(None, mean_in_rank_order)  # type: ignore[operator]

        self._step: Step
        self._step_number = 0
        self._passes = 0  # over that step so far; AWP makes a second
        self._batch: Batch
        self._logged: list[tuple[str, Number, Number]] = []  # this step's names, values and weights
        self._weights: list[Number] = []  # of this pass's micro-batches
        self._has_batch_weight = False

    def micro_batches(self, step: Step) -> Iterator[tuple[Any, bool]]:
        """One pass over a step: each batch, seeded, with whether the ranks are to sync after it.

        A pass starts by freeing the gradient (and CUDA's cache, if that is due), and ends with the whole step's.
        """
        self._begin_pass(step)
        for number, batch in enumerate(step.batches, 1):
            is_filler = batch.items == 0
            is_last = number == len(step.batches)
            if is_filler:
                self._before_filler.remember()
            yield self._begin_batch(batch, number), is_last or not self._cfg.distributed
            if is_filler:
                self._before_filler.restore()
        self._end_pass(step)

    def weighted_loss(self, output: Any) -> Tensor:
        """What to call `backward` on."""
        loss = _loss_of(output)
        weight: Number = self._batch.items
        if output.get("batch_weight") is not None:
            self._has_batch_weight = True
            weight = self._detached(output["batch_weight"])
            if self._batch.items == 0:
                weight = weight * 0
        self._weights.append(weight)
        for name, value in self._values_to_log(output).items():
            self._logged.append((name, self._detached(value), weight))

        share = weight * self._cfg.world_size / self._step.samples  # DDP then divides by the number of ranks
        if isinstance(share, float) and share == 1:
            return loss
        return loss.float() * share

    def read(self, **norms: Tensor | None) -> tuple[dict[str, float], bool]:
        """The step's mean losses over all ranks, these norms, and whether all is finite. The step's one host sync."""
        given = {name: norm for name, norm in norms.items() if norm is not None}
        waiting: list[Number] = list(given.values())
        for _, value, weight in self._logged:
            waiting += [value, weight]
        numbers = iter(_to_floats(waiting))
        own_norms = {name: next(numbers) for name in given}
        own_entries = [(name, next(numbers), next(numbers)) for name, _, _ in self._logged]

        finite = True
        entries = []
        own_norms_finite = all(map(math.isfinite, own_norms.values()))
        for norms_finite, entries_of_rank in process.ranks.exchange((own_norms_finite, own_entries)):
            finite = finite and norms_finite
            entries += entries_of_rank
        means, total_weight = weighted_means(entries)
        metrics = {"loss": math.nan} | means | own_norms | {"batch_weight": total_weight}
        return metrics, finite and math.isfinite(metrics["loss"]) and math.isfinite(metrics.get("awp_loss", 0))

    def undo(self) -> None:
        """Put the buffers back to where they were before this step."""
        self._before_step.restore()

    def _begin_pass(self, step: Step) -> None:
        self._step = step
        self._weights = []
        self._has_batch_weight = False
        for parameter in self.parameters:
            parameter.grad = None
        if step.number != self._step_number:
            self._step_number = step.number
            self._passes = 0
            self._logged = []
            self._before_step.remember()
            cuda.empty_cache_if_due(self._cfg, steps_done=step.number - 1)  # now, while no gradient is held
        self._passes += 1

    def _begin_batch(self, batch: Batch, number: int) -> Any:
        self._batch = batch
        reseed((*batch.key, "forward"), self._cfg.device, self._augmentations)
        if self._uses_graphs:
            if number == 2:
                self._copy_gradients_out_of_the_graph()
            torch.compiler.cudagraph_mark_step_begin()
        used_again = batch.items == 0 or (self._cfg.awp and self._passes == 1)
        if used_again:
            return map_tensors(Tensor.clone, batch.data)  # a model may change its batch in place
        return batch.data

    def _end_pass(self, step: Step) -> None:
        if not self._checked_for_unused:
            self._checked_for_unused = True
            self._name_unused_parameters()
        if self._has_batch_weight:
            self._divide_by_total_weight(step)

    def _copy_gradients_out_of_the_graph(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def _values_to_log(self, output: Mapping[str, Any]) -> dict[str, Any]:
        if self._passes > 1:
            return {"awp_loss": output["loss"]}
        metrics = output.get("metrics")
        if not isinstance(metrics, dict):
            return losses_in(output)
        return {name: value for name, value in metrics.items() if is_scalar(value)} | losses_in(output)

    def _detached(self, value: Any) -> Number:
        if not isinstance(value, Tensor):
            return float(value)
        number = value.detach()
        if number.ndim:
            number = number.reshape(())
        if self._uses_graphs:
            number = number.clone()  # the next replay overwrites it
        return number.float()

    def _divide_by_total_weight(self, step: Step) -> None:
        total = torch.zeros((), device=self._cfg.device).add_(sum(self._weights))  # a copy from the host would wait
        if self._cfg.distributed:
            dist.all_reduce(total)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, step.samples / total)

    def _name_unused_parameters(self) -> None:
        trainable = [(name, parameter) for name, parameter in self._net.named_parameters() if parameter.requires_grad]
        unused = [name for name, parameter in trainable if parameter.grad is None]
        if not unused:
            return
        message = f"These parameters got no gradient: {first_few(unused)}. Freeze them, or set find_unused_parameters."
        if self._cfg.distributed:
            raise UsageError(message)
        warn(message)


def _loss_of(output: Any) -> Tensor:
    loss = None
    if isinstance(output, Mapping):
        loss = output.get("loss")
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    if isinstance(loss, Tensor):
        found = f"shape {tuple(loss.shape)}"
    elif loss is None:
        found = type(output).__name__
    else:
        found = type(loss).__name__
    raise UsageError(f'In training, Net.forward must return a dict with a scalar tensor "loss". Got {found}.')


def _to_floats(values: list[Number]) -> list[float]:
    """The tensors on the first one's device are read in a single copy."""
    tensors = {place: value for place, value in enumerate(values) if isinstance(value, Tensor)}
    numbers = list(values)
    if tensors:
        device = next(iter(tensors.values())).device
        together = {place: tensor for place, tensor in tensors.items() if tensor.device == device}
        for place, number in zip(together, torch.stack(list(together.values())).tolist(), strict=True):
            numbers[place] = number
    return [float(number) for number in numbers]
