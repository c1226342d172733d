"""A dry run of every stage on a few batches, the average of two such runs, and an audit of the tables."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldwise.config.loading import derive_accumulation
from foldwise.config.options import Config
from foldwise.core.errors import FoldwiseError, UsageError
from foldwise.store.prepare import prepare_data
from foldwise.store.run_folder import RunFolder, fold_name
from foldwise.store.runs import runs_in
from foldwise.workflow.check.audit import audit_tables
from foldwise.workflow.check.averaging import Averaging
from foldwise.workflow.check.dry_run import dry_run_overrides, second_run_overrides
from foldwise.workflow.check.findings import Finding
from foldwise.workflow.check.stages import describe_stages, run_findings
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.devices import Slot, make_slots
from foldwise.workflow.jobs.launch import Job
from foldwise.workflow.jobs.overrides import fold_to_try
from foldwise.workflow.jobs.project import ProjectSpec, require_train_script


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
    require_train_script(cfg)
    if (rows is not None and rows < 1) or ranks < 1:
        raise UsageError("--rows and --ranks must be at least 1.")
    (slot,) = make_slots(cfg.gpu, jobs=1, gpus_per_job=ranks)
    cfg = Config(**vars(cfg) | {"world_size": ranks})
    derive_accumulation(cfg)
    prepare_data(cfg)
    cfg.fold = fold_to_try(cfg)
    findings = audit_tables(cfg)

    stages = {}
    with tempfile.TemporaryDirectory(prefix="foldwise-check-") as temporary:
        folder = Path(temporary)
        overrides = dry_run_overrides(cfg, rows, folder)
        job = _run(cfg, overrides, slot)
        crashed = False
        if job.status == 0:
            run = RunFolder(folder / fold_name(cfg.fold), overrides["seed"])
            stages = describe_stages(cfg, run)
            findings += run_findings(run)
            stages["two runs"] = "skipped: there are no predictions by id"
            if run.predictions("val").exists() or run.predictions("test").exists():
                job = _run(cfg, second_run_overrides(overrides), slot)
                stages["two runs"] = "the second one failed"
            if job.status == 0 and len(RunFolder.all_in(run.path)) > 1:
                averaging = _average(cfg, overrides, folder)
                stages["two runs"] = averaging.in_words
                findings += averaging.findings
                crashed = averaging.crashed
    findings = list(dict.fromkeys(findings))
    return Checked(stages, findings, _status(job, findings, crashed), job.message, time.monotonic() - began)


def _project(cfg: Config, overrides: dict[str, Any]) -> ProjectSpec:
    return ProjectSpec(cfg.project_dir, str(cfg.config_file), cfg.config_overrides | overrides)


def _run(cfg: Config, overrides: dict[str, Any], slot: Slot) -> Job:
    job = Job(_project(cfg, overrides))
    job.start(slot)
    job.wait()
    return job


def _average(cfg: Config, overrides: dict[str, Any], folder: Path) -> Averaging:
    averaging = Averaging(Experiment(folder, runs_in(folder), left_out=[], live_project=_project(cfg, overrides)))
    averaging.try_all()
    return averaging


def _status(job: Job, findings: list[Finding], crashed: bool) -> int:
    if job.status == UsageError.status:
        return UsageError.status
    if job.status or crashed:
        return FoldwiseError.status
    if any(finding.level == "error" for finding in findings):
        return UsageError.status
    return 0
