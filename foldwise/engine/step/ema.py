"""An exponential moving average of the weights and buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from foldwise.engine.step.buffers import Buffers


class EMA:
    """With a decay of 0 it is off, and costs nothing."""

    def __init__(self, net: nn.Module, decay: float) -> None:
        self.decay = decay
        self._net = net
        self._buffers = Buffers(net)
        self._tensors: dict[str, Tensor] = {}
        self._average: dict[str, Tensor] = {}
        self._averaged: list[str] = []
        self._copied: list[str] = []  # counters, and masks: the mean of -inf and -inf would come out as NaN
        for name, tensor in self._current().items():
            dtype = tensor.dtype
            if tensor.is_floating_point():
                dtype = torch.promote_types(dtype, torch.float32)  # in half precision, a small share would vanish
            self._average[name] = tensor.detach().to(dtype, copy=True)
            if tensor.is_floating_point() and tensor.isfinite().all():
                self._averaged.append(name)
            else:
                self._copied.append(name)

    def update(self) -> None:
        if not self.decay:
            return
        with torch.no_grad():
            tensors = self._current()
            if self._averaged:
                means = [self._average[name] for name in self._averaged]
                values = [tensors[name].to(self._average[name].dtype) for name in self._averaged]
                torch._foreach_lerp_(means, values, 1 - self.decay)
            if self._copied:
                copies = [self._average[name] for name in self._copied]
                torch._foreach_copy_(copies, [tensors[name] for name in self._copied])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside the block, and its own again after it."""
        raw = {name: tensor.detach().clone() for name, tensor in self._current().items()}
        self.apply()
        try:
            yield
        finally:
            self._copy_into_model(raw)

    def apply(self) -> None:
        self._copy_into_model(self._average)

    def averaged(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict taken with `keep_vars`, with the averages in place of the weights."""
        by_identity = {id(weights[name]): mean for name, mean in self._average.items()}
        return {name: by_identity.get(id(tensor), tensor) for name, tensor in weights.items()}

    def load(self, averaged: Mapping[str, Tensor]) -> None:
        for name, mean in self._average.items():
            mean.copy_(averaged[name])

    def _current(self) -> dict[str, Tensor]:
        """The model's tensors, tied ones once. Kept between calls, since a state dict is too slow for each step."""
        if self.decay and (self._buffers.replaced() or not self._tensors):
            state = self._net.state_dict(keep_vars=True)
            name_by_identity = {id(tensor): name for name, tensor in state.items() if isinstance(tensor, Tensor)}
            self._tensors = {name: state[name] for name in name_by_identity.values()}
        return self._tensors

    def _copy_into_model(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self._current().items():
            tensor.detach().copy_(values[name])
