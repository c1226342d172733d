"""What train.py builds, and how. Edit these for your competition."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import nn

import foldwise as fw
from foldwise import (
    AWP as AWP,
    calc_grad_norm as calc_grad_norm,
    create_checkpoint as create_checkpoint,
    get_dataloader as get_dataloader,
    load_checkpoint as load_checkpoint,
    save_first_batch as save_first_batch,
    save_first_batch_preds as save_first_batch_preds,
    set_seed as set_seed,
    setup_neptune as setup_neptune,
    sync_across_gpus as sync_across_gpus,
    upload_s3 as upload_s3,
)


def get_data(cfg: fw.Config) -> Any:
    """The rows of this fold, as `.train`, `.val` and `.test`. Filter or extend them here."""
    return fw.read_tables(cfg)


def get_dataset(df: pd.DataFrame | None, cfg: fw.Config, mode: str = "train") -> Any:
    aug = cfg.train_aug if mode == "train" else cfg.val_aug
    mode = "val" if mode == "train_val" else mode
    return cfg.CustomDataset(None if df is None else df.copy(), cfg, aug=aug, mode=mode)


def get_model(cfg: fw.Config, Net: Any, get_training_dataset: Callable[[], Any]) -> nn.Module:
    """`Net(cfg)`, or `Net(cfg, dataset)` if it asks for one."""
    second = list(inspect.signature(Net).parameters.values())[1:2]
    asks = any(p.kind == p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or p.name == "dataset") for p in second)
    arguments = [get_training_dataset()] if asks else []
    set_seed(cfg.seed)
    return fw.place_model(cfg, Net(cfg, *arguments))


def get_optimizer(model: nn.Module, cfg: fw.Config) -> torch.optim.Optimizer:
    return fw.build_optimizer(model, cfg)


def get_scheduler(
    cfg: fw.Config, optimizer: torch.optim.Optimizer, total_steps: int | None, steps_per_epoch: int | None
) -> torch.optim.lr_scheduler.LRScheduler:
    """Any torch scheduler will do. It is stepped once after each optimizer step."""
    return fw.build_scheduler(cfg, optimizer, total_steps, steps_per_epoch)


def get_logger(cfg: fw.Config | None = None) -> logging.Logger:
    """Prints above the progress bar, on rank 0 only, at `cfg.log_level`."""
    return logging.getLogger("foldwise.user")


def set_pandas_display() -> None:
    pd.set_option("display.max_columns", 1000, "display.max_rows", 1000, "display.width", 10_000)
