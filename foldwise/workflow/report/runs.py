"""Each run's state, curves and times, from its log."""

from contextlib import suppress
from typing import Any

import numpy as np

from foldwise.core.errors import UsageError
from foldwise.core.files import read_json
from foldwise.store.curves import Curve, read_curves, thin
from foldwise.store.log_keys import NOT_CURVES, PHASES, RESULT_PREFIXES, TIME
from foldwise.store.runs import StoredRun
from foldwise.workflow.report.leaderboard import Entry
from foldwise.workflow.report.values import number, numbers

_NUMBERS_ON_A_PAGE = 480_000  # about 3.5 MB, shared among the runs
_FEWEST_POINTS, _MOST_POINTS, _MOST_CURVES = 20, 2000, 60
_PEAKS = ("effective_batch_size", "trainable_parameters", "peak_memory_mb", "peak_gpu_memory_mb")
_TIMES_AS_CURVES = ("time/samples_per_second", "time/peak_memory_mb", "time/gpu_utilisation")
_NO_CURVES = ("epoch", *NOT_CURVES)


def describe_runs(entries: list[Entry]) -> list[dict[str, Any]]:
    count = sum(len(entry.runs) for entry in entries)
    return [_describe(entry, run, _NUMBERS_ON_A_PAGE // count) for entry in entries for run in entry.runs]


def _describe(entry: Entry, run: StoredRun, allowance: int) -> dict[str, Any]:
    curves, result = read_curves(run.folder.log), run.result
    remarks = {
        "in-sample": result and result.in_sample,
        "stopped early": result and result.training.stopped_early,
        "other settings": run.identity != entry.experiment.identity,
    }

    def last(key: str) -> float | None:
        return number(curves[key].values[-1]) if key in curves else None

    return {
        "experiment": entry.name,
        "fold": run.folder.path.name,
        "seed": run.seed,
        "state": ", ".join([_state(run), *(words for words, holds in remarks.items() if holds)]),
        "step": int(curves["lr"].steps[-1]) if "lr" in curves else 0,
        "skipped": len(curves["skipped"].steps) if "skipped" in curves else 0,
        "score": number(result.score) if result else last("val_score"),
        "val_loss": number(result.val_loss) if result else last("val_loss"),
        "epoch_ends": _epoch_ends(run, curves),
        "curves": _thinned(curves, allowance),
        "time": _times(curves),
    }


def _state(run: StoredRun) -> str:
    if run.result:
        return "finished"
    with suppress(OSError):  # a folder that cannot be written to has no run going
        if not (lock := run.folder.try_lock()):
            return "running"
        lock.release()
    return "stopped"


def _epoch_ends(run: StoredRun, curves: dict[str, Curve]) -> list[list[int]]:
    """Pairs of a step and the epochs that are done after it, of the epochs that are known to be whole."""
    if "epoch" not in curves:
        return []
    steps, epochs = curves["epoch"]
    ends = np.flatnonzero(np.diff(epochs) > 0).tolist()
    with suppress(OSError, UsageError):
        if run.result and not run.result.training.stopped_early and not read_json(run.folder.config)["max_steps"]:
            ends.append(len(steps) - 1)
    return [[int(steps[end]), int(epochs[end]) + 1] for end in ends[:: 1 + len(ends) // 200]]


def _thinned(curves: dict[str, Curve], allowance: int) -> list[dict[str, Any]]:
    """Short curves stay whole, and the long ones share what is left."""
    keys = [
        key
        for key in curves
        if key in _TIMES_AS_CURVES or not (key in _NO_CURVES or key.startswith((TIME, *RESULT_PREFIXES)))
    ]
    keys = sorted(keys, key=lambda key: key not in ("loss", "lr", "val_loss", "val_score"))[:_MOST_CURVES]
    thinned = []
    for left, key in zip(range(len(keys), 0, -1), sorted(keys, key=lambda key: len(curves[key].steps)), strict=True):
        length, share = len(curves[key].steps), max(allowance // left, 4 * _FEWEST_POINTS)
        whole = length <= min(share // 2, _MOST_POINTS)
        steps, means, lows, highs = thin(curves[key], length if whole else min(share // 4, _MOST_POINTS))
        curve = {"key": key, "x": [int(x) if x.is_integer() else x for x in steps.tolist()], "y": numbers(means)}
        thinned.append(curve if whole else curve | {"low": numbers(lows, 3), "high": numbers(highs, 3)})
        allowance -= len(steps) * (2 if whole else 4)
    return thinned


def _times(curves: dict[str, Curve]) -> dict[str, Any] | None:
    if "time/samples" not in curves:
        return None
    steps = np.unique(curves["time/samples"].steps)
    periods = {key.removeprefix(TIME): curve.at(steps) for key, curve in curves.items() if key.startswith(TIME)}
    times = {key: number(np.nansum(periods[key]), 12) for key in (*PHASES, "samples")}
    times |= {key: number(np.nanmax(periods[key]), 12) for key in _PEAKS if key in periods}
    if "gpu_utilisation" in periods:
        times["gpu_utilisation"] = number(np.nanmean(periods["gpu_utilisation"]))
    return times
