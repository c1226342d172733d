"""The competition's own `calc_metric`."""

from collections.abc import Callable
from typing import Any

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import metric_file, run_file
from foldwise.core.errors import UsageError
from foldwise.predictions.metrics import require_metric


def import_metric(cfg: Config) -> Callable[..., Any]:
    """`calc_metric` from metrics/<cfg.metric>.py if there is one, else from metrics.py."""
    file = metric_file(cfg)
    if not file.is_file():
        raise UsageError(f"{file} is missing. It defines calc_metric.")
    module = run_file(file)
    if not hasattr(module, "calc_metric"):
        raise UsageError(f"{file} must define calc_metric.")
    source = file.read_text(encoding="utf-8", errors="replace")
    if "stock_metric(" in source:  # a misspelt name is told now, and not after the first epoch
        for name in [*as_list(cfg.metric), *as_list(cfg.extra_metrics)]:
            if name != file.stem and f'"{name}"' not in source.replace("'", '"'):
                require_metric(name)
    return module.calc_metric
