"""From predictions to the competition's submission file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import import_plugin, submission_writer
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.classes import class_column, positive_class
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.splits import read_sample
from foldwise.predictions.table import Predictions
from foldwise.predictions.target_values import round_half_up

_EXAMPLE_CELLS = 1000  # of a sample's column, which tell what it holds


def own_to_submission(cfg: Config) -> Any:
    """The postprocess module's `to_submission`, if it has one."""
    return getattr(import_plugin(cfg, "post_process_pipeline"), "to_submission", None)


def make_submission(cfg: Config, output: Any, sample_path: str | None) -> pd.DataFrame:
    """The sample's header, ids and order, filled from a postprocess's output. With no sample, the output's own rows."""
    maker = "post_process_pipeline"
    to_submission = own_to_submission(cfg)
    if to_submission:
        if isinstance(output, pd.DataFrame):
            output = output.copy()
        output = to_submission(cfg, output)
        maker = "to_submission"
    if not isinstance(output, pd.DataFrame):
        raise UsageError(f"For a submission, {maker} must return a DataFrame, not a {type(output).__name__}.")
    if sample_path is None:
        return output

    sample = read_sample(cfg, sample_path)
    id_col = _shared_id_column(cfg, sample, output, sample_path)
    # Any column of the sample may be predicted class by class, also one that target_cols does not name.
    predictions = Predictions.from_frame(output, cfg, targets=[name for name in sample if name not in output])
    predictions = replace(predictions, id_col=id_col)
    if cfg.row_limit:
        sample = _predicted_part(sample, predictions)
    rows = predictions.pick(sample[id_col], sample_path)
    if len(rows) < len(predictions):
        warn(f"{len(predictions) - len(rows)} predicted ids are not in {sample_path}, and are left out.")

    submission = _Filler(cfg, rows, as_they_are=bool(to_submission)).fill(sample, sample_path)
    _refuse_gaps(submission, id_col)
    return submission


def submission_of_average(cfg: Config, predictions: Predictions) -> pd.DataFrame | None:
    """The submission for several runs' predictions, if the config wants one and can make it."""
    if cfg.sample_submission and not cfg.create_submission:
        return None
    if submission_writer(cfg) and not own_to_submission(cfg):
        warn("No submission is written: create_submission takes one model's outputs. For averages, add to_submission.")
        return None
    return make_submission(cfg, predictions.to_frame(), cfg.sample_submission)


def _shared_id_column(cfg: Config, sample: pd.DataFrame, output: pd.DataFrame, sample_path: str) -> str:
    shared = [name for name in (cfg.id_col, sample.columns[0]) if name in sample and name in output]
    if not shared:
        raise UsageError(
            f"{sample_path} has the columns {first_few(sample)}, and the predictions {first_few(output)}. "
            "They share no id column: set id_col."
        )
    ids = sample[shared[0]]
    if not ids.is_unique:
        raise UsageError(f"{sample_path} holds these ids twice: {first_few(ids[ids.duplicated()].unique())}.")
    return str(shared[0])


def _predicted_part(sample: pd.DataFrame, predictions: Predictions) -> pd.DataFrame:
    """With none at all, the whole sample, so that its ids are named as lacking."""
    predicted = sample[predictions.id_col].isin(predictions.ids.astype(str))
    if not predicted.any():
        return sample
    return sample[predicted].reset_index(drop=True)


@dataclass(frozen=True)
class _Filler:
    """Fills a sample's columns. The metric, and else the sample's own cells, say whether one wants labels."""

    cfg: Config
    rows: Predictions  # in the sample's order
    as_they_are: bool  # to_submission has made them

    def fill(self, sample: pd.DataFrame, sample_path: str) -> pd.DataFrame:
        columns = {}
        for name in sample:
            if name == self.rows.id_col:
                columns[name] = sample[name]
            else:
                columns[name] = self._column(name, sample[name].head(_EXAMPLE_CELLS))
        missing = [name for name, column in columns.items() if column is None]
        if missing:
            raise UsageError(
                f"{sample_path} has the columns {first_few(missing)}, which the predictions "
                f"({first_few(self.rows.frame)}) lack. "
                "Check target_cols, or define to_submission in the postprocess module."
            )
        return pd.DataFrame(columns)

    def _column(self, name: str, examples: pd.Series) -> pd.Series | None:
        if name in self.rows.frame:
            return self._from_own_column(name, examples)
        if name in self.rows.classes:
            probabilities = self.rows.numbers(self.rows.columns_of(name))
            cells = self._from_probabilities(probabilities, self.rows.classes[name], examples)
            return pd.Series(cells).where(np.isfinite(probabilities).all(axis=1))
        targets = as_list(self.cfg.target_cols)
        if len(targets) == 1:  # a column for each class, under the class's bare name
            return self.rows.frame.get(class_column(targets[0], name))
        return None

    def _from_own_column(self, name: str, examples: pd.Series) -> pd.Series:
        column = self.rows.frame[name]
        if column.isna().all() and not _are_numbers(examples).any():
            return pd.Series("", column.index)  # a stored column of empty masks comes back as NaN
        if self.as_they_are or not is_float_dtype(column):
            return column

        values = column.where(np.isfinite(column))
        if {text.lower() for text in examples.unique()} <= {"true", "false"}:
            return (values >= 0.5).astype(object).where(values.notna())
        metric = find_metric(self.cfg.metric)
        if metric and metric.wants == "labels" and name in as_list(self.cfg.target_cols):
            label_ranges = self.cfg.label_range or {}
            if name in label_ranges:
                values = values.clip(*label_ranges[name])
            return pd.Series(round_half_up(values)).astype("Int64")
        return values

    def _from_probabilities(self, probabilities: np.ndarray, classes: list[str], examples: pd.Series) -> Any:
        metric = find_metric(self.cfg.metric)
        if metric:
            wants_a_number = metric.wants in ("probabilities", "numbers")
        else:
            wants_a_number = _are_numbers(examples).all() and not examples.isin(classes).all()
        if len(classes) == 2 and wants_a_number:
            return probabilities[:, positive_class(classes)]

        names = np.array(classes)
        if metric and metric.wants == "ranking":
            likeliest = np.argsort(-probabilities, kind="stable")[:, : metric.top_k]
            return [" ".join(row) for row in names[likeliest]]
        if metric and metric.wants == "numbers":
            return probabilities @ names.astype(float)
        return names[probabilities.argmax(axis=1)]


def _are_numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce").notna()


def _refuse_gaps(submission: pd.DataFrame, id_col: str) -> None:
    gaps = submission.isna() | submission.isin([np.inf, -np.inf])
    if gaps.any(axis=None):
        raise UsageError(
            f"The predictions are NaN or infinite in {first_few(submission.columns[gaps.any()])}, "
            f"for the ids {first_few(submission[id_col][gaps.any(axis=1)])}."
        )
