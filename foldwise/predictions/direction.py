"""Which way is better: "max" where a higher value is, and "min" where a lower one is."""

import math

from foldwise.config.options import Config, as_list
from foldwise.predictions.metrics import find_metric


def metric_mode(cfg: Config) -> str:
    """That of the score."""
    if cfg.metric_mode:
        return cfg.metric_mode
    stock = find_metric(cfg.metric)
    if stock:
        return stock.mode
    return "max"


def known_mode(cfg: Config, name: str) -> str | None:
    """That of a value which a run reports, such as "score", "loss" or "mae_price". None if its name does not tell."""
    if name == "score":
        return metric_mode(cfg)
    for listed in [*as_list(cfg.metric), *as_list(cfg.extra_metrics)]:
        stock = find_metric(listed)
        if stock and (name == listed or name.startswith(f"{listed}_")):
            if listed == cfg.metric:
                return metric_mode(cfg)
            return stock.mode
    if "loss" in name or name == "train_seconds":
        return "min"
    if name == cfg.metric:
        return metric_mode(cfg)
    return None


def higher_is_better(cfg: Config, name: str) -> bool:
    """A value whose name does not tell goes the score's way."""
    mode = known_mode(cfg, name) or metric_mode(cfg)
    return mode == "max"


def as_loss(score: float, mode: str) -> float:
    """The score turned so that lower is better. No score at all is the worst."""
    if math.isnan(score):
        return math.inf
    if mode == "min":
        return score
    return -score
