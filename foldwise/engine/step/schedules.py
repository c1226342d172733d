"""Learning-rate schedules. Every duration becomes steps here."""

import math
from collections.abc import Callable

import torch

from foldwise.config.options import Config
from foldwise.core.errors import UsageError


def build_scheduler(
    cfg: Config, optimizer: torch.optim.Optimizer, total_steps: int | None, steps_per_epoch: int | None
) -> torch.optim.lr_scheduler.LRScheduler:
    """Warm-up from `min_lr`, then `cfg.schedule`, which never goes below it."""
    _check_lengths(cfg, total_steps, steps_per_epoch)
    factors = []
    for group in optimizer.param_groups:
        floor = 0.0
        if group["lr"]:
            floor = min(1.0, cfg.min_lr / group["lr"])
        factors.append(_factor_by_step(cfg, floor, total_steps or 0, steps_per_epoch or 0))
    return torch.optim.lr_scheduler.LambdaLR(optimizer, factors)


def _check_lengths(cfg: Config, total_steps: int | None, steps_per_epoch: int | None) -> None:
    if not total_steps and cfg.warmup_ratio:
        raise UsageError("warmup_ratio needs max_steps, since the stream has no length.")
    if not total_steps and cfg.schedule in ("cosine", "linear"):
        raise UsageError(f"The schedule {cfg.schedule} needs max_steps, since the stream has no length.")
    if not steps_per_epoch and cfg.warmup:
        raise UsageError("Use warmup_ratio: warmup counts in epochs, and the stream has no length.")
    if not steps_per_epoch and cfg.schedule == "steplr":
        raise UsageError("The schedule steplr counts in epochs, and the stream has no length.")


def _factor_by_step(cfg: Config, floor: float, total_steps: int, steps_per_epoch: int) -> Callable[[int], float]:
    """A plain function, since LambdaLR would save the attributes of any other callable, the config among them."""
    warmup_steps = cfg.warmup * steps_per_epoch + cfg.warmup_ratio * total_steps

    def factor(step: int) -> float:
        if step < warmup_steps:
            return floor + (1 - floor) * step / warmup_steps
        done = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
        match cfg.schedule:
            case "cosine":
                return floor + (1 - floor) * (1 + math.cos(2 * math.pi * cfg.num_cycles * done)) / 2
            case "linear":
                return floor + (1 - floor) * (1 - done)
            case "steplr":
                return max(floor, cfg.step_gamma ** (step // (cfg.epochs_step * steps_per_epoch)))
            case "inverse_time":
                return max(floor, 1 / (1 + cfg.lr_decay_rate * (step - warmup_steps)))
        return 1.0

    return factor
