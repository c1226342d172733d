"""Carry a plan out on disk: move aside what it replaces, and write what the run starts with."""

import importlib.metadata
import platform
import shutil
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from foldwise import __version__
from foldwise.config.options import Config
from foldwise.core.console import notify, say, warn
from foldwise.core.files import write_json
from foldwise.core.secrets import masked
from foldwise.store.describe import describe, describe_config
from foldwise.store.plan import Action, Found, Plan, Wanted, make_plan
from foldwise.store.records import Manifest
from foldwise.store.run_folder import RunFolder
from foldwise.store.sources import copy_sources

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pandas", "scikit-learn", "scipy", "opencv-python-headless")
_LIBRARIES_IF_IMPORTED = ("transformers", "tokenizers", "albumentations", "h5py", "anndata", "webdataset", "torchaudio")


@dataclass(frozen=True)
class Start:
    """A plan whose folder is ready for it."""

    folder: RunFolder
    plan: Plan
    manifest: Manifest
    moved_to: Path | None = None  # where the earlier files went

    def undo(self) -> None:
        """Take back a start that came to nothing, so that a typo does not leave a good run moved aside."""
        for entry in self.folder.entries():
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if self.moved_to:
            for entry in reversed(RunFolder(self.moved_to, self.folder.seed).entries()):
                entry.rename(self.folder.path / entry.name)
            self.moved_to.rmdir()
            say("The earlier files are back in their place.")


def start_run(cfg: Config, wanted: Wanted, folder: RunFolder) -> Start:
    """Plan, tell the user, and make room. The caller holds the run's lock."""
    found = Found.on_disk(folder, wanted)
    folder.read_result()  # refuses a newer format
    plan = make_plan(wanted, found)
    for warning in plan.warnings:
        warn(warning)

    fresh = _new_manifest(cfg, wanted, folder)
    old = found.manifest
    if plan.replaces or old is None:
        return _replace_run(folder, plan, fresh)
    if plan.action is Action.NOTHING:
        return Start(folder, plan, old)
    if plan.action is Action.PREDICT:
        return _predict_again(wanted, folder, plan, old, fresh)
    resumed = replace(
        fresh,
        id=old.id,
        started=old.started,
        seed_drawn=old.seed_drawn,
        resume_from=old.resume_from,
        start_from=old.start_from,
    )
    return Start(folder, plan, resumed)


def write_settings(cfg: Config, folder: RunFolder, manifest: Manifest) -> Manifest:
    """Write the manifest, with the overrides and the libraries' versions added, and then the config and the source."""
    overrides = dict(cfg.config_overrides)
    if cfg.label_range:  # a bundle cannot read it from the training table
        overrides["label_range"] = cfg.label_range
    manifest = replace(manifest, overrides=masked(describe(overrides)), versions=_versions())
    folder.write_manifest(manifest)
    write_json(folder.config, describe_config(cfg))
    copy_sources(cfg, folder.source)
    return manifest


def _replace_run(folder: RunFolder, plan: Plan, manifest: Manifest) -> Start:
    start_from = plan.start_from
    own_file = folder.own_file(start_from)
    moved_to = None
    if folder.entries():
        moved_to = folder.move_aside(folder.entries())
        notify(f"The earlier files of seed {folder.seed} are moved to {moved_to}: {plan.reason}.")
        if own_file:
            start_from = moved_to / own_file.relative_to(folder.path)
    if start_from:
        manifest = replace(manifest, start_from=str(start_from))
    return Start(folder, plan, manifest, moved_to)


def _predict_again(wanted: Wanted, folder: RunFolder, plan: Plan, old: Manifest, fresh: Manifest) -> Start:
    if plan.reason:
        say(f"Seed {folder.seed} is trained, and predicts again: {plan.reason}.")
    elif wanted.train:
        say(f"Seed {folder.seed} is trained, and predicts again.")

    moved_to = None
    if folder.finished:
        outputs = [folder.result, folder.submission, folder.config, folder.source]
        for stage in ("val", "test"):
            outputs += [folder.outputs(stage), folder.predictions(stage)]
        moved_to = folder.move_aside(file for file in outputs if file.exists())
        shutil.copyfile(folder.manifest, RunFolder(moved_to, folder.seed).manifest)
        say(f"The earlier predictions are in {moved_to}.")

    parts = old.parts
    if old.metric_failed:  # fixing a metric makes no other experiment
        parts = replace(parts, score=wanted.fingerprint.score)
    manifest = replace(
        old,
        parts=parts,
        fingerprint=parts.digest(wanted.score_decides_weights),
        predicted_with=fresh.predicted_with,
        config=fresh.config,
        bucket=fresh.bucket,
    )
    return Start(folder, plan, manifest, moved_to)


def _new_manifest(cfg: Config, wanted: Wanted, folder: RunFolder) -> Manifest:
    return Manifest(
        id=uuid.uuid4().hex,
        started=time.time(),
        seed=folder.seed,
        seed_drawn=cfg.seed < 0,
        fold=cfg.fold,
        config=cfg.config_file.stem,
        fingerprint=wanted.fingerprint.digest(wanted.score_decides_weights),
        parts=wanted.fingerprint,
        predicted_with=wanted.fingerprint.after_training,
        paths=wanted.paths,
        world_size=wanted.world_size,
        inference_only=not wanted.train,
        resume_from=wanted.resume_from,
        bucket=cfg.s3_bucket_name,
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "foldwise": __version__}
    imported = [name for name in _LIBRARIES_IF_IMPORTED if name in sys.modules]
    for name in (*_LIBRARIES, *imported):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
