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
    if not total_steps and (cfg.schedule in ("cosine", "linear") or cfg.warmup_ratio):
        what = "warmup_ratio" if cfg.warmup_ratio else f"The schedule {cfg.schedule}"
        raise UsageError(f"{what} needs max_steps, since the stream has no length.")
    if not steps_per_epoch and (cfg.warmup or cfg.schedule == "steplr"):
        what = "Use warmup_ratio: warmup" if cfg.warmup else "The schedule steplr"
        raise UsageError(f"{what} counts in epochs, and the stream has no length.")
    total, per_epoch = total_steps or 0, steps_per_epoch or 0
    warmup = cfg.warmup * per_epoch + cfg.warmup_ratio * total

    def factor_above(floor: float) -> Callable[[int], float]:
        def factor(step: int) -> float:
            if step < warmup:
                return floor + (1 - floor) * step / warmup
            done = min(1.0, (step - warmup) / max(1, total - warmup))
            match cfg.schedule:
                case "cosine":
                    return floor + (1 - floor) * (1 + math.cos(2 * math.pi * cfg.num_cycles * done)) / 2
                case "linear":
                    return floor + (1 - floor) * (1 - done)
                case "steplr":
                    return max(floor, cfg.step_gamma ** (step // (cfg.epochs_step * per_epoch)))
                case "inverse_time":
                    return max(floor, 1 / (1 + cfg.lr_decay_rate * (step - warmup)))
            return 1.0

        return factor

    floors = [min(1.0, cfg.min_lr / group["lr"]) if group["lr"] else 0.0 for group in optimizer.param_groups]
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [factor_above(floor) for floor in floors])
