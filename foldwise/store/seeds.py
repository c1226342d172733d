"""Which seed a command means, and the lock on that seed's run."""

import secrets
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock

from foldwise.config.options import Config
from foldwise.core.console import say
from foldwise.core.errors import RunBusy, UsageError, first_few
from foldwise.store import plan
from foldwise.store.plan import Found, Wanted
from foldwise.store.records import Manifest
from foldwise.store.run_folder import RunFolder, fold_folder, seed_of

_SECONDS_FOR_A_KILLED_RUN = 1  # its loader workers hold the lock for a moment longer
_DRAWN_SEEDS = 1_000_000


def lock_a_seed(cfg: Config, wanted: Wanted, in_bucket: list[Found]) -> tuple[RunFolder, BaseFileLock]:
    """The config's seed. With none: that of a run which this command repeats, or else a new one."""
    if wanted.resume_from and not wanted.resume_from_exists and not fold_folder(cfg).exists():
        raise UsageError(f"resume_from is {wanted.resume_from}, which does not exist.")
    try:
        if cfg.seed >= 0:
            return _lock_fixed_seed(RunFolder(fold_folder(cfg), cfg.seed))
        return _lock_first_free(fold_folder(cfg), _seeds_to_go_on_with(cfg, wanted, in_bucket))
    except OSError as error:
        raise UsageError(f"Cannot write in output_dir {cfg.output_dir}: {error.strerror}.") from None


def _lock_fixed_seed(run: RunFolder) -> tuple[RunFolder, BaseFileLock]:
    lock = run.try_lock(wait=_SECONDS_FOR_A_KILLED_RUN)
    if lock is None:
        raise RunBusy(f"Another process is running seed {run.seed} in {run.path}. Wait, or use another seed.")
    return run, lock


def _lock_first_free(folder: Path, seeds: list[int]) -> tuple[RunFolder, BaseFileLock]:
    for seed in seeds:
        run = RunFolder(folder, seed)
        lock = run.try_lock(wait=_SECONDS_FOR_A_KILLED_RUN)
        if lock:
            return run, lock
    while True:
        run = RunFolder(folder, secrets.randbelow(_DRAWN_SEEDS))
        if run.entries():
            continue
        lock = run.try_lock()
        if lock:
            return run, lock


def _seeds_to_go_on_with(cfg: Config, wanted: Wanted, in_bucket: list[Found]) -> list[int]:
    """The best match first."""
    if not wanted.train:
        seeds = _seeds_to_predict_with(wanted, _runs_by_likeness(cfg, wanted, in_bucket))
    elif wanted.resume != "never":
        seeds = _seeds_to_finish(cfg, wanted, in_bucket)
    else:
        seeds = []
    for name in Path(wanted.resume_from or "").parts[-2:]:  # a checkpoint, or a state in a resume folder
        seed = seed_of(name)
        if seed is not None:
            seeds.append(seed)
    return seeds


def _runs_by_likeness(cfg: Config, wanted: Wanted, in_bucket: list[Found]) -> list[tuple[Found, Manifest]]:
    """Those with the wanted settings first, and among equals the newest. The disk's copy counts before the bucket's."""
    runs = [Found.on_disk(run, wanted) for run in RunFolder.all_in(fold_folder(cfg))]
    on_disk = {found.folder.seed for found in runs if found.manifest}
    for found in in_bucket:
        if found.folder.seed not in on_disk:
            own_pretrained = found.folder.own_file(wanted.pretrained)
            runs.append(replace(found, own_pretrained=own_pretrained).in_todays_terms(wanted))

    def likeness(run: tuple[Found, Manifest]) -> tuple[bool, float]:
        _, manifest = run
        return not plan.changes_to_training(wanted, manifest), manifest.started

    return sorted([(found, found.manifest) for found in runs if found.manifest], key=likeness, reverse=True)


def _seeds_to_predict_with(wanted: Wanted, runs: list[tuple[Found, Manifest]]) -> list[int]:
    trained = [manifest.seed for found, manifest in runs if plan.has_weights_for(wanted, found)]
    return trained or [manifest.seed for found, manifest in runs if plan.is_still_fine_tuning(wanted, found)]


def _seeds_to_finish(cfg: Config, wanted: Wanted, in_bucket: list[Found]) -> list[int]:
    """Of the runs with drawn seeds: those to resume, those to upload, and the newest if it is to predict again."""
    unfinished, finished = [], []
    for found, manifest in _runs_by_likeness(cfg, wanted, in_bucket):
        if not manifest.seed_drawn or manifest.inference_only:
            continue
        if not found.finished:
            unfinished.append(manifest)
        elif not plan.changes_to_training(wanted, manifest):
            finished.append(manifest)

    seeds = [manifest.seed for manifest in unfinished if _would_resume(wanted, manifest)]
    if cfg.s3_bucket_name:
        uploaded = {found.folder.seed for found in in_bucket if found.finished}
        ours = [manifest.seed for manifest in finished if manifest.bucket == cfg.s3_bucket_name]
        seeds += [seed for seed in ours if seed not in uploaded]
    if finished and plan.changes_to_predictions(wanted, finished[0]):
        seeds.append(finished[0].seed)

    if unfinished and not seeds:
        seed = unfinished[0].seed
        changes = first_few(plan.changes_to_training(wanted, unfinished[0]).values())
        say(
            f"Seed {seed} is unfinished, and stays as it is: {changes}. "
            f"To go on with it, give --seed {seed} --resume always."
        )
    return seeds


def _would_resume(wanted: Wanted, manifest: Manifest) -> bool:
    if wanted.resume == "always" or not plan.changes_to_training(wanted, manifest):
        return True
    return plan.needs_other_accumulation(wanted, manifest)
