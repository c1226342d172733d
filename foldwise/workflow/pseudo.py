"""Pseudo-labels that do not leak: fold k's table is labelled by fold k's own models, which never saw its rows."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.core.files import write_json
from foldwise.core.tables import format_of, read_table, write_table
from foldwise.predictions.averaging import average, positions_of
from foldwise.predictions.table import class_columns, label_text
from foldwise.store.identity import file_content, score_decides_weights
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.run_folder import fold_name
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.predict import predict_runs

RECORD, MARK = "pseudo.json", "is_pseudo"
_KEEPS_TYPES = {"parquet": "parquet", "feather": "parquet", "jsonl": "jsonl"}  # CSV would turn lists into text


@dataclass
class PseudoTable:
    path: Path
    fold: int | None
    labelled: int
    pseudo: int
    offered: int  # unlabelled rows, the unconfident ones included


def pseudo_label(
    run: str | Path, out: str | Path, table: str | Path | None = None, confidence: float | None = None
) -> list[PseudoTable]:
    """For each fold, write the training table with the rows of `table` (the test table) added under fold -1.

    Labels are soft. With `confidence` they are hard, and only rows whose every label has that probability are added.
    """
    out = Path(out)
    if confidence is not None and not 0 <= confidence <= 1:
        raise UsageError(f"--confidence is a probability from 0 to 1, not {confidence}.")
    if out.exists() and not (out / RECORD).is_file() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} holds something other than pseudo-labels. Name a new folder.")
    experiment = Experiment.load(run).require_finished()
    cfg, folds = experiment.options, _folds_to_label(experiment)
    sources = {fold: _training_table(cfg, fold) for fold in folds}
    if any(Path(source).resolve().parent == out.resolve() for source in sources.values()):
        raise UsageError(f"{run} was trained on the tables in {out}. Name a new folder for the next round.")
    if table is None and not cfg.test_df:
        raise UsageError(f"{run} has no test_df to label. Name the unlabelled rows with --table.")
    unlabelled = _read(str(table or cfg.test_df), cfg)
    tables = {source: _read(source, cfg) for source in dict.fromkeys(sources.values())}
    tables = {source: rows[rows[MARK] != 1] if MARK in rows else rows for source, rows in tables.items()}
    _check_rows(cfg, tables[sources[folds[0]]], unlabelled, str(table or cfg.test_df))

    predictions, made = _predictions(experiment, table), {}
    for fold, source in sources.items():
        joined = tables[source].assign(**{MARK: 0})
        if fold in predictions:
            joined = _with_labels(cfg, joined, unlabelled, predictions[fold], confidence)
        suffix = _KEEPS_TYPES.get(format_of(source) or "", "csv")
        made[fold] = (out / f"train_{fold_name(fold)}.{suffix}", joined)
    written = [
        PseudoTable(path, fold, int((rows[MARK] == 0).sum()), int(rows[MARK].sum()), len(unlabelled))
        for fold, (path, rows) in made.items()
    ]
    if not any(each.pseudo for each in written):
        raise UsageError(f"No row of {table or cfg.test_df} reaches the confidence {confidence}.")

    earlier = read_stored(out / RECORD).get("train_df", []) if (out / RECORD).exists() else []
    about = {"format": FORMAT, "run": str(run), "runs": experiment.records, "confidence": confidence}
    write_json(out / RECORD, about | {"table": str(table or cfg.test_df), "train_df": [str(t.path) for t in written]})
    for name in earlier:
        (out / Path(name).name).unlink(missing_ok=True)
    for path, rows in made.values():
        write_table(rows, path)
    return written


def _folds_to_label(experiment: Experiment) -> list[int | None]:
    cfg, path = experiment.options, experiment.path
    if not (cfg.train_df and cfg.id_col and cfg.target_cols):
        raise UsageError(f"Pseudo-labels need train_df, id_col and target_cols, and {path} lacks one of them.")
    if any(run.fold == -1 or run.final_result.in_sample for run in experiment.runs):
        raise UsageError(f"{path} was trained on its validation rows, so its labels would leak. Run cv first.")
    if score_decides_weights(cfg):
        warn("Each fold's validation score picked its weights (early_stopping or final_weights), which leaks a little.")
    if cfg.fold_mode == "forward":
        warn("Rows under fold -1 are trained on in every fold. If these lie in a fold's future, its score is too good.")
    if None in experiment.by_fold:
        return [None]
    if missing := [fold for fold in experiment.truth.folds if fold not in experiment.by_fold]:
        raise UsageError(
            f"{path} has no finished run of fold {first_few(missing)}, and no other fold may label for it."
        )
    return list(range(max(experiment.truth.folds) + 1))  # a list by fold has no gaps


def _training_table(cfg: Config, fold: int | None) -> str:
    return os.path.expanduser(cfg.train_df[fold or 0] if isinstance(cfg.train_df, list) else str(cfg.train_df))


def _read(path: str, cfg: Config) -> pd.DataFrame:
    table = read_table(
        os.path.expanduser(path), cfg.id_col, label_cols=as_list(cfg.target_cols), encoding=cfg.table_encoding
    )
    if cfg.id_col not in table:
        raise UsageError(f"{path} has no column {cfg.id_col} (id_col). It has {first_few(table)}.")
    return table


def _check_rows(cfg: Config, labelled: pd.DataFrame, unlabelled: pd.DataFrame, name: str) -> None:
    ids, targets = unlabelled[cfg.id_col], as_list(cfg.target_cols)
    if absent := [target for target in targets if target not in labelled]:
        raise UsageError(f"train_df has no column {first_few(absent)} to put labels in.")
    if (both := positions_of(ids, labelled[cfg.id_col].drop_duplicates()) >= 0).any():
        raise UsageError(
            f"{name} and train_df share the ids {first_few(ids[both])}. Give the unlabelled rows their own."
        )
    soft = tuple(f"{target}_" for target in targets)
    lacking = [c for c in labelled if c not in (*unlabelled, *targets, "fold", MARK) and not c.startswith(soft)]
    if lacking:
        warn(f"{name} lacks the columns {first_few(lacking)} of train_df, so the added rows have empty cells there.")


def _predictions(experiment: Experiment, table: str | Path | None) -> dict[int | None, pd.DataFrame]:
    """By fold, the mean of that fold's seeds and of nothing else."""
    cfg = experiment.options
    now = file_content(str(table or cfg.test_df))
    if experiment.has_test and all(run.manifest.predicted_with.get("test_df") == [now] for run in experiment.runs):
        return {fold: experiment.fold_predictions(fold, "test") for fold in experiment.by_fold}
    by_run = dict(zip(experiment.runs, predict_runs(experiment, table or str(cfg.test_df)), strict=True))
    return {
        fold: average({run.name: by_run[run] for run in runs}, str(cfg.id_col))
        for fold, runs in experiment.by_fold.items()
    }


