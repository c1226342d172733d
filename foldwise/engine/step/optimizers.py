"""Optimizers by name, and their parameter groups."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, did_you_mean

_IN_TORCH = {name.lower(): name for name in ("Adam", "AdamW", "SGD", "RMSprop", "RAdam", "Adafactor")}


def check_optimizer(cfg: Config) -> None:
    name = _base_name(cfg)
    if name in _IN_TORCH:
        return
    from timm.optim import list_optimizers

    known = [*map(str, list_optimizers()), *_IN_TORCH.values()]
    if name not in known:
        raise UsageError(f"Unknown optimizer {cfg.optimizer}.{did_you_mean(name, known)}")


def build_optimizer(net: nn.Module, cfg: Config, groups: list[dict[str, Any]] | None = None) -> torch.optim.Optimizer:
    """The optimizer that `cfg.optimizer` names, over `groups` or else those of `parameter_groups`."""
    if groups is None:
        groups = parameter_groups(net, cfg)
    optimizer_class = _optimizer_class(_base_name(cfg))
    arguments = _arguments(net, cfg)
    for argument in ("betas", "eps"):
        if argument in arguments and argument not in inspect.signature(optimizer_class).parameters:
            raise UsageError(f"The optimizer {cfg.optimizer} takes no optim_{argument}.")
    try:
        return optimizer_class(groups, **arguments)
    except ValueError as error:
        raise UsageError(f"The optimizer {cfg.optimizer} refuses its settings: {error}") from None


def parameter_groups(net: nn.Module, cfg: Config) -> list[dict[str, Any]]:
    """Parameters by learning rate and weight decay, the highest learning rate first."""
    named = dict(net.named_parameters())
    if not any(parameter.requires_grad for parameter in named.values()):
        raise UsageError("The model has no parameter to train.")
    learning_rates = _learning_rates(list(named), cfg)
    spares_biases = "_plus" in cfg.optimizer.lower()

    by_settings: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in named.items():
        weight_decay = cfg.weight_decay
        if spares_biases and (parameter.ndim < 2 or name.endswith(".bias")):
            weight_decay = 0.0
        by_settings.setdefault((learning_rates[name], weight_decay), []).append(parameter)

    groups: list[dict[str, Any]] = []
    for (lr, weight_decay), parameters in by_settings.items():
        groups.append({"params": parameters, "lr": lr, "weight_decay": weight_decay})
    return sorted(groups, key=lambda group: -group["lr"])


def _base_name(cfg: Config) -> str:
    return re.sub(r"(_plus|_mixed)+$", "", cfg.optimizer.lower())


def _optimizer_class(name: str) -> Any:
    if name in _IN_TORCH:
        return getattr(torch.optim, _IN_TORCH[name])
    from timm.optim import get_optimizer_class

    return get_optimizer_class(name)


def _arguments(net: nn.Module, cfg: Config) -> dict[str, Any]:
    name = _base_name(cfg)
    arguments: dict[str, Any] = {"lr": max(as_list(cfg.lr)), "weight_decay": cfg.weight_decay}
    if cfg.optim_betas is not None:
        arguments["betas"] = tuple(cfg.optim_betas)
    if cfg.optim_eps is not None:
        arguments["eps"] = cfg.optim_eps
        if name == "adafactor":
            arguments["eps"] = (cfg.optim_eps, 1e-3)
    if "sgd" in name or name in ("momentum", "nesterov"):
        arguments["momentum"] = cfg.sgd_momentum
    if name == "sgd":
        arguments["nesterov"] = cfg.sgd_nesterov and cfg.sgd_momentum > 0
    if name in ("adam", "adamw") and _can_fuse(net):
        arguments["fused"] = True
    return arguments


def _can_fuse(net: nn.Module) -> bool:
    sparse = any(getattr(module, "sparse", False) is True for module in net.modules())
    return not sparse and all(parameter.is_floating_point() for parameter in net.parameters())


def _learning_rates(names: list[str], cfg: Config) -> dict[str, float]:
    """By parameter. The backbone's have "backbone" in their names."""
    backbone = [name for name in names if "backbone" in name]
    if isinstance(cfg.lr, list):
        if not backbone:
            raise UsageError(
                f'{cfg.optimizer} needs parameters with "backbone" in their names, and the model has none.'
            )
        backbone_lr, head_lr = cfg.lr
        learning_rates = dict.fromkeys(names, head_lr) | dict.fromkeys(backbone, backbone_lr)
    else:
        learning_rates = dict.fromkeys(names, cfg.lr)
    if cfg.layer_decay:
        for name, depth in _depths(backbone or names).items():
            learning_rates[name] *= cfg.layer_decay**depth
    return learning_rates


def _depths(names: list[str]) -> dict[str, int]:
    """Each parameter's distance from the head, in layers: the numbered modules, such as `encoder.layer.3`.

    What comes before the first layer (embeddings, a stem) lies one deeper than it.
    """
    layers: dict[str, int] = {}
    layer_of = {}
    for name in names:
        match = re.match(r"(.*?\.)??\d+(?=\.)", name)
        if match:
            layer_of[name] = layers.setdefault(match[0], len(layers) + 1)
        else:
            layer_of[name] = len(layers)
    if not layers:
        raise UsageError("layer_decay needs numbered layers (as in encoder.layer.3), and the model has none.")
    return {name: len(layers) + 1 - layer for name, layer in layer_of.items()}
