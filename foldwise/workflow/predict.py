"""Predict another test table with finished runs or a blend, each run through the source that it saved."""

import math
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.flags import parse_value, split_flags
from foldwise.config.options import OPTIONS, RUN_VALUES, Config
from foldwise.config.plugins import submission_writer
from foldwise.core.console import say, warn
from foldwise.core.errors import FoldwiseError, UsageError, did_you_mean, first_few
from foldwise.core.tables import read_table, write_table
from foldwise.core.tables.write import writable_format
from foldwise.predictions.averaging import average_runs, positions_of
from foldwise.predictions.submission import make_submission
from foldwise.store.run_folder import RunFolder, fold_name
from foldwise.store.runs import StoredRun
from foldwise.workflow.blend.members import read_outside_test
from foldwise.workflow.blend.record import Blend, is_blend
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.devices import Slot, make_slots, visible_gpus
from foldwise.workflow.jobs.launch import Job
from foldwise.workflow.jobs.overrides import THROWAWAY, sample_settings
from foldwise.workflow.jobs.project import ProjectSpec
from foldwise.workflow.jobs.queue import run_jobs
from foldwise.workflow.jobs.scratch import private_folder

PathLike = str | os.PathLike[str]

# The options that still mean something once the weights are trained.
_OPTIONS = (
    *("batch_size_test", "num_workers", "pin_memory", "gpu", "mixed_precision", "amp_dtype", "channels_last"),
    *("tf32", "deterministic", "cudnn_benchmark"),
    *("final_weights", "row_limit"),
)
_ONLY_PREDICT = THROWAWAY | {
    **dict.fromkeys(("train_df", "val_df", "prepare", "sample_data", "pop_weights", "rename_weights")),
    **dict.fromkeys(("train", "val", "train_val", "score_test", "syncbn"), False),
    **{"test": True, "pretrained_weights_strict": True, "row_limit": 0, "gpu": 0},
}
_LINES_OF_A_CRASH = 40


def predict(
    run: PathLike,
    test_df: PathLike,
    sample_submission: PathLike | None = None,
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    outside: Mapping[str, PathLike] | None = None,
    jobs: int | None = None,
    gpus: Sequence[int] | None = None,
) -> pd.DataFrame:
    """The submission for `test_df`, written to `out` if given. With no sample, the predictions in the table's order.

    `overrides` are values by key, or flags. `outside` has this table's predictions by a blend's outside members.
    """
    blend, members = load_members(run)
    inputs = {"test_df": test_df, "sample_submission": sample_submission} | dict(outside or {})
    _check_files({name: Path(path) for name, path in inputs.items() if path}, out)
    id_col = str(next(iter(members.values())).options.id_col)
    tables = _read_outside(blend, outside or {})
    values = _values(overrides, members.values())
    sample = os.fspath(sample_submission) if sample_submission else None
    slots = _slots(sum(len(member.runs) for member in members.values()), values.get("gpu", 0), jobs, gpus)
    alone = blend is None and all(len(member.runs) == 1 for member in members.values())

    done = _run(members.values(), test_df, sample, values, slots, alone)
    for name, member in members.items():
        predicted = [job for job in done if job.run in member.runs]
        tables[name] = average_runs(((job.run.fold, job.run.name, job.table) for job in predicted), id_col)
    table = blend.apply(tables) if blend else tables[name]
    if not done[0].is_submission:
        cfg = (blend or member).config()
        vars(cfg).update(values, test_df=os.fspath(test_df), sample_submission=sample, curr_stage="test")
        table = make_submission(cfg, table, sample)
    if not sample and not values.get("row_limit"):
        encoding = values.get("table_encoding", member.options.table_encoding)
        table = _in_order_of(table, test_df, id_col, encoding)
    if out:
        write_table(table, Path(out))
    return table


