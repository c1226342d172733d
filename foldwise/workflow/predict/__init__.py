"""Predict another test table with finished runs or a blend, each run through the source that it saved."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.flags import parse_value, split_flags
from foldwise.config.options import OPTIONS, RUN_VALUES, Config
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.tables import writable_format, write_table
from foldwise.predictions.keys import has_key, ids_of, positions_of
from foldwise.predictions.splits import read_config_table
from foldwise.predictions.submission import make_submission
from foldwise.predictions.table import Predictions
from foldwise.predictions.table.combinable import missing_text_explained
from foldwise.store.sweep_record import SWEEP_FILE
from foldwise.workflow.blend.columns import read_outside_test
from foldwise.workflow.blend.record import Blend
from foldwise.workflow.experiments import Experiment, is_blend
from foldwise.workflow.overwriting import checked_output
from foldwise.workflow.predict.runs import Request, predict_runs
from foldwise.workflow.predict.scored import require_as_scored
from foldwise.workflow.readers import PathLike, paths_in

# The options that still mean something once the weights are trained.
_OPTIONS_THAT_APPLY = (
    "batch_size_test",
    "num_workers",
    "pin_memory",
    "gpu",
    "mixed_precision",
    "amp_dtype",
    "channels_last",
    "tf32",
    "deterministic",
    "cudnn_benchmark",
    "final_weights",
    "row_limit",
    "positive_class",
    "submission_rows",
)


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
    table_encoding: str | None = None,
) -> pd.DataFrame:
    """The submission for `test_df`, written to `out` if given. With no sample, the predictions in the table's order.

    `overrides` are values by key, or flags. `outside` has this table's predictions by a blend's outside members.
    `table_encoding` is that of the user's tables that are not UTF-8.
    """
    are_flags = not isinstance(overrides, Mapping)
    given = _by_key(overrides)
    table_encoding = given.pop("table_encoding", table_encoding)
    blend, members = load_members(run, table_encoding)
    experiments = list(members.values())
    outside = outside or {}
    tables = {"test_df": test_df, "sample_submission": sample_submission, **outside}
    _require_files(tables)
    values = _override_values(given, are_flags, experiments, blend)
    if out:
        folders = [experiment.path for experiment in experiments]
        out = checked_output(out, inputs=[*tables.items(), *paths_in(values)], experiments=folders)
        writable_format(out)
    by_member = _read_outside_members(blend, outside)
    sample = None
    if sample_submission:
        sample = os.fspath(sample_submission)
    is_single_run = blend is None and len(experiments[0].runs) == 1
    request = Request(os.fspath(test_df), sample, values, is_single_run, jobs, gpus, blend)

    predicted = predict_runs(experiments, request)
    table = predicted.own_submission
    if table is None:
        for name, experiment in members.items():
            by_member[name] = experiment.average_runs(predicted.by_run).named(name)
        table = _submission(blend, experiments[0], by_member, request)
    if not sample and not values.get("row_limit"):
        table = _in_order_of(table, request.test_df, experiments[0].options)
    if out:
        write_table(table, Path(out))
    return table


def load_members(path: PathLike, table_encoding: str | None = None) -> tuple[Blend | None, dict[str, Experiment]]:
    """A blend and its experiments, or just one experiment, as they were scored."""
    path = Path(path)
    if (path / SWEEP_FILE).is_file():
        raise UsageError(f"{path} is a sweep. Name its best trial's folder, which trials.csv there tells.")
    if not is_blend(path):
        return None, {path.name: require_as_scored(Experiment.load(path, table_encoding=table_encoding))}
    blend = Blend.load(path, table_encoding=table_encoding)
    members = blend.experiments()
    if not members:
        raise UsageError(f"All the weight of {path} is on outside files, so it has no run to predict with.")
    return blend, members


def _require_files(tables: Mapping[str, PathLike | None]) -> None:
    for name, path in tables.items():
        if path and not os.path.exists(path):
            raise UsageError(f"{name} is {path}, which does not exist.")


def _read_outside_members(blend: Blend | None, files: Mapping[str, PathLike]) -> dict[str, Predictions]:
    wanted = []
    if blend:
        wanted = blend.outside
    for name in files:
        if name not in wanted:
            raise UsageError(f"{name} is no outside member here. There are: {', '.join(wanted) or 'none'}.")
    for name in wanted:
        if name not in files:
            raise UsageError(
                f"The blend gives weight to {name}, which is no foldwise run. "
                f"Give its predictions for this table with --outside {name}=FILE."
            )
    if not blend or not wanted:
        return {}
    cfg = blend.config()
    members = {}
    for name in wanted:
        members[name] = read_outside_test(Path(files[name]), blend.members[name].columns, blend.roles, cfg).named(name)
    return members


def _by_key(overrides: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    if not isinstance(overrides, Mapping):
        overrides = split_flags(overrides)
    given = dict(overrides)
    if "batch_size" in given:
        given.setdefault("batch_size_test", given.pop("batch_size"))
    return given


def _override_values(
    given: dict[str, Any], are_flags: bool, experiments: list[Experiment], blend: Blend | None
) -> dict[str, Any]:
    """The overrides as values. A key of the user's own need only be in one member's config."""
    if not given:
        return {}
    current: dict[str, Any] = {}
    if blend:
        current |= blend.tuned
    for experiment in experiments:
        for key, value in vars(experiment.config()).items():
            is_own_key = key not in OPTIONS and key not in RUN_VALUES
            if is_own_key or key in _OPTIONS_THAT_APPLY:
                current.setdefault(key, value)
    for key in given:
        if key in current:
            continue
        if key in OPTIONS:
            applying = ", ".join(_OPTIONS_THAT_APPLY)
            raise UsageError(f"--{key} does not apply to predicting. These options do: {applying}.")
        raise UsageError(f"Unknown flag --{key}.{did_you_mean(key, current)}")
    if not are_flags:
        return given
    return {key: parse_value(key, text, current[key]) for key, text in given.items()}


def _submission(
    blend: Blend | None, first: Experiment, by_member: Mapping[str, Predictions], request: Request
) -> pd.DataFrame:
    cfg = (blend or first).config(stage="test")
    vars(cfg).update(request.overrides, test_df=request.test_df, sample_submission=request.sample)
    if blend:
        predictions = blend.combine(by_member, cfg)
    else:
        (predictions,) = by_member.values()
    with missing_text_explained(predictions, cfg):
        return make_submission(cfg, predictions, request.sample)


def _in_order_of(table: pd.DataFrame, test_df: str, cfg: Config) -> pd.DataFrame:
    """A dataset may sort its rows, by length say. Ids that the postprocess made keep their order."""
    test = read_config_table(cfg, test_df)
    if not has_key(test, cfg.id_col) or not has_key(table, cfg.id_col):
        return table
    ids = ids_of(test, cfg.id_col).drop_duplicates()
    positions = positions_of(ids_of(table, cfg.id_col), ids)
    if (positions < 0).any():
        return table
    left_out = ids[np.bincount(positions, minlength=len(ids)) == 0]
    if len(left_out) and cfg.submission_rows != "free":
        warn(f"These ids of {test_df} got no prediction: {first_few(left_out)}.")
    return table.iloc[np.argsort(positions, kind="stable")].reset_index(drop=True)
