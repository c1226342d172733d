"""This competition's metric. Put your own here, or in metrics/<name>.py with `cfg.metric = "<name>"`."""

from typing import Any

import foldwise as fw

__path__ = [__file__.removesuffix(".py")]  # else this file would hide the folder from `import metrics.<name>`


def calc_metric(cfg: fw.Config, pp_out: Any, val_df: Any, pre: str = "val") -> dict[str, float] | float | None:
    """Score what postprocess returned. Gives a number, or a dict whose main key is "score"."""
    return fw.stock_metric(cfg, pp_out, val_df)
