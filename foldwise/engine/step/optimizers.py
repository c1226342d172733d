"""Optimizers by name, and their parameter groups."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, did_you_mean

_TORCH = {name.lower(): name for name in ("Adam", "AdamW", "SGD", "RMSprop", "RAdam", "Adafactor")}


def _base_name(cfg: Config) -> str:
    return re.sub(r"(_plus|_mixed)+$", "", cfg.optimizer.lower())


def check_optimizer(cfg: Config) -> None:
    if _base_name(cfg) not in _TORCH:
        from timm.optim import list_optimizers

        known = [*_TORCH.values(), *map(str, list_optimizers())]
        if _base_name(cfg) not in known:
            raise UsageError(f"Unknown optimizer {cfg.optimizer}.{did_you_mean(_base_name(cfg), known[::-1])}")


def build_optimizer(net: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    name, groups = _base_name(cfg), parameter_groups(net, cfg)
    arguments: dict[str, Any] = {"lr": max(as_list(cfg.lr)), "weight_decay": cfg.weight_decay}
    if name in _TORCH:
        kind = getattr(torch.optim, _TORCH[name])
    else:
        from timm.optim import get_optimizer_class

        kind = get_optimizer_class(name)
    accepted = inspect.signature(kind).parameters
    if cfg.optim_betas is not None:
        arguments["betas"] = tuple(cfg.optim_betas)
    if cfg.optim_eps is not None:
        arguments["eps"] = cfg.optim_eps
    for argument in ("betas", "eps"):
        if argument in arguments and argument not in accepted:
            raise UsageError(f"The optimizer {cfg.optimizer} takes no optim_{argument}.")
    if name == "adafactor" and "eps" in arguments:
        arguments["eps"] = (arguments["eps"], 1e-3)
    if "sgd" in name or name in ("momentum", "nesterov"):
        arguments["momentum"] = cfg.sgd_momentum
    if name == "sgd":
        arguments["nesterov"] = cfg.sgd_nesterov and cfg.sgd_momentum > 0
    if name in ("adam", "adamw") and _can_fuse(net):
        arguments["fused"] = True
    try:
        return kind(groups, **arguments)
    except ValueError as error:
        raise UsageError(f"The optimizer {cfg.optimizer} refuses its settings: {error}") from None


def _can_fuse(net: nn.Module) -> bool:
    sparse = any(getattr(module, "sparse", False) is True for module in net.modules())
    return not sparse and all(parameter.is_floating_point() for parameter in net.parameters())


def parameter_groups(net: nn.Module, cfg: Config) -> list[dict[str, Any]]:
    """Parameters by rate and decay, the highest rate first. The backbone's have "backbone" in their names."""
    named = dict(net.named_parameters())
    if not any(parameter.requires_grad for parameter in named.values()):
        raise UsageError("The model has no parameter to train.")
    backbone = [name for name in named if "backbone" in name]
    if isinstance(cfg.lr, list) and not backbone:
        raise UsageError(f'{cfg.optimizer} needs parameters with "backbone" in their names, and the model has none.')
    backbone_lr, head_lr = cfg.lr if isinstance(cfg.lr, list) else (cfg.lr, cfg.lr)
    depths = _depths(backbone or list(named)) if cfg.layer_decay else {}

    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in named.items():
        lr = (backbone_lr if "backbone" in name else head_lr) * (cfg.layer_decay or 1) ** depths.get(name, 0)
        spared = "_plus" in cfg.optimizer.lower() and (parameter.ndim < 2 or name.endswith(".bias"))
        groups.setdefault((lr, 0.0 if spared else cfg.weight_decay), []).append(parameter)
    ordered = list(groups.items())
    ordered.sort(key=lambda group: -group[0][0])
    return [{"params": parameters, "lr": lr, "weight_decay": decay} for (lr, decay), parameters in ordered]


def _depths(names: list[str]) -> dict[str, int]:
    """Each parameter's distance from the head, in layers: the numbered modules, such as `encoder.layer.3`.

    What comes before the first layer (embeddings, a stem) lies one deeper than it.
    """
    layers: dict[str, int] = {}
    numbers = {}
    for name in names:
        if match := re.match(r"(.*?\.)??\d+(?=\.)", name):
            layers.setdefault(match[0], len(layers) + 1)
        numbers[name] = layers[match[0]] if match else len(layers)
    if not layers:
        raise UsageError("layer_decay needs numbered layers (as in encoder.layer.3), and the model has none.")
    return {name: len(layers) + 1 - number for name, number in numbers.items()}
