"""Cross-validation: train folds x seeds as jobs, then sum them up."""

import copy
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from foldwise.config.loading import derive_accumulation
from foldwise.config.options import OPTIONS, Config
from foldwise.config.prepare import prepare_data
from foldwise.core.console import say, warn
from foldwise.core.errors import FoldwiseError, Stopped, UsageError, first_few
from foldwise.predictions.truth import Truth
from foldwise.store.log_reader import read_tail
from foldwise.store.plan import Found, Wanted, is_current
from foldwise.store.run_folder import RunFolder, fold_name
from foldwise.store.runs import runs_in
from foldwise.workflow.compare.gaps import store_scores
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.devices import make_slots
from foldwise.workflow.jobs.launch import Job, run_jobs
from foldwise.workflow.jobs.project import ProjectSpec, frozen
from foldwise.workflow.summary import write_summary

_SECONDS_BETWEEN_LINES = 300  # where there is no bar


@dataclass
class CrossValidation:
    summary: dict[str, Any]  # cv.json; empty if no fold has finished
    passed_over: list[str]  # the runs that another process holds
    failure: FoldwiseError | None  # why runs are missing, if it is for a crash or a stop


def cross_validate(
    cfg: Config,
    folds: Sequence[int] | None = None,
    seeds: Sequence[int] | None = None,
    *,
    jobs: int | None = None,
    gpus: Sequence[int] | None = None,
    gpus_per_job: int = 1,
    retries: int = 2,
    pause: float = 10.0,
) -> CrossValidation:
    """Train what is missing of `folds` (all) x `seeds` (the config's, or 0), and write the summary's files.

    `cfg` comes from `load_config`. Jobs load it anew, so give changes as its overrides, not by setting attributes.
    """
    if retries < 0 or not 0 <= pause < float("inf"):
        raise UsageError("--retries and --pause cannot be negative.")
    seeds = _chosen(cfg, "seed", seeds) or [max(cfg.seed, 0)]
    if min(seeds) < 0:
        raise UsageError("cv needs fixed seeds, from 0 on, to know its runs again.")
    folds = _chosen(cfg, "fold", folds)
    slots, path = make_slots(cfg.gpu, jobs, gpus, gpus_per_job), Path(str(cfg.output_dir))
    with frozen(cfg) as source:
        cfg = source.load()
        cfg.world_size = gpus_per_job
        derive_accumulation(cfg)
        prepare_data(cfg)
        folds = _existing_folds(cfg, folds)
        queue = [_RunJob(source, cfg, fold, seed) for seed in seeds for fold in folds]
        with _Progress(queue) as progress:
            try:
                for _ in range(2):  # a run that was held at its turn may have been dropped by now
                    if not any(job.status in (UsageError.status, Stopped.status) for job in queue):
                        run_jobs(
                            [job for job in queue if job.owed], slots, retries, pause, progress.ended, progress.tick
                        )
            finally:
                for job in queue:
                    job.release()

        for job in queue:
            if job.status == UsageError.status:
                raise UsageError(f"{job.name}: {job.message}")
        identity, summary = _identity(queue, path), {}
        if identity:
            summary = write_summary(path, identity, source, [(job.fold, job.files.seed) for job in queue])
            with suppress(UsageError):  # another machine may be writing the OOF anew
                store_scores(Experiment.load(path, identity))
    return CrossValidation(summary, [job.name for job in queue if job.held], _failure(queue))


def _chosen(cfg: Config, key: str, listed: Sequence[int] | None) -> list[int]:
    """What --folds lists, or what --fold names; and so for seeds."""
    single = cfg.config_overrides.get(key)
    if listed is None:
        return [] if single is None else [single]
    if single is not None or not listed:
        raise UsageError(f"Give --{key}s a list such as 0,1, and leave out --{key}.")
    return list(dict.fromkeys(OPTIONS[key].check(number) for number in listed))


def _existing_folds(cfg: Config, folds: list[int]) -> list[int]:
    if folds and not (cfg.train_df or cfg.val_df):
        return folds  # a stream, which splits itself
    known = Truth(cfg).folds
    if not known:
        raise UsageError("The table has no fold to validate on. Make folds with `foldwise folds`.")
    if unknown := [fold for fold in folds if fold not in (*known, -1)]:
        raise UsageError(f"There is no fold {first_few(unknown)} to validate on. The folds are {first_few(known, 12)}.")
    return folds or known


