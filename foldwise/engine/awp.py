"""Adversarial weight perturbation (Wu, Xia and Wang, 2020), as competitors use it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from foldwise.core.errors import UsageError
from foldwise.core.options import Config
from foldwise.engine.buffers import Buffers

_EPSILON = 1e-6


class AWP:
    def __init__(self, cfg: Config, net: nn.Module, scaler: torch.amp.GradScaler) -> None:
        self._cfg, self._scaler, self._buffers = cfg, scaler, Buffers(net)
        self._weights = [weight for name, weight in net.named_parameters() if cfg.adv_param in name]
        if cfg.awp and not self._weights:
            raise UsageError(f"awp is on, but no parameter has adv_param ({cfg.adv_param!r}) in its name.")

    @property
    def active(self) -> bool:
        cfg = self._cfg
        return cfg.awp and (cfg.curr_step if cfg.awp_per_step else cfg.curr_epoch) >= cfg.adv_start_epoch

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        """Move the weights up the gradient that they hold; afterwards put them and the buffers back exactly."""
        weights = [w.detach() for w in self._weights if w.grad is not None]
        originals = [weight.clone() for weight in weights]
        self._buffers.remember()
        if weights:
            self._move(weights, [w.grad.to_dense() for w in self._weights if w.grad is not None])
        try:
            yield
        finally:
            if weights:
                torch._foreach_copy_(weights, originals)
            self._buffers.restore()

    def _move(self, weights: list[torch.Tensor], moves: list[torch.Tensor]) -> None:
        """Turns the gradients into the moves in place: the second pass replaces them anyway."""
        if self._scaler.is_enabled():
            torch._foreach_div_(moves, self._scaler.scale(torch.ones((), device=moves[0].device)))
        gradient_norms, weight_norms = (torch.stack(torch._foreach_norm(tensors)) for tensors in (moves, weights))
        factors = self._cfg.adv_lr * (weight_norms + _EPSILON) / (gradient_norms + _EPSILON)
        # After a non-finite gradient nothing moves, so the second pass repeats it and the step is skipped.
        factors = torch.where(gradient_norms.isfinite().all(), factors, 0.0)
        for weight, move, factor in zip(weights, moves, factors, strict=True):
            limit = weight.abs().mul_(self._cfg.adv_eps)
            weight.add_(move.mul_(factor).nan_to_num_(0.0).clamp_(-limit, limit))
