"""From predictions to the competition's submission file."""

from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import import_plugin
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables import read_table
from foldwise.predictions.metrics import find_metric, round_half_up
from foldwise.predictions.table import class_columns, positive_class, rows_by_id


def make_submission(cfg: Config, predictions: Any, sample_path: str | None) -> pd.DataFrame:
    """The sample's header, ids and order, filled from the predictions. With no sample, the predictions' own rows."""
    to_submission = getattr(import_plugin(cfg, "post_process_pipeline"), "to_submission", None)
    if to_submission:
        predictions = to_submission(cfg, predictions.copy() if isinstance(predictions, pd.DataFrame) else predictions)
    if not isinstance(predictions, pd.DataFrame):
        maker = "to_submission" if to_submission else "post_process_pipeline"
        raise UsageError(f"For a submission, {maker} must return a DataFrame, not a {type(predictions).__name__}.")
    if sample_path is None:
        return predictions

    sample = read_table(sample_path, as_text=True, encoding=cfg.table_encoding)
    id_col = next((name for name in (cfg.id_col, sample.columns[0]) if name in sample and name in predictions), None)
    if id_col is None:
        raise UsageError(
            f"{sample_path} has the columns {first_few(sample)}, and the predictions {first_few(predictions)}. "
            "They share no id column: set id_col."
        )
    ids = sample[id_col]
    if not ids.is_unique:
        raise UsageError(f"{sample_path} holds these ids twice: {first_few(ids[ids.duplicated()].unique())}.")
    if cfg.row_limit and (predicted := ids.isin(predictions[id_col].astype(str))).any():
        sample = sample[predicted].reset_index(drop=True)
    rows = rows_by_id(predictions, sample[id_col], id_col, sample_path)
    if len(rows) < len(predictions):
        warn(f"{len(predictions) - len(rows)} predicted ids are not in {sample_path}, and are left out.")

    filled = {name: _fill(cfg, rows, sample[name], bool(to_submission)) for name in sample if name != id_col}
    if missing := [name for name, values in filled.items() if values is None]:
        raise UsageError(
            f"{sample_path} has the columns {first_few(missing)}, which the predictions ({first_few(rows)}) lack. "
            "Check target_cols, or define to_submission in the postprocess module."
        )
    return pd.DataFrame({name: filled.get(name, sample[name]) for name in sample}).pipe(_refuse_gaps, id_col)


def _fill(cfg: Config, rows: pd.DataFrame, example: pd.Series, as_it_is: bool) -> Any:
    """One column of the submission. The metric, and else the sample's own cells, say whether it wants labels."""
    name, targets = str(example.name), as_list(cfg.target_cols)
    metric = find_metric(cfg.metric)
    wants = metric.wants if metric else None
    spelled = set(example.head(1000))
    if name in rows and rows[name].isna().all() and pd.to_numeric(example.head(1000), errors="coerce").isna().all():
        return pd.Series("", rows.index)  # a stored column of empty masks comes back as NaN
    if name in rows and (as_it_is or not pd.api.types.is_float_dtype(rows[name])):
        return rows[name]
    if name in rows:
        values = rows[name].where(np.isfinite(rows[name]))
        if spelled and {text.lower() for text in spelled} <= {"true", "false"}:
            return (values >= 0.5).astype(object).where(values.notna())
        if wants == "labels" and name in targets:
            return pd.Series(round_half_up(values.clip(*(cfg.label_range or {}).get(name, ())))).astype("Int64")
        return values

    if by_class := class_columns(rows, name, cfg):
        classes, probabilities = np.array(list(by_class)), rows[list(by_class.values())].to_numpy(float)
        fractions = bool(spelled - set(classes)) and pd.to_numeric(example.head(1000), errors="coerce").notna().all()
        if len(classes) == 2 and (wants in ("probabilities", "numbers") or (wants is None and fractions)):
            chosen = probabilities[:, positive_class(list(classes))]
        elif metric and wants == "ranking":
            chosen = [" ".join(top) for top in classes[np.argsort(-probabilities, kind="stable")[:, : metric.k]]]
        elif wants == "numbers":
            chosen = probabilities @ classes.astype(float)
        else:
            chosen = classes[probabilities.argmax(axis=1)]
        return pd.Series(chosen).where(np.isfinite(probabilities).all(axis=1))
    # A column for each class, under the class's bare name.
    return rows.get(f"{targets[0]}_{name}") if len(targets) == 1 else None


def _refuse_gaps(submission: pd.DataFrame, id_col: str) -> pd.DataFrame:
    gaps = submission.isna() | submission.isin([np.inf, -np.inf])
    if gaps.any(axis=None):
        raise UsageError(
            f"The predictions are NaN or infinite in {first_few(submission.columns[gaps.any()])}, "
            f"for the ids {first_few(submission[id_col][gaps.any(axis=1)])}."
        )
    return submission