class _RunJob(Job):
    """The job of one fold and seed. It passes if the run has finished, or if another process holds it."""

    def __init__(self, source: ProjectSpec, cfg: Config, fold: int, seed: int) -> None:
        path = Path(str(cfg.output_dir))
        super().__init__(source, {"fold": fold, "seed": seed}, path / "logs" / f"fold{fold}_seed{seed}.log")
        self.cfg, self.fold = copy.copy(cfg), fold
        self.cfg.fold = fold
        self.files, self.name = RunFolder(path / fold_name(fold), seed), f"fold{fold} seed {seed}"
        self.held = self.skipped = False
        self._id_before = self._run_id()
        # train.py locks its run only after its imports. This lock keeps two commands from both starting it meanwhile.
        self._turn = FileLock(self.files.path / f".turn_seed{seed}", thread_local=False)

    def _run_id(self) -> str | None:
        manifest = self.files.read_manifest()
        return manifest.id if manifest else None

    @property
    def owed(self) -> bool:
        return self.held or not (self.attempts or self.skipped)

    def wanted(self) -> bool:
        started_anew = self._run_id() != self._id_before
        if self.cfg.resume == "never" and started_anew:  # by an attempt that crashed, or on another machine
            self.cfg.resume = self.overrides["resume"] = "auto"
        self.held = False
        # With a bucket, only train.py can tell whether the upload is whole.
        if self.cfg.resume != "never" and not self.cfg.s3_bucket_name and self.cfg.train and self.is_up_to_date():
            self.skipped = True
            say(f"{self.name} has finished already.")
            return False
        try:
            self.files.path.mkdir(parents=True, exist_ok=True)
            self._turn.acquire(timeout=0)
            lock = self.files.try_lock()
        except Timeout:
            lock = None
        except OSError as error:
            raise UsageError(f"Cannot write in output_dir {self.cfg.output_dir}: {error.strerror}.") from None
        if lock is None:
            self.held = True
            self.release()
            return False
        lock.release()
        say(f"{self.name} starts. Its console is {self.log}.")
        return True

    def poll(self) -> int | None:
        if super().poll() == UsageError.status and self.found_run_busy:
            self.status, self.held = 0, True
        return self.status

    def release(self) -> None:
        self._turn.release(force=True)

    def is_up_to_date(self) -> bool:
        """Whether it has finished with just these settings. In any doubt, train.py is asked."""
        if not self.files.finished:
            return False
        wanted = Wanted.of(self.cfg)
        return is_current(wanted, Found.on_disk(self.files, wanted))

    @property
    def done(self) -> bool:
        return self.skipped or (self.status == 0 and not self.held)

    def share_done(self) -> float:
        """From 0 to 1, by the last lines of the run's log."""
        if not self.running:
            return float(self.done)
        for line in reversed(read_tail(self.files.log)):
            if self.cfg.max_steps:
                return min(1, line["step"] / self.cfg.max_steps)
            if self.cfg.epochs and isinstance(line.get("epoch"), int | float):
                return min(1, line["epoch"] / self.cfg.epochs)
        return 0.0


class _Progress:
    """One bar for all runs, and a line for each that ends."""

    def __init__(self, queue: list[_RunJob]) -> None:
        self._queue, self._told = queue, set[str]()
        self._looked_at = self._spoke_at = time.monotonic()
        layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
        self._bar = tqdm(total=len(queue), bar_format=layout, disable=not sys.stderr.isatty(), leave=False)

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def _count(self) -> str:
        return f"{sum(job.done for job in self._queue)}/{len(self._queue)}"

    def tick(self) -> None:
        if (now := time.monotonic()) - self._looked_at < 1:
            return
        self._looked_at, done = now, sum(job.share_done() for job in self._queue)
        words = f"{self._count()} runs done, {sum(job.running for job in self._queue)} running"
        if not self._bar.disable:
            self._bar.n, self._bar.initial = done, sum(job.skipped for job in self._queue)
            self._bar.set_description_str(words)
        elif now - self._spoke_at > _SECONDS_BETWEEN_LINES:
            self._spoke_at = now
            say(f"{done / len(self._queue):.0%}: {words}.")

    def ended(self, job: Any, again_in: float | None) -> None:
        if again_in is None:
            job.release()
        for notice in job.notices:
            if notice not in self._told:
                self._told.add(notice)
                warn(f"{job.name}: {notice}")
        if job.done:
            result = job.files.read_result()
            score = "" if result.score is None else f": {job.cfg.metric or 'score'} {result.score:.5g}"
            say(f"[{self._count()}] {job.name} finished{score}{' (in-sample)' if result.in_sample else ''}.")
        elif again_in is not None:
            warn(f"{job.name} failed, and is tried again in {again_in:g} s: {job.message}")
        elif job.crashed:
            warn(f"{job.name} failed, and is given up: {job.message}")


def _identity(queue: list[_RunJob], path: Path) -> str | None:
    """That of the runs which this command stands for. None while no fold has one, whatever else the folder holds."""
    ours = [job.files for job in queue if job.fold >= 0 and (job.done or job.is_up_to_date())]
    runs = [run for run in runs_in(path) if run.result and run.folder in ours]
    return max(runs, key=lambda run: run.manifest.started).identity if runs else None


def _failure(queue: list[_RunJob]) -> FoldwiseError | None:
    failed = sorted((job for job in queue if job.status), key=lambda job: job.status in (3, 4))
    try:
        for job in failed:
            job.check()
    except FoldwiseError as error:
        error.args = (f"{first_few(job.name for job in failed)} did not finish. {error}",)
        return error
    return None
