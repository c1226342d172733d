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

if TYPE_CHECKING:
    from foldwise.core.options import Config as Config


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"foldwise has no public name {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"foldwise.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
