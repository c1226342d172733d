"""Read an experiment's folder: the runs that belong together, their predictions, and the rows that score them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.files import digest, read_json
from foldwise.core.tables import read_table
from foldwise.predictions.averaging import average, average_runs, target_columns
from foldwise.predictions.direction import metric_mode
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.truth import Truth
from foldwise.store.migrations import read_stored
from foldwise.store.run_folder import RunFolder
from foldwise.store.runs import StoredRun, find_experiments, runs_in
from foldwise.workflow.jobs.project import ProjectSpec

SUMMARY, OOF, TEST, SUBMISSION = "cv.json", "oof.csv", "predictions_test.csv", "submission.csv"


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, or the whole path where that would not tell two apart."""
    last = [Path(os.path.abspath(path)).name for path in paths]
    return [name if last.count(name) == 1 else str(path) for name, path in zip(last, paths, strict=True)]


@dataclass(eq=False)
class Experiment:
    path: Path
    runs: list[StoredRun]  # finished, of one identity, by fold and seed
    left_out: list[StoredRun]  # unfinished, of another identity, or trained on all rows

    @classmethod
    def load(
        cls, path: str | Path, identity: str | None = None, records: Iterable[Mapping[str, Any]] | None = None
    ) -> "Experiment":
        """The finished runs of one identity: that of cv.json while its runs stand, else that of the latest run.

        Runs of folds from 0 come before a holdout run, and that before fold -1. `records` asks for exactly those runs.
        """
        path = Path(path)
        started = runs_in(path)
        finished = [run for run in started if run.result and identity in (None, run.identity)]
        if not finished:
            raise UsageError(_why_nothing(path, started))
        if records is not None:
            runs = _recorded(finished, records)
            if runs is None:
                raise UsageError(f"Runs of {path} have been replaced or removed since they were used. Blend again.")
        else:
            rank = {id(run): 1 if run.fold is None else 2 * (run.fold < 0) for run in finished}
            finished = [run for run in finished if rank[id(run)] == min(rank.values())]
            summed_up = _recorded(finished, read_summary(path).get("runs", []))
            leader = max(summed_up or finished, key=lambda run: run.manifest.started)
            runs = [run for run in finished if run.identity == leader.identity]
        return cls(path, runs, [run for run in started if run not in runs])

    def require_finished(self) -> "Experiment":
        """Refuse an experiment with a fold that was started and has no finished run yet."""
        owed = [run for run in self.left_out if not run.result and run.identity == self.identity]
        if owed := [run for run in owed if run.fold not in (*self.by_fold, None, -1)]:
            raise UsageError(f"{self.path} has not finished: {first_few(run.name for run in owed)}.")
        return self

    @property
    def identity(self) -> str:
        return self.runs[0].identity

    @property
    def records(self) -> list[dict[str, Any]]:
        return [run.record for run in self.runs]

    @cached_property
    def by_fold(self) -> dict[int | None, list[StoredRun]]:
        folds: dict[int | None, list[StoredRun]] = {}
        for run in self.runs:
            folds.setdefault(run.fold, []).append(run)
        return folds

    @cached_property
    def options(self) -> Config:
        """The saved options, as plain data. No plug-in is imported for them."""
        return Config(**read_json(self.runs[0].folder.config))

    @property
    def mode(self) -> str:
        return metric_mode(self.options)

    @property
    def source(self) -> ProjectSpec:
        return ProjectSpec.saved_with(self.runs[0].folder)

    def config(self, source: ProjectSpec | None = None) -> Config:
        """The config, loaded from the saved source, as a metric or `make_submission` needs it."""
        cfg, files = (source or self.source).load(), self.runs[0].folder
        cfg.seed, cfg.run_dir, cfg.assets_dir = files.seed, files.path, files.assets
        cfg.use_assets, cfg.curr_stage = cfg.assets_dir.is_dir(), "val"
        cfg.label_range = cfg.label_range or self.runs[0].manifest.overrides.get("label_range")
        return cfg

    @cached_property
    def stored_summary(self) -> dict[str, Any]:
        """cv.json, if it tells of just these runs. Else nothing."""
        summary = read_summary(self.path)
        return summary if summary.get("runs") == self.records else {}

    @cached_property
    def truth(self) -> Truth:
        return Truth(self.options)

    def predictions(self, run: StoredRun, stage: str) -> pd.DataFrame:
        """One run's saved predictions for "val" or "test"."""
        file = run.folder.predictions(stage)
        if stage == "val" and run.final_result.in_sample:
            raise UsageError(f"{run.folder.path} was scored on rows that it trained on, so it has no OOF predictions.")
        if not file.exists():
            needs = "test_df, " if stage == "test" else "rows to validate on, "
            raise UsageError(f"There is no {file}. It needs {needs}id_col, and a postprocess that returns a table.")
        return self.read_predictions(file)

    def read_predictions(self, file: Path) -> pd.DataFrame:
        """A file that this experiment's postprocess made, with just the columns that are averaged."""
        id_col = self.options.id_col
        table = _read_written(file, id_col).drop(columns="fold", errors="ignore")
        if not table[id_col].is_unique:
            raise UsageError(f"{file} has several rows for one {id_col}, so it cannot be joined with others.")
        columns = None if self._has_own_readers else target_columns(table, self.options)
        return table[[id_col, *columns]] if columns else table

    @cached_property
    def _has_own_readers(self) -> bool:
        """Whether the user's own metric or `to_submission` may read more than the targets' columns."""
        cfg, source = self.options, self.runs[0].folder.source
        own_metric = not find_metric(cfg.metric) or (source / "metrics" / f"{cfg.metric}.py").exists()
        postprocess = source.rglob(f"{cfg.post_process_pipeline}.py")
        return own_metric or any(b"to_submission" in file.read_bytes() for file in postprocess)

    def fold_predictions(self, fold: int | None, stage: str, seed: int | None = None) -> pd.DataFrame:
        """The mean over a fold's seeds, or one seed's."""
        runs = [run for run in self.by_fold[fold] if seed in (None, run.seed)]
        tables = {str(run.folder.predictions(stage)): self.predictions(run, stage) for run in runs}
        return average(tables, str(self.options.id_col))

    def oof(self, seed: int | None = None) -> pd.DataFrame:
        """The id, the predictions and `fold`: every validated row once, averaged over the seeds or for one."""
        id_col = str(self.options.id_col)
        if seed is None and self.stored_summary.get("rows") and (self.path / OOF).exists():
            return _read_written(self.path / OOF, id_col)
        folds = {max(fold or 0, 0): self.fold_predictions(fold, "val", seed) for fold in self.by_fold}
        if len({frozenset(table.columns) for table in folds.values()}) > 1:
            raise UsageError(f"The folds of {self.path} predict different columns. Give them all the same classes.")
        oof = pd.concat([table.assign(fold=fold) for fold, table in folds.items()], ignore_index=True)
        if oof[id_col].dtype == object:  # some folds' ids may all have looked like numbers
            oof[id_col] = oof[id_col].astype(str)
        if oof[id_col].is_unique:
            return oof
        if (oof[id_col].value_counts() == len(folds)).all():  # one val_df for all folds
            return average({f"fold {fold}": table for fold, table in folds.items()}, id_col).assign(fold=min(folds))
        doubled = oof[id_col][oof[id_col].duplicated()].unique()
        raise UsageError(f"These ids of {self.path} are validated in several folds: {first_few(doubled)}.")

    @property
    def has_test(self) -> bool:
        return all(run.folder.predictions("test").exists() for run in self.runs)

    def test_predictions(self) -> pd.DataFrame:
        """The mean over each fold's seeds, and then over the folds."""
        if len({digest(run.manifest.predicted_with.get("test_df")) for run in self.runs}) > 1:
            raise UsageError(f"The runs of {self.path} predicted different test tables. Run cv on all its folds again.")
        tables = ((run.fold, run.name, self.predictions(run, "test")) for run in self.runs)
        return average_runs(tables, str(self.options.id_col))


