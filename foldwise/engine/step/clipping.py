"""Gradient norms and clipping, without a host sync."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from foldwise.config.options import Config


def calc_grad_norm(parameters: Iterable[Tensor] | Tensor, norm_type: float = 2.0) -> Tensor:
    """The norm of all gradients together."""
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    values = []
    for gradient in _gradients(parameters):
        if gradient.is_sparse:
            gradient = gradient.coalesce().values()
        values.append(gradient)
    if not values:
        return torch.zeros(())
    # The kernels of get_total_norm, whose sorting by device would add 5% to a small model's step.
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values, norm_type)), norm_type)


def clip_gradients(cfg: Config, parameters: Sequence[Tensor], norm: Tensor) -> Tensor | None:
    """Clip as `clip_mode` says, given the gradient's norm. Returns the norm afterwards, if it is to be logged."""
    if cfg.clip_mode == "norm":
        two_norm = norm
        if cfg.grad_norm_type != 2:
            two_norm = calc_grad_norm(parameters)
        # Not clip_grads_with_norm_, which adds 1e-6 to the norm: stored runs would resume to other weights.
        excess = two_norm.div(cfg.clip_grad).clamp_(min=1.0)
        torch._foreach_div_(_gradients(parameters), excess)
        return norm.div(excess)
    if cfg.clip_mode == "value":
        torch.nn.utils.clip_grad_value_(parameters, cfg.clip_grad)
    else:
        from timm.utils import adaptive_clip_grad

        adaptive_clip_grad(parameters, cfg.clip_grad)
    if not cfg.track_grad_norm:
        return None
    return calc_grad_norm(parameters, cfg.grad_norm_type)


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    gradients = (parameter.grad for parameter in parameters)
    return [gradient for gradient in gradients if gradient is not None]
