"""Gradient norms and clipping, without a host sync."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from foldwise.config.options import Config


def calc_grad_norm(parameters: Iterable[Tensor] | Tensor, norm_type: float = 2.0) -> Tensor:
    """The norm of all gradients together."""
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = [g.coalesce().values() if g.is_sparse else g for p in parameters if (g := p.grad) is not None]
    if not gradients:
        return torch.zeros(())
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, norm_type)), norm_type)


def clip_gradients(cfg: Config, parameters: Sequence[Tensor], norm: Tensor) -> Tensor | None:
    """Clip as `clip_mode` says, given the gradient's norm. Returns the norm afterwards, if it is to be logged."""
    if cfg.clip_mode == "norm":
        two_norm = norm if cfg.grad_norm_type == 2 else calc_grad_norm(parameters)
        excess = two_norm.div(cfg.clip_grad).clamp_(min=1.0)
        torch._foreach_div_([g for p in parameters if (g := p.grad) is not None], excess)
        return norm.div(excess)
    if cfg.clip_mode == "value":
        torch.nn.utils.clip_grad_value_(parameters, cfg.clip_grad)
    else:
        from timm.utils import adaptive_clip_grad

        adaptive_clip_grad(parameters, cfg.clip_grad)
    return calc_grad_norm(parameters, cfg.grad_norm_type) if cfg.track_grad_norm else None