def _read_written(file: Path, id_col: str | None) -> pd.DataFrame:
    """In a column of texts, an empty mask and the class None are predictions, and no gaps."""
    table = read_table(file, id_col)
    texts = [name for name in table if pd.api.types.infer_dtype(table[name]) == "string" and table[name].hasnans]
    return read_table(file, id_col, text_cols=texts) if texts else table


def read_summary(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, UsageError):  # it is only ever made from the runs, so it can be made again
        return read_stored(path / SUMMARY)
    return {}


def _recorded(runs: list[StoredRun], records: Iterable[Mapping[str, Any]]) -> list[StoredRun] | None:
    by_stamp = {run.record["stamp"]: run for run in runs}
    stamps = [record.get("stamp") for record in records]
    return [by_stamp[stamp] for stamp in stamps] if all(stamp in by_stamp for stamp in stamps) else None


def _why_nothing(path: Path, started: list[StoredRun]) -> str:
    if started:
        return f"{path} has no finished run. Not finished: {first_few(run.name for run in started if not run.result)}."
    if not path.exists():
        known = [str(found) for found in find_experiments()]
        return f"There is no experiment {path}.{did_you_mean(str(path), known)}"
    if (path / "blend.json").is_file():
        return f"{path} is a blend. Name its members instead."
    if RunFolder.all_in(path):
        return f"{path} is one fold's folder. Name the experiment, {path.parent}."
    return f"{path} holds no runs. Name an experiment's output_dir, such as output/cfg_x."