def predict_runs(
    experiment: Experiment,
    test_df: PathLike,
    overrides: Mapping[str, Any] | None = None,
    slots: Sequence[Slot] | None = None,
) -> list[pd.DataFrame]:
    """Each run's predictions for a table, in the order of `experiment.runs`."""
    _check_files({"test_df": Path(test_df)}, None)
    values = _values(overrides or {}, [experiment])
    slots = slots or _slots(len(experiment.runs), values.get("gpu", 0), None, None)
    return [job.table for job in _run([experiment], test_df, None, values, slots, alone=False)]


def load_members(path: PathLike) -> tuple[Blend | None, dict[str, Experiment]]:
    """A blend and its experiments, or just one experiment."""
    path = Path(path)
    if (path / "sweep.json").is_file():
        raise UsageError(f"{path} is a sweep. Name its best trial's folder, which trials.csv there tells.")
    if not is_blend(path):
        return None, {path.name: Experiment.load(path).require_finished()}
    blend = Blend.load(path)
    if not (members := blend.experiments()):
        raise UsageError(f"All the weight of {path} is on outside files, so it has no run to predict with.")
    return blend, members


def final_checkpoint(run: StoredRun, which: str | None = None) -> Path:
    """The weights that made the run's own predictions, unless `which` asks for "last" or "best"."""
    had_no_best = run.final_result.training.best_epoch is None
    file = run.folder.checkpoint(which or ("last" if had_no_best else run.final_result.final_weights))
    if not file.is_file():
        raise UsageError(f"There is no {file}. Runs keep their weights with save_checkpoint, and sweeps only the best.")
    return file.absolute()


class _Prediction(Job):
    """train.py, as one run saved it, predicting with that run's weights."""

    def __init__(self, experiment: Experiment, run: StoredRun, folder: Path, overrides: Mapping[str, Any]) -> None:
        where = {"output_dir": folder, "fold": run.fold, "seed": run.seed}
        weights = {"pretrained_weights": final_checkpoint(run, overrides.get("final_weights"))}
        super().__init__(ProjectSpec.saved_with(run.folder), {**overrides, **where, **weights}, folder / "console.log")
        self.experiment, self.run, self.files = experiment, run, RunFolder(folder / fold_name(run.fold), run.seed)
        self.table, self.is_submission = pd.DataFrame(), False

    def collect(self, alone: bool, has_writer: bool) -> None:
        """Read what it predicted. A run that is not averaged with others may have made its submission in any way."""
        name, predictions = f"{self.experiment.options.name}, {self.run.name}", self.files.predictions("test")
        if self.status == UsageError.status:
            raise UsageError(f"{name}: {self.message}")
        if self.status:
            raise FoldwiseError("\n".join([f"{name} failed:", *self.output().splitlines()[-_LINES_OF_A_CRASH:]]))
        self.is_submission = alone and self.files.submission.exists() and (has_writer or not predictions.exists())
        if self.is_submission:
            self.table = read_table(self.files.submission, as_text=True)
        elif predictions.exists():
            self.table = self.experiment.read_predictions(predictions)
        else:
            raise UsageError(
                f"{name} gave no predictions. They need id_col, and a post_process_pipeline that returns a table "
                f"with that column. {self.output()}".strip()
            )
        shutil.rmtree(self.files.path)  # raw outputs can be large


def _run(
    experiments: Iterable[Experiment],
    test_df: PathLike,
    sample: str | None,
    values: Mapping[str, Any],
    slots: Sequence[Slot],
    alone: bool,
) -> list[_Prediction]:
    jobs: list[_Prediction] = []
    has_writer, told = False, set()

    def ended(job: Any, _: float | None) -> None:
        job.collect(alone, has_writer)
        for notice in job.notices:
            if notice not in told:
                told.add(notice)
                warn(notice)
        count = sum(other.status == 0 for other in jobs)
        say(f"[{count}/{len(jobs)}] {job.experiment.options.name}, {job.run.name}: {len(job.table):,} rows")

    with private_folder("predict") as temporary:
        for experiment in experiments:
            cfg = experiment.config()
            has_writer = submission_writer(cfg) is not None
            overrides = sample_settings(cfg) | _ONLY_PREDICT | {"test_df": test_df, "sample_submission": sample}
            # A submission of each run's own tells at the first run, and not after the last, that the ids are wrong.
            overrides["create_submission"] = bool(alone and sample) or not has_writer
            if getattr(cfg, "pretrained", None) is True:  # the checkpoint replaces whatever that would fetch
                overrides["pretrained"] = False
            overrides |= {key: value for key, value in values.items() if key in vars(cfg)}
            for run in experiment.runs:
                jobs.append(_Prediction(experiment, run, temporary / str(len(jobs)), overrides))
        run_jobs(jobs, slots, ended=ended)
    return jobs


