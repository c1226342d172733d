"""Pseudo-labels that do not leak: fold k's table is labelled by fold k's own models, which never saw its rows."""

import os
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, first_few
from foldwise.core.files import write_json
from foldwise.core.tables import format_of, write_table
from foldwise.predictions.keys import has_key, ids_of, key_name, positions_of
from foldwise.predictions.splits import IS_PSEUDO, read_config_table, validation_rows
from foldwise.predictions.table import Predictions
from foldwise.store.identity import file_content, score_decides_weights
from foldwise.store.leaks.ancestors import record_of_run
from foldwise.store.leaks.finding import Ancestor, LeakRefused, leak_from
from foldwise.store.leaks.record import Record
from foldwise.store.leaks.teachers import PSEUDO_RECORD, teachers_file, write_teachers
from foldwise.store.leaks.time_folds import TimeFolds, write_note
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.run_folder import fold_name
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.overwriting import OutputInUse, holds_table, output_path, refuse_replacing
from foldwise.workflow.predict.runs import Request, predict_runs
from foldwise.workflow.pseudo.masks import MaskFiles
from foldwise.workflow.pseudo.rows import Labelled, Labeller, folders_to_name

# By the training table's format. CSV, which the others get, would turn lists into text.
_SUFFIXES = {"parquet": "parquet", "feather": "parquet", "jsonl": "jsonl"}


@dataclass
class PseudoTable:
    path: Path
    fold: int | None
    labelled: int
    pseudo: int
    offered: int  # unlabelled rows, the unconfident ones included
    folders: dict[str, str] = field(default_factory=dict)  # keys to set, so that the files that it names are found


def pseudo_label(
    run: str | Path,
    out: str | Path,
    table: str | Path | None = None,
    confidence: float | None = None,
    *,
    table_encoding: str | None = None,
) -> list[PseudoTable]:
    """For each fold, write the training table with the rows of `table` (the test table) added under fold -1.

    Classes and numbers are soft labels. With `confidence` they are hard, as masks and tags always are, and only rows
    whose every label is that sure are added.
    `table_encoding` is that of the user's tables that are not UTF-8. Those that are written are UTF-8.
    """
    out = output_path(out)
    if confidence is not None and not 0 <= confidence <= 1:
        raise UsageError(f"--confidence is a probability from 0 to 1, not {confidence}.")
    if out.exists() and not (out / PSEUDO_RECORD).is_file() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} holds something other than pseudo-labels. Name a new folder.")
    experiment = Experiment.load(run, table_encoding=table_encoding).require_finished()
    cfg = experiment.options
    train_paths = {fold: _train_path(cfg, fold) for fold in _folds_to_label(experiment)}
    if any(Path(path).resolve().parent == out.resolve() for path in train_paths.values()):
        raise UsageError(f"{run} was trained on the tables in {out}. Name a new folder for the next round.")
    if table is None and not cfg.test_df:
        raise UsageError(f"{run} has no test_df to label. Name the unlabelled rows with --table.")

    unlabelled_path = str(table or cfg.test_df)
    about = {"run": str(run), "runs": experiment.records, "confidence": confidence, "table": unlabelled_path}
    in_use = _refuse_unless_repeat(out, about)
    unlabelled = _read(cfg, unlabelled_path)
    labelled = {path: _read_labelled(cfg, path) for path in dict.fromkeys(train_paths.values())}
    _check_rows(cfg, next(iter(labelled.values())).rows, unlabelled, unlabelled_path)
    learnt = {fold: _record_of_teachers(experiment, fold) for fold in experiment.by_fold}
    _refuse_leaks(experiment, learnt)
    teachers = _predictions_by_fold(experiment, unlabelled_path)

    tables = []
    contents = {}
    with tempfile.TemporaryDirectory(prefix="foldwise-masks-") as staging:
        labeller = Labeller(cfg, unlabelled, unlabelled_path, confidence, MaskFiles(Path(staging), out))
        for fold, train_path in train_paths.items():
            known = labelled[train_path]
            rows = known.rows
            if fold in teachers:  # the earliest of time folds has none
                rows = labeller.add_rows(known, teachers[fold].pick(ids_of(unlabelled, cfg.id_col), unlabelled_path))
            path = out / f"train_{fold_name(fold)}.{_suffix(train_path)}"
            contents[path] = rows
            counts = len(known.rows), len(rows) - len(known.rows), len(unlabelled)
            tables.append(PseudoTable(path, fold, *counts, folders_to_name(cfg, known)))
        if not any(each.pseudo for each in tables):
            raise UsageError(
                f"No row of {unlabelled_path} reaches the confidence {confidence}. "
                f"The surest has {labeller.highest_confidence:.4g}."
            )

        if in_use is None:
            _replace_tables(out, contents, about)
        elif not all(holds_table(path, partial(write_table, rows)) for path, rows in contents.items()):
            raise in_use
        labeller.files.put_in_place()
    for each in tables:
        write_teachers(cfg, each.path, contents[each.path], learnt.get(each.fold, Record()))
        write_note(each.path, TimeFolds.beside(train_paths[each.fold]))
    return tables


def _suffix(train_path: str) -> str:
    return _SUFFIXES.get(format_of(train_path) or "", "csv")


def _record_of_teachers(experiment: Experiment, fold: int | None) -> Record:
    return Record.of(rows for run in experiment.by_fold[fold] for rows in record_of_run(run.folder).tables)


