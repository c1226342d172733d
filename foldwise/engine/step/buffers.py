"""Put a model's buffers (BatchNorm's statistics, above all) back after a pass that must leave no trace."""

import operator

import torch
from torch import Tensor, nn


class Buffers:
    def __init__(self, net: nn.Module) -> None:
        # By owner and name, since a module may assign a new tensor to a buffer.
        self._places = [(module._buffers, name) for module in net.modules() for name in module._buffers]
        self._originals: list[Tensor | None] = [None] * len(self._places)
        self._groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}  # one type is copied in one kernel

    def replaced(self) -> bool:
        """Whether a module has assigned a new tensor since the last call."""
        before = self._originals
        self._originals = [owner[name] for owner, name in self._places]
        return any(map(operator.is_not, before, self._originals))

    def remember(self) -> None:
        if not self._places:
            return
        if not self.replaced():
            with torch.no_grad():
                for buffers, copies in self._groups.values():
                    torch._foreach_copy_(copies, buffers)
            return
        self._groups = {}
        for buffer in self._originals:
            if buffer is not None:
                buffers, copies = self._groups.setdefault(buffer.dtype, ([], []))
                buffers.append(buffer)
                copies.append(buffer.detach().clone())

    def restore(self) -> None:
        for (owner, name), original in zip(self._places, self._originals, strict=True):
            if original is not None:
                owner[name] = original
        for buffers, copies in self._groups.values():
            torch._foreach_copy_([buffer.data for buffer in buffers], copies)
