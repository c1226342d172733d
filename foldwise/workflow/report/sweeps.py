"""A sweep's trials, and which of its parameters matter."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.workflow.report.values import number, text

_FEWEST_TRIALS = 5


def describe_sweep(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    trials = summary["trials"]
    keys = list(dict.fromkeys(key for trial in trials for key in trial["params"]))
    settings = {key: [trial["params"].get(key) for trial in trials] for key in keys}
    objectives = []
    for name, mode in summary["objectives"].items():
        values = [number(trial["values"].get(name)) for trial in trials]
        objectives.append({"name": name, "mode": mode, "values": values, "importance": importance(settings, values)})
    return {
        "name": f"{summary['name']} ({folder})",
        "objectives": objectives,
        "parameters": [
            {"name": key, "values": [number(value) if _are_numbers(values) else text(value) for value in values]}
            for key, values in settings.items()
        ],
        "trials": [
            {key: trial[key] for key in ("number", "state", "seconds")}
            | {"message": text(trial["message"]), "best": trial["number"] in summary["best"]}
            for trial in trials
        ],
    }


def importance(settings: dict[str, list[Any]], scores: list[float | None]) -> list[float] | None:
    """Each parameter's share of what a random forest explains of the complete trials' ranks. None for too few."""
    ranks = pd.Series(scores, dtype=float).dropna().rank()
    if len(ranks) < _FEWEST_TRIALS or ranks.nunique() < 2 or not settings:
        return None
    from sklearn.ensemble import RandomForestRegressor

    features = [_features([values[trial] for trial in ranks.index]) for values in settings.values()]
    forest = RandomForestRegressor(100, max_depth=6, random_state=0).fit(np.hstack(features), ranks)
    owners = np.repeat(np.arange(len(features)), [columns.shape[1] for columns in features])
    return np.bincount(owners, forest.feature_importances_).round(4).tolist()


def _features(values: list[Any]) -> np.ndarray:
    if all(isinstance(value, list) and value and _are_numbers(value) for value in values):  # drawn weights
        return pd.DataFrame(values).rank().fillna(0).to_numpy(float)
    if _are_numbers(values):
        return pd.DataFrame(values).rank().to_numpy(float)
    return pd.get_dummies([text(value) for value in values]).to_numpy(float)


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)
