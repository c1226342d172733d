"""A plain-PyTorch training harness for competitions and research.

These are the public names. Each is imported on first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_MODULES = {
    "core.config": ["load_config"],
    "core.errors": ["UsageError", "import_extra"],
    "core.log": ["setup_neptune"],
    "core.metrics": ["stock_metric"],
    "core.options": ["Config"],
    "core.plugins": ["import_metric", "import_plugin"],
    "core.predictions": ["to_predictions"],
    "core.s3": ["upload_s3"],
    "core.splits": ["Tables", "read_tables"],
    "core.tables": ["read_table"],
    "engine.awp": ["AWP"],
    "engine.clipping": ["calc_grad_norm", "clip_gradients"],
    "engine.device": ["autocast", "batch_to_device", "grad_scaler", "init_device", "place_model", "prepare_data"],
    "engine.ema": ["EMA"],
    "engine.ending": ["clean_exit"],
    "engine.evaluation": ["evaluating", "get_dataloader"],
    "engine.feed": ["Feed"],
    "engine.first_batch": ["save_first_batch", "save_first_batch_preds"],
    "engine.gradients": ["Accumulator"],
    "engine.monitor": ["Monitor"],
    "engine.optimizers": ["build_optimizer"],
    "engine.progress": ["Progress"],
    "engine.ranks": ["sync_across_gpus"],
    "engine.run_files": ["open_run"],
    "engine.saving": ["Saver"],
    "engine.schedules": ["build_scheduler"],
    "engine.scoring": ["Scorer"],
    "engine.seeding": ["set_seed"],
    "engine.weights": ["create_checkpoint", "load_checkpoint"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:  # so that editors can jump to the definitions
    from foldwise.core.config import load_config as load_config
    from foldwise.core.errors import UsageError as UsageError, import_extra as import_extra
    from foldwise.core.log import setup_neptune as setup_neptune
    from foldwise.core.metrics import stock_metric as stock_metric
    from foldwise.core.options import Config as Config
    from foldwise.core.plugins import import_metric as import_metric, import_plugin as import_plugin
    from foldwise.core.predictions import to_predictions as to_predictions
    from foldwise.core.s3 import upload_s3 as upload_s3
    from foldwise.core.splits import Tables as Tables, read_tables as read_tables
    from foldwise.core.tables import read_table as read_table
    from foldwise.engine.awp import AWP as AWP
    from foldwise.engine.clipping import calc_grad_norm as calc_grad_norm, clip_gradients as clip_gradients
    from foldwise.engine.device import (
        autocast as autocast,
        batch_to_device as batch_to_device,
        grad_scaler as grad_scaler,
        init_device as init_device,
        place_model as place_model,
        prepare_data as prepare_data,
    )
    from foldwise.engine.ema import EMA as EMA
    from foldwise.engine.ending import clean_exit as clean_exit
    from foldwise.engine.evaluation import evaluating as evaluating, get_dataloader as get_dataloader
    from foldwise.engine.feed import Feed as Feed
    from foldwise.engine.first_batch import (
        save_first_batch as save_first_batch,
        save_first_batch_preds as save_first_batch_preds,
    )
    from foldwise.engine.gradients import Accumulator as Accumulator
    from foldwise.engine.monitor import Monitor as Monitor
    from foldwise.engine.optimizers import build_optimizer as build_optimizer
    from foldwise.engine.progress import Progress as Progress
    from foldwise.engine.ranks import sync_across_gpus as sync_across_gpus
    from foldwise.engine.run_files import open_run as open_run
    from foldwise.engine.saving import Saver as Saver
    from foldwise.engine.schedules import build_scheduler as build_scheduler
    from foldwise.engine.scoring import Scorer as Scorer
    from foldwise.engine.seeding import set_seed as set_seed
    from foldwise.engine.weights import create_checkpoint as create_checkpoint, load_checkpoint as load_checkpoint


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"foldwise has no public name {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"foldwise.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
