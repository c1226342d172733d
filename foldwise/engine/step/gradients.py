"""A step's gradient: the mean over all its items, however they are split into micro-batches and ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from foldwise.config.options import Config
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.engine.parallel import ranks
from foldwise.engine.process import cuda
from foldwise.engine.process.nested import map_leaves
from foldwise.engine.process.seeding import own_generators, reseed
from foldwise.engine.step.buffers import Buffers
from foldwise.engine.step.feed import Step

Number = Tensor | float


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or math.prod(getattr(value, "shape", (0,))) == 1


def losses_in(output: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in output.items() if "loss" in str(key) and is_scalar(value)}


class Accumulator:
    """Weighs each micro-batch's loss by its items or its `batch_weight`, and keeps the figures for the log."""

    def __init__(self, cfg: Config, net: nn.Module, model: nn.Module) -> None:
        self._cfg, self._net = cfg, net
        self.parameters = list(net.parameters())
        self._before_step, self._before_filler = Buffers(net), Buffers(net)
        self._augmentations = own_generators(cfg, *net.modules())
        self._graphs = cuda.uses_graphs(cfg)
        self._step: Step | None = None
        self._entries: list[tuple[str, Number, Number]] = []  # name, value, weight
        self._checked_for_unused = cfg.find_unused_parameters
        if cfg.world_size > 2 and (cfg.device == "cpu" or cfg.deterministic):
            model.register_comm_hook(None, _mean_in_rank_order)  # type: ignore[operator]

    def micro_batches(self, step: Step) -> Iterator[tuple[Any, bool]]:
        """Clear the gradient, then yield each batch, seeded, with whether ranks are to sync after it.

        When the loop ends, the gradient is that of the whole step. A second loop over a step is AWP's.
        """
        self._again = step is self._step
        if not self._again:
            self._step, self._entries = step, []
            self._before_step.remember()
        for parameter in self.parameters:
            parameter.grad = None
        self._weights: list[Number] = []
        self._has_batch_weight = False
        for number, batch in enumerate(step.batches, 1):
            self._items = batch.items
            reseed((*batch.key, "forward"), self._cfg.device, self._augmentations)
            if not batch.items:
                self._before_filler.remember()
            # A model may change its batch in place, and these get used again.
            reused = not batch.items or (self._cfg.awp and not self._again)
            last = number == len(step.batches)
            if self._graphs:
                self._before_replay(holds_gradients=number == 2)
            yield map_leaves(_clone, batch.data) if reused else batch.data, last or not self._cfg.distributed
            if not batch.items:
                self._before_filler.restore()
        self._name_unused_parameters()
        if self._has_batch_weight:
            self._divide_by_total_weight(step)

    def _before_replay(self, holds_gradients: bool) -> None:
        for parameter in self.parameters if holds_gradients else ():
            parameter.grad = _clone(parameter.grad)
        torch.compiler.cudagraph_mark_step_begin()

    def _number(self, value: Any) -> Number:
        if not isinstance(value, Tensor):
            return float(value)
        number = (value.detach().reshape(()) if value.ndim else value.detach()).float()
        return number.clone() if self._graphs else number

    def weighted_loss(self, output: Any) -> Tensor:
        """What to call `backward` on."""
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss or output).__name__
            raise UsageError(f'In training, Net.forward must return a dict with a scalar tensor "loss". Got {found}.')
        weight: Number = self._items
        if output.get("batch_weight") is not None:
            self._has_batch_weight = True
            weight = self._number(output["batch_weight"]) * bool(self._items)
        self._weights.append(weight)

        metrics = output.get("metrics")
        logged = {key: value for key, value in metrics.items() if is_scalar(value)} if isinstance(metrics, dict) else {}
        logged = {"awp_loss": loss} if self._again else logged | losses_in(output)
        self._entries += [(name, self._number(value), weight) for name, value in logged.items()]

        assert self._step
        share = weight * self._cfg.world_size / self._step.samples  # DDP then divides by the number of ranks
        return loss if isinstance(share, float) and share == 1 else loss.float() * share

    def _divide_by_total_weight(self, step: Step) -> None:
        total = torch.zeros((), device=self._cfg.device).add_(sum(self._weights))  # a copy from the host would wait
        if self._cfg.distributed:
            dist.all_reduce(total)
        if gradients := [p.grad for p in self.parameters if p.grad is not None]:
            torch._foreach_mul_(gradients, step.samples / total)

    def _name_unused_parameters(self) -> None:
        if self._checked_for_unused:
            return
        self._checked_for_unused = True
        if unused := [name for name, p in self._net.named_parameters() if p.requires_grad and p.grad is None]:
            message = (
                f"These parameters got no gradient: {first_few(unused)}. Freeze them, or set find_unused_parameters."
            )
            if self._cfg.distributed:
                raise UsageError(message)
            warn(message)

    def read(self, **norms: Tensor | None) -> tuple[dict[str, float], bool]:
        """The step's mean losses over all ranks, these norms, and whether all is finite. The step's one host sync."""
        given = {name: norm for name, norm in norms.items() if norm is not None}
        numbers = iter(_to_floats([*given.values(), *(x for _, *pair in self._entries for x in pair)]))
        figures = {name: next(numbers) for name in given}
        own = [(name, next(numbers), next(numbers)) for name, _, _ in self._entries]
        everyone = ranks.exchange((all(map(math.isfinite, figures.values())), own))
        means, weight = weighted_means(entry for _, entries in everyone for entry in entries)
        figures = {"loss": math.nan} | means | figures | {"batch_weight": weight}
        losses = (figures["loss"], figures.get("awp_loss", 0))
        return figures, all(finite for finite, _ in everyone) and all(map(math.isfinite, losses))

    def undo(self) -> None:
        """Put the buffers back to where they were before this step."""
        self._before_step.restore()


def weighted_means(entries: Iterable[tuple[str, float, float]]) -> tuple[dict[str, float], float]:
    """Each name's mean, and the total weight of "loss". What has no weight does not count, even as NaN."""
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for name, value, weight in entries:
        if weight:
            sums[name] = sums.get(name, 0.0) + value * weight
            weights[name] = weights.get(name, 0.0) + weight
    return {name: total / weights[name] for name, total in sums.items()}, weights.get("loss", 0.0)


def _clone(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _to_floats(values: list[Number]) -> list[float]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    device = tensors[0].device if tensors else None
    together = [tensor for tensor in tensors if tensor.device == device]
    read = iter(torch.stack(together).tolist() if together else ())
    return [next(read) if isinstance(v, Tensor) and v.device == device else float(v) for v in values]


def _mean_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """An all-reduce's order of summing depends on the buckets, which DDP rearranges: a resume would show."""
    gradient = bucket.buffer()
    parts = [torch.empty_like(gradient) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, gradient, async_op=True).get_future()
    return gathered.then(lambda done: done.wait() and gradient.copy_(sum(parts[1:], parts[0]) / len(parts)))
