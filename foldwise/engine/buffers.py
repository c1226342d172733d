"""Put a model's buffers (BatchNorm's statistics, above all) back after a pass that must leave no trace."""

import torch
from torch import Tensor, nn


class Buffers:
    def __init__(self, net: nn.Module) -> None:
        # By owner and name, since a module may assign a new tensor to a buffer.
        self._places = [(module._buffers, name) for module in net.modules() for name in module._buffers]
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []

    def remember(self) -> None:
        self._filled = [(owner, name) for owner, name in self._places if owner[name] is not None]
        current: list[Tensor] = [owner[name] for owner, name in self._filled]  # type: ignore[misc]
        if len(current) != len(self._originals) or any(
            a is not b for a, b in zip(current, self._originals, strict=True)
        ):
            self._originals, self._copies = current, [buffer.detach().clone() for buffer in current]
        elif current:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, current)

    @torch.no_grad()
    def restore(self) -> None:
        for (owner, name), original, copy in zip(self._filled, self._originals, self._copies, strict=True):
            owner[name] = original
            original.data.copy_(copy)
