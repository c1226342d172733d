"""A dry run of every stage on a few batches, and an audit of the tables."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldwise.config.loading import derive_accumulation
from foldwise.config.options import Config
from foldwise.config.prepare import prepare_data
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables import read_table, write_table
from foldwise.predictions.splits import read_sample, read_tables
from foldwise.predictions.truth import Truth
from foldwise.store.log_keys import FINAL
from foldwise.store.log_reader import read_log
from foldwise.store.run_folder import RunFolder, fold_name
from foldwise.store.sources import read_source, scoring_sources, submission_sources
from foldwise.workflow.check.audit import Finding, audit_tables
from foldwise.workflow.jobs.devices import make_slots
from foldwise.workflow.jobs.launch import Job
from foldwise.workflow.jobs.overrides import THROWAWAY
from foldwise.workflow.jobs.project import ProjectSpec

_FEWEST_ROWS = 32


@dataclass
class Checked:
    stages: dict[str, str]  # what each stage did, in words; empty if the dry run failed
    findings: list[Finding]
    status: int  # 0; 2 for a mistake in the config or the tables; 1 for a crash
    failure: str  # why the dry run failed
    seconds: float


def check(cfg: Config, rows: int | None = None, ranks: int = 1) -> Checked:
    """Run train.py on `rows` rows of each table or stream, in a temporary folder. Its errors go to the console."""
    began = time.monotonic()
    if not (cfg.project_dir / "train.py").is_file():
        raise UsageError(f"There is no train.py in {cfg.project_dir}. Run this in a competition folder.")
    if (rows is not None and rows < 1) or ranks < 1:
        raise UsageError("--rows and --ranks must be at least 1.")
    slot = make_slots(cfg.gpu, 1, None, ranks)[0]
    cfg = Config(**vars(cfg) | {"world_size": ranks})
    derive_accumulation(cfg)
    prepare_data(cfg)
    cfg.fold = fold_to_try(cfg)
    findings = audit_tables(cfg)

    with tempfile.TemporaryDirectory(prefix="foldwise-check-") as folder:
        overrides: dict[str, Any] = THROWAWAY | _shortened(cfg, rows) | {"output_dir": folder, "fold": cfg.fold}
        overrides |= {"seed": max(cfg.seed, 0)} | _sample_for_own_writer(cfg, overrides["row_limit"], Path(folder))
        job = Job(ProjectSpec(cfg.project_dir, str(cfg.config_file), cfg.config_overrides), overrides).start(slot)
        stages = {}
        if job.wait() == 0:
            run = RunFolder(Path(folder) / fold_name(cfg.fold), overrides["seed"])
            stages = dict(_stages(cfg, run))
            findings += _doubts(cfg, run)
    mistaken = job.status == UsageError.status or any(finding.level == "error" for finding in findings)
    status = 1 if job.status not in (0, UsageError.status) else UsageError.status * mistaken
    return Checked(stages, findings, status, job.message, time.monotonic() - began)


def fold_to_try(cfg: Config) -> int | None:
    """The config's fold. If it names none and has no other rows to validate on, the table's first."""
    by_fold = any(isinstance(paths, list) for paths in (cfg.train_df, cfg.val_df, cfg.pretrained_weights))
    if cfg.fold is not None or (cfg.val_df and not by_fold):
        return cfg.fold
    try:
        return next(iter(Truth(cfg).folds), None)
    except UsageError:  # no table or no folds: the audit and the run tell whether that is a mistake
        return None


def _shortened(cfg: Config, rows: int | None) -> dict[str, Any]:
    """One epoch of the few rows, an evaluation, and one step more to see training go on after it."""
    accumulation = min(cfg.grad_accumulation, 2)
    step = cfg.batch_size * accumulation * cfg.world_size
    rows = rows or step * max(2, math.ceil(_FEWEST_ROWS / step))
    epoch = math.ceil(rows / step)
    every_time = dict.fromkeys(("eval_train_epochs", "calc_metric_epochs", "log_steps"), 1)
    return every_time | {
        "row_limit": rows,
        "grad_accumulation": accumulation,
        "max_steps": epoch + 1,
        "eval_steps": epoch,
        "adv_start_epoch": 0,
    }


def _sample_for_own_writer(cfg: Config, rows: int, folder: Path) -> dict[str, str]:
    """A `create_submission` reads the sample itself, so it gets one with just the rows that are predicted."""
    sources = scoring_sources(cfg) | submission_sources(cfg)
    writes_itself = any("def create_submission" in read_source(file) for file in sources)
    if not (writes_itself and cfg.create_submission and cfg.test_df and cfg.sample_submission):
        return {}
    only_test = {"train": False, "val": False, "train_val": False, "row_limit": rows}
    test: Any = read_tables(Config(**vars(cfg) | only_test)).test
    sample = read_sample(cfg, cfg.sample_submission)
    id_col = cfg.id_col if cfg.id_col in sample else sample.columns[0]
    if id_col not in test or not (predicted := sample[id_col].isin(test[id_col].astype(str))).any():
        return {}
    write_table(sample[predicted], file := folder / "sample_submission.csv")
    return {"sample_submission": str(file)}


def _stages(cfg: Config, run: RunFolder) -> Iterator[tuple[str, str]]:
    result, log = run.read_result(), list(read_log(run.log))
    assert result

    def figures(prefix: str) -> list[str]:
        return list(dict.fromkeys(key.removeprefix(prefix) for line in log for key in line if key.startswith(prefix)))

    def evaluated(stage: str, names: Sequence[str]) -> str:
        parts = [f"gave {first_few(names)}"] if names else []
        if run.predictions(stage).exists():
            parts.append(f"predicted {_shape(run.predictions(stage))}")
        return "; ".join(parts) or "ran"

    steps = result.training.steps + result.training.skipped_steps
    trained = f"{steps} steps{f' for fold {cfg.fold}' * (cfg.fold is not None)}{', with AWP' * cfg.awp}"
    yield "training", trained if cfg.train else "skipped: train is off"
    if cfg.train_val:
        names = figures(f"{cfg.pre_train_val}_")
        yield "train_val", evaluated("train_val", names) if names else "skipped: no epoch ended"
    validated = figures(FINAL) or run.outputs("val").exists()
    why_not = "there is no fold and no val_df" if cfg.val else "val is off"
    yield "validation", evaluated("val", figures(FINAL)) if validated else f"skipped: {why_not}"
    why_not = "test is off" if cfg.test_df else "there is no test_df"
    yield "test", evaluated("test", list(result.test)) if cfg.test else f"skipped: {why_not}"
    if run.submission.exists():
        yield "submission", f"wrote {_shape(run.submission)}"
    elif cfg.create_submission and cfg.test:
        yield "submission", "create_submission ran"
    else:
        yield "submission", f"skipped: {'it is off' if cfg.sample_submission else 'there is no sample_submission'}"


def _shape(file: Path) -> str:
    table = read_table(file, as_text=True)
    return f"{len(table)} rows of {first_few(table.columns, 4)}"


def _doubts(cfg: Config, run: RunFolder) -> Iterator[Finding]:
    """What a run survives, and hours of training should not begin with."""
    result = run.read_result()
    assert result
    skipped = [line for line in read_log(run.log) if line.get("skipped")]
    if bad := [line["step"] for line in skipped if line.get("loss") is None]:
        yield Finding("error", f"The loss is NaN or infinite in the steps {first_few(bad)}.")
    elif skipped and not result.training.steps:
        yield Finding("warning", "No step had a finite gradient. Only fp16, in its first few steps, is excused.")
    if unscored := [name for name, value in result.metrics.items() if value is None]:
        yield Finding("warning", f"These figures are NaN, perhaps for lack of rows (--rows): {first_few(unscored)}.")
