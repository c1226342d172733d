"""An exponential moving average of the weights and buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from foldwise.engine.step.buffers import Buffers


class EMA:
    """With a decay of 0 it is off, and costs nothing."""

    def __init__(self, net: nn.Module, decay: float) -> None:
        self._net, self.decay, self._buffers = net, decay, Buffers(net)
        self._tensors: dict[str, Tensor] = {}
        # In float32, since a small share of a difference vanishes in half precision.
        self._average = {
            name: tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            if tensor.is_floating_point()
            else tensor.detach().clone()
            for name, tensor in self._current().items()
        }
        # Counters are copied, and so are masks: the mean of -inf and -inf would come out as NaN.
        self._averaged = {n for n, mean in self._average.items() if mean.is_floating_point() and mean.isfinite().all()}

    def _current(self) -> dict[str, Tensor]:
        if self.decay and (self._buffers.replaced() or not self._tensors):  # a state dict is too slow for each step
            saved = self._net.state_dict(keep_vars=True)
            once = {id(tensor): name for name, tensor in saved.items() if isinstance(tensor, Tensor)}  # tied weights
            self._tensors = {name: saved[name] for name in once.values()}
        return self._tensors

    def update(self) -> None:
        if not self.decay:
            return
        with torch.no_grad():
            tensors = self._current()
            if means := [self._average[name] for name in self._averaged]:
                now = [tensors[name].to(self._average[name].dtype) for name in self._averaged]
                torch._foreach_lerp_(means, now, 1 - self.decay)
            if copied := tensors.keys() - self._averaged:
                torch._foreach_copy_([self._average[name] for name in copied], [tensors[name] for name in copied])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside the block, and its own again after it."""
        raw = {name: tensor.detach().clone() for name, tensor in self._current().items()}
        self.apply()
        try:
            yield
        finally:
            self._put(raw)

    def apply(self) -> None:
        self._put(self._average)

    def _put(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self._current().items():
            tensor.detach().copy_(values[name])

    def averaged(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict taken with `keep_vars`, with the averages in place of the weights."""
        by_identity = {id(weights[name]): mean for name, mean in self._average.items()}
        return {name: by_identity.get(id(tensor), tensor) for name, tensor in weights.items()}

    def load(self, averaged: Mapping[str, Tensor]) -> None:
        for name, mean in self._average.items():
            mean.copy_(averaged[name])