def _slots(runs: int, first_gpu: int, jobs: int | None, gpus: Sequence[int] | None) -> list[Slot]:
    """No GPU idles: two take four runs two at a time, and share each of five."""
    count = len(set(gpus or visible_gpus()[first_gpu:])) if first_gpu >= 0 else 0
    together = count // math.gcd(count, runs) if count and not jobs else 1
    return make_slots(first_gpu, jobs, gpus, together)


def _values(overrides: Mapping[str, Any] | Sequence[str], experiments: Iterable[Experiment]) -> dict[str, Any]:
    """The overrides as values. A key of the user's own need only be in one member's config."""
    given = dict(overrides if isinstance(overrides, Mapping) else split_flags(overrides))
    if "batch_size" in given:
        given.setdefault("batch_size_test", given.pop("batch_size"))
    current: dict[str, Any] = {}
    for cfg in (experiment.config() for experiment in experiments if given):
        current = _open_keys(cfg) | current
    for key in given.keys() - current.keys():
        if key in OPTIONS:
            raise UsageError(f"--{key} does not apply to predicting. These options do: {', '.join(_OPTIONS)}.")
        raise UsageError(f"Unknown flag --{key}.{did_you_mean(key, current)}")
    if isinstance(overrides, Mapping):
        return given
    return {key: parse_value(key, text, current[key]) for key, text in given.items()}


def _open_keys(cfg: Config) -> dict[str, Any]:
    return {key: value for key, value in vars(cfg).items() if key in _OPTIONS or key not in {*OPTIONS, *RUN_VALUES}}


def _check_files(inputs: Mapping[str, Path], out: PathLike | None) -> None:
    for name, path in inputs.items():
        if not path.exists():
            raise UsageError(f"{name} is {path}, which does not exist.")
        if out and os.path.exists(out) and path.samefile(out):
            raise UsageError(f"-o would overwrite {path}, which is {name}.")
    if out:
        writable_format(Path(out))
        folder = next(folder for folder in Path(out).absolute().parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"Cannot write {out} in {folder}.")


def _read_outside(blend: Blend | None, files: Mapping[str, PathLike]) -> dict[str, pd.DataFrame]:
    wanted = blend.outside if blend else []
    if unknown := [name for name in files if name not in wanted]:
        raise UsageError(f"{unknown[0]} is no outside member here. There are: {', '.join(wanted) or 'none'}.")
    if missing := [name for name in wanted if name not in files]:
        raise UsageError(
            f"The blend gives weight to {missing[0]}, which is no foldwise run. "
            f"Give its predictions for this table with --outside {missing[0]}=FILE."
        )
    if blend is None:
        return {}
    return {
        name: read_outside_test(Path(files[name]), blend.members[name]["columns"], blend.config()) for name in wanted
    }


def _in_order_of(table: pd.DataFrame, test_df: PathLike, id_col: str, encoding: str | None) -> pd.DataFrame:
    """A dataset may sort its rows, by length say. Ids that the postprocess made keep their order."""
    test = read_table(Path(test_df), id_col, encoding=encoding)
    if id_col not in test or id_col not in table:
        return table
    ids = test[id_col].drop_duplicates()
    positions = positions_of(table[id_col], ids)
    if (positions < 0).any():
        return table
    if len(left_out := ids[~np.isin(np.arange(len(ids)), positions)]):
        warn(f"These ids of {test_df} got no prediction: {first_few(left_out)}.")
    return table.iloc[np.argsort(positions, kind="stable")].reset_index(drop=True)