def _with_labels(
    cfg: Config, labelled: pd.DataFrame, unlabelled: pd.DataFrame, predictions: pd.DataFrame, confidence: float | None
) -> pd.DataFrame:
    positions = positions_of(unlabelled[cfg.id_col], predictions[cfg.id_col])
    if (positions < 0).any():
        raise UsageError(f"The predictions lack the ids {first_few(unlabelled[cfg.id_col][positions < 0])}.")
    predictions = predictions.iloc[positions].reset_index(drop=True)
    new: dict[str, Any] = {MARK: 1} | ({"fold": -1} if "fold" in labelled else {})
    known, sure = {}, np.ones(len(unlabelled))
    for target in as_list(cfg.target_cols):
        truth, by_class = labelled[target], class_columns(predictions, target, cfg)
        columns = list(by_class.values()) or [target]
        if not by_class and not pd.api.types.is_numeric_dtype(predictions.get(target)):
            raise UsageError(f"The predictions have no numbers for {target}. They have {first_few(predictions)}.")
        values = predictions[columns].to_numpy(float)
        if (wrong := ~np.isfinite(values).all(axis=1)).any():
            raise UsageError(
                f"{target} is predicted as NaN or infinite for {first_few(predictions[cfg.id_col][wrong])}."
            )
        if by_class:
            as_in_table = {label_text(label): label for label in truth.dropna().unique()}
            new[target] = [as_in_table.get(name, name) for name in np.array(list(by_class))[values.argmax(axis=1)]]
            sure = np.minimum(sure, values.max(axis=1))
            spelled = truth.map(label_text)
            for place, (name, column) in enumerate(by_class.items()):
                if confidence is None or column in labelled:
                    known[column] = (spelled == name).astype(float).where(truth.notna())
                    new[column] = values[:, place] if confidence is None else 1.0 * (values.argmax(axis=1) == place)
        elif confidence is None:
            new[target], known[target] = values[:, 0], truth.astype(float) if _is_boolean(truth) else truth
        elif truth.dropna().isin([0, 1]).all() and ((values >= 0) & (values <= 1)).all():
            new[target] = (values[:, 0] >= 0.5).astype(bool if _is_boolean(truth) else int)
            sure = np.minimum(sure, np.maximum(values[:, 0], 1 - values[:, 0]))
        else:
            raise UsageError(f"--confidence needs probabilities, and {target} is predicted as an amount. Leave it out.")
    added = pd.DataFrame({name: unlabelled[name] for name in labelled if name in unlabelled} | new)
    kept = pd.DataFrame({name: labelled[name] for name in labelled} | known)
    if kept[cfg.id_col].dtype != added[cfg.id_col].dtype:  # only one table's ids all look like numbers
        kept, added = (rows.astype({cfg.id_col: str}) for rows in (kept, added))
    return pd.concat([kept, added[sure >= (confidence or 0)]], ignore_index=True)


def _is_boolean(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) == "boolean"
