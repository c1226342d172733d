"""Each run's state, curves and times, from its log."""

from typing import Any

import numpy as np

from foldwise.core.errors import UsageError
from foldwise.core.files import read_json
from foldwise.store.curves import Curve, read_curves, thin
from foldwise.store.log_keys import NOT_CURVES, PHASES, RESULT_PREFIXES, TIME
from foldwise.store.runs import StoredRun
from foldwise.workflow.report.leaderboard import Entry
from foldwise.workflow.report.values import number, numbers
from foldwise.workflow.table_versions import changed_since, labels_key

_NUMBERS_ON_A_PAGE = 480_000  # about 3.5 MB, shared among the runs
_NUMBERS_OF_A_POINT = 2  # step and value
_NUMBERS_OF_A_STRETCH = 4  # step, mean, lowest and highest
_FEWEST_POINTS = 20
_MOST_POINTS = 2000
_MOST_CURVES = 60
_MOST_EPOCH_ENDS = 200
_DIGITS_OF_A_TIME = 12

_MAIN_CURVES = ("loss", "lr", "val_loss", "val_score")
_TIMES_AS_CURVES = ("time/samples_per_second", "time/peak_memory_mb", "time/gpu_utilisation")
_PEAKS = ("effective_batch_size", "trainable_parameters", "peak_memory_mb", "peak_gpu_memory_mb")


def describe_runs(entries: list[Entry]) -> list[dict[str, Any]]:
    count = sum(len(entry.runs) for entry in entries)
    described = []
    for entry in entries:
        described += [_describe(entry, run, _NUMBERS_ON_A_PAGE // count) for run in entry.runs]
    return described


def _describe(entry: Entry, run: StoredRun, budget: int) -> dict[str, Any]:
    curves = read_curves(run.folder.log)
    step = 0
    if "lr" in curves:  # every step logs it
        step = int(curves["lr"].steps[-1])
    skipped = 0
    if "skipped" in curves:
        skipped = len(curves["skipped"].steps)
    if run.result:
        score = run.result.score
        val_loss = run.result.val_loss
    else:
        score = _latest(curves, "val_score")
        val_loss = _latest(curves, "val_loss")
    return {
        "experiment": entry.name,
        "fold": run.folder.path.name,
        "seed": run.seed,
        "state": ", ".join([_state(run), *_remarks(entry, run)]),
        "step": step,
        "skipped": skipped,
        "score": number(score),
        "val_loss": number(val_loss),
        "epoch_ends": _epoch_ends(run, curves),
        "curves": _describe_curves(curves, budget),
        "time": _times(curves),
    }


def _latest(curves: dict[str, Curve], key: str) -> float | None:
    if key not in curves:
        return None
    return curves[key].values[-1]


def _state(run: StoredRun) -> str:
    if run.result:
        return "finished"
    try:
        lock = run.folder.try_lock()
    except OSError:  # a folder that cannot be written to has no run going
        return "stopped"
    if lock is None:
        return "running"
    lock.release()
    return "stopped"


def _remarks(entry: Entry, run: StoredRun) -> list[str]:
    remarks = []
    if run.result and run.result.in_sample:
        remarks.append("in-sample")
    if run.result and run.result.leak:
        remarks.append("leak")
    options = entry.experiment.options
    is_counted = run.identity == entry.experiment.identity
    if is_counted and changed_since([run], options, labels_key(options)):
        remarks.append("earlier table")
    if run.result and run.result.training.stopped_early:
        remarks.append("stopped early")
    if not is_counted:
        remarks.append("other settings")
    return remarks


def _epoch_ends(run: StoredRun, curves: dict[str, Curve]) -> list[list[int]]:
    """Pairs of a step and the epochs that are done after it, of the epochs that are known to be whole."""
    if "epoch" not in curves:
        return []
    steps, epochs = curves["epoch"]
    ends = np.flatnonzero(np.diff(epochs) > 0).tolist()
    if _last_epoch_is_whole(run):
        ends.append(len(steps) - 1)
    stride = 1 + len(ends) // _MOST_EPOCH_ENDS
    return [[int(steps[end]), int(epochs[end]) + 1] for end in ends[::stride]]


def _last_epoch_is_whole(run: StoredRun) -> bool:
    if run.result is None or run.result.training.stopped_early:
        return False
    try:
        return not read_json(run.folder.config)["max_steps"]
    except (OSError, UsageError):
        return False


def _describe_curves(curves: dict[str, Curve], budget: int) -> list[dict[str, Any]]:
    """With about `budget` numbers in all. Short curves stay whole, and the long ones share what is left."""
    keys = sorted(filter(_is_drawn, curves), key=lambda key: key not in _MAIN_CURVES)[:_MOST_CURVES]
    keys.sort(key=lambda key: len(curves[key].steps))
    described: list[dict[str, Any]] = []
    for key in keys:
        curves_left = len(keys) - len(described)
        share = max(budget // curves_left, _FEWEST_POINTS * _NUMBERS_OF_A_STRETCH)
        length = len(curves[key].steps)
        if length <= min(share // _NUMBERS_OF_A_POINT, _MOST_POINTS):
            described.append(_describe_curve(key, curves[key], length, with_band=False))
            budget -= length * _NUMBERS_OF_A_POINT
        else:
            points = min(share // _NUMBERS_OF_A_STRETCH, _MOST_POINTS)
            described.append(_describe_curve(key, curves[key], points, with_band=True))
            budget -= points * _NUMBERS_OF_A_STRETCH
    return described


def _is_drawn(key: str) -> bool:
    if key.startswith(TIME):
        return key in _TIMES_AS_CURVES
    return key != "epoch" and key not in NOT_CURVES and not key.startswith(RESULT_PREFIXES)


def _describe_curve(key: str, curve: Curve, points: int, with_band: bool) -> dict[str, Any]:
    stretches = thin(curve, points)
    steps = [_as_int_if_whole(step) for step in stretches.steps.tolist()]
    described = {"key": key, "x": steps, "y": numbers(stretches.means)}
    if with_band:
        described["low"] = numbers(stretches.lows, digits=3)
        described["high"] = numbers(stretches.highs, digits=3)
    return described


def _as_int_if_whole(step: float) -> float:
    """That is shorter in JSON."""
    if step.is_integer():
        return int(step)
    return step


def _times(curves: dict[str, Curve]) -> dict[str, Any] | None:
    """The seconds of each phase and the samples, summed over the logged periods; and the peaks."""
    if "time/samples" not in curves:
        return None
    steps = np.unique(curves["time/samples"].steps)
    periods = {key.removeprefix(TIME): curve.at(steps) for key, curve in curves.items() if key.startswith(TIME)}
    times = {}
    for key in (*PHASES, "samples"):
        times[key] = number(np.nansum(periods[key]), _DIGITS_OF_A_TIME)
    for key in _PEAKS:
        if key in periods:
            times[key] = number(np.nanmax(periods[key]), _DIGITS_OF_A_TIME)
    if "gpu_utilisation" in periods:
        times["gpu_utilisation"] = number(np.nanmean(periods["gpu_utilisation"]))
    return times
