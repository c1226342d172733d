"""The loss history of a run, as a table and as a chart."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.store.curves import Curve, thin
from foldwise.store.log_keys import RESULT_PREFIXES, TRAIN
from foldwise.store.run_folder import RunFolder
from foldwise.sync.chart import Chart, Line, Panel

_POINTS = 400
_PALE = "#b4cbe8"
_BLUE = "#2a66b3"
_ORANGE = "#dd6b20"
_GREEN = "#2f855a"


def has_history(curves: Mapping[str, Curve]) -> bool:
    return "loss" in curves and "lr" in curves


def history_chart(cfg: Config, run: RunFolder, curves: Mapping[str, Curve]) -> Chart:
    def line(key: str, label: str, colour: str) -> list[Line]:
        if key not in curves:
            return []
        stretches = thin(curves[key], _POINTS)
        return [Line(label, colour, stretches.steps, stretches.means)]

    train_val = cfg.pre_train_val
    losses = [
        *line("loss", "train, by step", _PALE),
        *line("epoch_loss", "train, by epoch", _BLUE),
        *line("val_loss", "val", _ORANGE),
        *line(f"{train_val}_loss", train_val, _GREEN),
    ]
    scores = [*line("val_score", "val", _ORANGE), *line(f"{train_val}_score", train_val, _GREEN)]
    panels = [
        Panel("loss", losses, may_be_log=True),
        Panel(cfg.metric or "score", scores),
        Panel("learning rate", line("lr", "", _BLUE)),
    ]
    return Chart(f"{cfg.name}, {run.path.name}, seed {run.seed}", [panel for panel in panels if panel.lines])


def history_table(cfg: Config, curves: Mapping[str, Curve]) -> pd.DataFrame:
    """A row for each epoch's end, each evaluation and the last step. Training losses are means since the row above."""
    trained = curves["lr"].steps
    marks = [curves[key].steps for key in ("epoch_loss", "val_loss", "val_score") if key in curves]
    steps = np.unique(np.concatenate([*marks, trained[-1:]]))
    table: dict[str, Any] = {
        "step": steps.astype(int),
        "epoch": pd.array(curves["epoch"].at(steps), "Int64"),
        "lr": curves["lr"].at(steps),
    }

    weights = np.nan_to_num(curves["batch_weight"].at(trained))
    if "skipped" in curves:
        weights[curves["skipped"].at(trained) == 1] = 0
    rows = np.searchsorted(steps, trained)
    evaluated = [key for key in curves if key.startswith(("val_", f"{cfg.pre_train_val}_"))]
    for key, curve in curves.items():
        is_of_steps = key not in evaluated and key != "epoch_loss" and not key.startswith(RESULT_PREFIXES)
        if "loss" in key and is_of_steps:
            table[_training_column(key)] = _weighted_means(curve.at(trained), weights, rows, len(steps))
    for key in evaluated:
        table[key] = curves[key].at(steps)
    return pd.DataFrame(table).dropna(axis=1, how="all")


def _training_column(key: str) -> str:
    if key.removeprefix(TRAIN).startswith(RESULT_PREFIXES):  # the log has the prefix already
        return key
    return f"{TRAIN}{key}"


def _weighted_means(values: np.ndarray, weights: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """For each row, of the values that `rows` puts in it. NaNs do not count."""
    weights = np.where(np.isnan(values), 0, weights)
    sums = np.bincount(rows, np.nan_to_num(values) * weights, row_count)
    totals = np.bincount(rows, weights, row_count)
    return sums / np.where(totals > 0, totals, np.nan)