def _refuse_leaks(experiment: Experiment, learnt: dict[int | None, Record]) -> None:
    """Each fold's teachers must not know the rows that the table puts in that fold today."""
    marks = [run.final_result.leak for run in experiment.runs if run.final_result.leak]
    if marks:
        warn(f"{experiment.path} has a leak ({marks[0]}). Its labels pass that on, so their students need allow_leak.")
        return
    if None in learnt and not experiment.options.val_df:  # nothing is validated
        return
    way_out = f"The folds have changed since {experiment.path} was trained. Put them back, or run cv again."
    for fold, record in learnt.items():
        val = experiment.truth.table
        if fold is not None:
            val = validation_rows(val, fold)
        cfg = Config(**vars(experiment.options) | {"fold": fold})
        leak = leak_from(Ancestor(record, "teachers", "its teachers", way_out), cfg, val, experiment.truth.table)
        if leak:
            raise LeakRefused(str(leak))


def _earlier_record(out: Path) -> dict[str, Any]:
    if not (out / PSEUDO_RECORD).exists():
        return {}
    return read_stored(out / PSEUDO_RECORD)


def _refuse_unless_repeat(out: Path, about: dict[str, Any]) -> OutputInUse | None:
    """Refuse to replace tables that are read. A repeat may come to the same tables, so its refusal is returned."""
    try:
        refuse_replacing(out.glob("train_*"), [("the unlabelled rows", about["table"])], [about["run"]])
    except OutputInUse as refusal:
        earlier = _earlier_record(out)
        if any(earlier.get(key) != about[key] for key in ("runs", "confidence", "table")):
            raise
        return refusal
    return None


def _replace_tables(out: Path, contents: dict[Path, pd.DataFrame], about: dict[str, Any]) -> None:
    earlier = _earlier_record(out).get("train_df", [])
    write_json(out / PSEUDO_RECORD, {"format": FORMAT, **about, "train_df": [str(path) for path in contents]})
    for path in earlier:
        table = out / Path(path).name
        table.unlink(missing_ok=True)
        teachers_file(table).unlink(missing_ok=True)
        write_note(table, None)
    for path, rows in contents.items():
        write_table(rows, path)


def _folds_to_label(experiment: Experiment) -> list[int | None]:
    cfg, path = experiment.options, experiment.path
    if not (cfg.train_df and cfg.id_col and cfg.target_cols):
        raise UsageError(f"Pseudo-labels need train_df, id_col and target_cols, and {path} lacks one of them.")
    if any(run.fold == -1 or run.final_result.in_sample for run in experiment.runs):
        raise UsageError(f"{path} was trained on its validation rows, so its labels would leak. Run cv first.")
    if score_decides_weights(cfg):
        warn("Each fold's validation score picked its weights (early_stopping or final_weights), which leaks a little.")
    if cfg.fold_mode == "forward":
        warn("Rows under fold -1 are trained on in every fold. If these lie in a fold's future, that is a leak.")
    if None in experiment.by_fold:
        return [None]
    missing = [fold for fold in experiment.truth.folds if fold not in experiment.by_fold]
    if missing:
        raise UsageError(
            f"{path} has no finished run of fold {first_few(missing)}, and no other fold may label for it."
        )
    return list(range(max(experiment.truth.folds) + 1))  # a list by fold has no gaps


def _train_path(cfg: Config, fold: int | None) -> str:
    if isinstance(cfg.train_df, list):
        return os.path.expanduser(cfg.train_df[fold or 0])
    return os.path.expanduser(str(cfg.train_df))


def _read(cfg: Config, path: str) -> pd.DataFrame:
    table = read_config_table(cfg, os.path.expanduser(path))
    if not has_key(table, cfg.id_col):
        raise UsageError(f"{path} has no column {key_name(cfg.id_col)} (id_col). It has {first_few(table)}.")
    return table


def _read_labelled(cfg: Config, path: str) -> Labelled:
    table = _read(cfg, path)
    if IS_PSEUDO in table:
        table = table[table[IS_PSEUDO] != 1]
    return Labelled(path, table.assign(**{IS_PSEUDO: 0}), is_text=_suffix(path) == "csv")


def _check_rows(cfg: Config, labelled: pd.DataFrame, unlabelled: pd.DataFrame, name: str) -> None:
    targets = as_list(cfg.target_cols)
    absent = [target for target in targets if target not in labelled]
    if absent:
        raise UsageError(f"train_df has no column {first_few(absent)} to put labels in.")
    ids = ids_of(unlabelled, cfg.id_col)
    shared = ids[positions_of(ids, ids_of(labelled, cfg.id_col).drop_duplicates()) >= 0]
    if len(shared):
        raise UsageError(f"{name} and train_df share the ids {first_few(shared)}. Give the unlabelled rows their own.")

    filled = {*unlabelled, "fold", IS_PSEUDO, *targets}
    soft_labels = Predictions.from_frame(labelled.drop(columns=targets), cfg)  # an earlier round's
    for target in targets:
        filled.update(soft_labels.columns_of(target))
    lacking = [column for column in labelled if column not in filled]
    if lacking:
        warn(f"{name} lacks the columns {first_few(lacking)} of train_df, so the added rows have empty cells there.")


def _predictions_by_fold(experiment: Experiment, table: str) -> dict[int | None, Predictions]:
    """The mean of each fold's seeds, and of nothing else. Saved predictions serve if they are of this table."""
    content = [file_content(table)]
    if experiment.has_test and all(run.manifest.predicted_with.get("test_df") == content for run in experiment.runs):
        return {fold: experiment.fold_predictions(fold, "test") for fold in experiment.by_fold}
    by_run = predict_runs([experiment], Request(table)).by_run
    return {fold: Predictions.average([by_run[run] for run in runs]) for fold, runs in experiment.by_fold.items()}
