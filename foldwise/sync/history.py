"""The loss history of a run, as a table and as a picture."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.core.files import atomic
from foldwise.core.tables import write_table
from foldwise.store.curves import Curve, read_curves, thin
from foldwise.store.run_folder import RunFolder
from foldwise.sync.chart import Line, Panel, draw_panels

_POINTS = 400
_PALE, _BLUE, _ORANGE, _GREEN = "#b4cbe8", "#2a66b3", "#dd6b20", "#2f855a"


def write_history(cfg: Config, run: RunFolder) -> None:
    curves = read_curves(run.log)
    if "loss" not in curves or "lr" not in curves:
        return
    write_table(history_table(cfg, curves), run.file("history", ".csv"), for_spreadsheet=True)

    def lines(*wanted: tuple[str, str, str]) -> list[Line]:
        return [Line(label, colour, *thin(curves[key], _POINTS)[:2]) for key, label, colour in wanted if key in curves]

    again = cfg.pre_train_val
    losses = [("loss", "train, by step", _PALE), ("epoch_loss", "train, by epoch", _BLUE), ("val_loss", "val", _ORANGE)]
    panels = [
        Panel("loss", lines(*losses, (f"{again}_loss", again, _GREEN)), may_be_log=True),
        Panel(cfg.metric or "score", lines(("val_score", "val", _ORANGE), (f"{again}_score", again, _GREEN))),
        Panel("learning rate", lines(("lr", "", _BLUE))),
    ]
    picture = draw_panels(f"{cfg.name}, {run.path.name}, seed {run.seed}", [panel for panel in panels if panel.lines])
    with atomic(run.file("history", ".png")) as partial:
        picture.save(partial, "PNG", compress_level=1)


def history_table(cfg: Config, curves: Mapping[str, Curve]) -> pd.DataFrame:
    """A row for each epoch's end, each evaluation and the last step. Training losses are means since the row above."""
    evaluated = [key for key in curves if key.startswith(("val_", f"{cfg.pre_train_val}_"))]
    marks = [curves[key].steps for key in ("epoch_loss", "val_loss", "val_score") if key in curves]
    trained = curves["lr"].steps
    steps = np.unique(np.concatenate([*marks, trained[-1:]]))
    table = {"step": steps.astype(int), "epoch": pd.array(curves["epoch"].at(steps), "Int64")}
    table["lr"] = curves["lr"].at(steps)

    weights = np.nan_to_num(curves["batch_weight"].at(trained))
    if "skipped" in curves:
        weights[curves["skipped"].at(trained) == 1] = 0
    rows = np.searchsorted(steps, trained)
    for key, curve in curves.items():
        if "loss" in key and key not in (*evaluated, "epoch_loss") and not key.startswith(("final_", "test_")):
            values = curve.at(trained)
            counted = np.where(np.isnan(values), 0, weights)
            sums, totals = (np.bincount(rows, x, len(steps)) for x in (np.nan_to_num(values) * counted, counted))
            table[f"train_{key}"] = sums / np.where(totals > 0, totals, np.nan)
    return pd.DataFrame(table | {key: curves[key].at(steps) for key in evaluated}).dropna(axis=1, how="all")
