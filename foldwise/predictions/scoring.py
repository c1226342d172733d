"""A config's scores: from the stock metrics that it names, or from the competition's own `calc_metric`."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.abc import InspectLoader
from types import CodeType, ModuleType
from typing import Any, cast

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import metric_file, run_file
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.predictions.keys import has_key, ids_of
from foldwise.predictions.metrics import Metric, require_metric
from foldwise.predictions.metrics.by_row import RowScores
from foldwise.predictions.metrics.rankings import ranking_values
from foldwise.predictions.metrics.target_values import TargetValues
from foldwise.predictions.one_hot import table_is_one_hot
from foldwise.predictions.outputs import to_predictions
from foldwise.predictions.table import Predictions


def stock_metric(cfg: Config, predictions: Any, df: pd.DataFrame) -> dict[str, float] | None:
    """`cfg.metric` as `score`, and `cfg.extra_metrics`. With several targets, each one's score and their mean."""
    metrics = {name: require_metric(name) for name in _metric_names(cfg)}
    if not metrics:
        return None
    targets = as_list(cfg.target_cols)
    if not targets or not isinstance(df, pd.DataFrame):
        raise UsageError("A stock metric needs target_cols, and a dataset whose df is a table that has them.")
    aligned = _beside_the_rows(cfg, predictions, df)

    scores = {}
    for name, metric in metrics.items():
        if metric.by_row:
            by_row = {target: row_scores(cfg, metric, aligned, df, target) for target in targets}
            by_target = {target: each.score for target, each in by_row.items()}
            predicted = [each.earned for each in by_row.values()]
        else:
            values = values_to_score(cfg, metric, aligned, df)
            by_target = {target: _score(metric, each, target) for target, each in values.items()}
            predicted = [each.predicted for each in values.values()]
        scores[name] = _mean_over_targets(by_target, predicted)
        if len(by_target) > 1:
            scores |= {f"{name}_{target}": score for target, score in by_target.items()}
    if cfg.metric:
        return {"score": scores[cfg.metric]} | scores
    return scores


def values_to_score(
    cfg: Config, metric: Metric, predictions: Predictions, rows: pd.DataFrame
) -> dict[str, TargetValues]:
    """By target. For a log loss, one-hot columns are one target, under the name of the first."""
    targets = as_list(cfg.target_cols)
    if metric.wants == "ranking":
        return {target: ranking_values(predictions, rows, target) for target in targets}
    if metric.needs_true_probabilities:
        one_hot = TargetValues.one_hot(predictions, rows, targets)
        if one_hot and table_is_one_hot(cfg):
            return {targets[0]: one_hot}
    return {target: TargetValues.of(predictions, rows, target, cfg) for target in targets}


def row_scores(cfg: Config, metric: Metric, predictions: Predictions, rows: pd.DataFrame, target: str) -> RowScores:
    """Of a metric on arrays. `predictions` and `rows` stand side by side."""
    assert metric.by_row
    if target not in rows:
        raise UsageError(f"The table has no column {target}.{did_you_mean(target, rows.columns)}")
    if target not in predictions.frame:
        raise UsageError(f"{metric.name} needs a column {target} in the predictions: {first_few(predictions.frame)}.")
    return metric.by_row(cfg, predictions.frame, rows, target)


def _metric_names(cfg: Config) -> list[str]:
    return [*as_list(cfg.metric), *as_list(cfg.extra_metrics)]


def _beside_the_rows(cfg: Config, output: Any, df: pd.DataFrame) -> Predictions:
    """By id where both have one, and else by position."""
    if isinstance(output, dict):
        raise UsageError("A stock metric needs predictions: set post_process_pipeline, to pp_stock for example.")
    if not isinstance(output, pd.DataFrame):
        output = to_predictions(cfg, df, output)
    predictions = Predictions.from_frame(output, cfg)
    if has_key(output, cfg.id_col) and has_key(df, cfg.id_col) and predictions.ids.is_unique:
        return predictions.pick(ids_of(df, cfg.id_col), "the table")
    if len(predictions) != len(df):
        raise UsageError(f"There are {len(predictions)} predictions for {len(df)} rows.")
    return predictions


def _score(metric: Metric, values: TargetValues, target: str) -> float:
    if not len(values.truth) or not np.isfinite(values.predicted).all():
        return math.nan
    with warnings.catch_warnings(action="ignore"):  # they warn of what the NaN already says
        try:
            if metric.check:
                metric.check(values)
        except ValueError as error:
            raise ValueError(f"{metric.name} cannot score {target}: {error}.") from None
        return float(metric.score(values))


def _mean_over_targets(scores: dict[str, float], predicted: list[np.ndarray]) -> float:
    """A target that has no score, such as an AUC with one class, stays out. A NaN prediction spoils the mean."""
    if not all(np.isfinite(values).all() for values in predicted):
        return math.nan
    return mean_of_known(list(scores.values()))


def mean_of_known(scores: list[float]) -> float:
    known = [score for score in scores if not math.isnan(score)]
    if not known:
        return math.nan
    return float(np.mean(known))


def as_scores(value: Any) -> dict[str, float]:
    """What a `calc_metric` returned, as numbers by name."""
    if not _has_names(value):
        value = {"score": value}
    scores: dict[str, float] = {}
    for key, item in value.items():
        if _has_names(item):
            scores |= {f"{key}_{name}": number for name, number in as_scores(item).items()}
        elif isinstance(item, int | float):
            scores[str(key)] = float(item)
        elif hasattr(item, "item") and math.prod(item.shape) == 1:  # an array or a tensor
            scores[str(key)] = float(item.item())
        elif key == "score" and item is not None:
            raise TypeError(f"calc_metric must give a number as the score, not a {type(item).__name__}.")
    return scores


def _has_names(value: Any) -> bool:
    """A Series of one number stands for that number."""
    return isinstance(value, Mapping) or (isinstance(value, pd.Series) and len(value) > 1)


def finite_or_none(score: float | None) -> float | None:
    """A score as JSON holds it."""
    if score is None or not math.isfinite(score):
        return None
    return float(score)


def import_metric(cfg: Config) -> Callable[..., Any]:
    """`calc_metric` from metrics/<cfg.metric>.py if there is one, else from metrics.py."""
    file = metric_file(cfg)
    if not file.is_file():
        raise UsageError(f"{file} is missing. It defines calc_metric.")
    module = run_file(file)
    if not hasattr(module, "calc_metric"):
        raise UsageError(f"{file} must define calc_metric.")
    _refuse_misspelt_metrics(cfg, module)
    return module.calc_metric


def _refuse_misspelt_metrics(cfg: Config, module: ModuleType) -> None:
    """Now, and not after the first epoch. A name that the module's code holds as a constant is the module's own."""
    code = cast(InspectLoader, module.__loader__).get_code(module.__name__)
    constants = list(_constants_in(code))
    functions = [constant for constant in constants if isinstance(constant, CodeType)]
    if not any(stock_metric.__name__ in function.co_names for function in functions):
        return
    own_names = {constant for constant in constants if isinstance(constant, str)} | {module.__name__}
    for name in _metric_names(cfg):
        if name not in own_names:
            require_metric(name)


def _constants_in(holder: Any) -> Iterator[Any]:
    """Those of a code object at any depth, among them the code of its functions."""
    if isinstance(holder, CodeType):
        holder = holder.co_consts
    if isinstance(holder, tuple | frozenset):
        for constant in holder:
            yield constant
            yield from _constants_in(constant)
