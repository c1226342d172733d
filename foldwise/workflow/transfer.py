"""Whole experiments to and from S3."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from foldwise.core.errors import FoldwiseError, UsageError, first_few
from foldwise.core.files import read_json
from foldwise.core.secrets import MASK
from foldwise.store.run_folder import RunFolder
from foldwise.sync.s3.bucket import Bucket, BucketError, Damaged, Refused, Stored
from foldwise.sync.s3.download import Downloader
from foldwise.sync.s3.layout import RemoteRun, folder_name, names_under, outside_runs, runs_among, stored_manifest
from foldwise.sync.s3.patience import Unreachable, open_for_writing, persist
from foldwise.sync.s3.settings import KEYS, LOCATION, Settings
from foldwise.sync.s3.upload import Uploader


@dataclass
class Transfer:
    url: str
    folder: Path
    copied: dict[str, int]  # the size of each file, by its name in the experiment
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def push(output_dir: str | Path, cfg: Any = None, **flags: Any) -> Transfer:
    """Upload an experiment. Where to is told by `flags`, else by a `cfg` that names a bucket, else by its runs."""
    root = Path(output_dir).resolve()
    names = names_under(root, root)
    if not names:
        raise UsageError(f"{output_dir} is no folder with files to upload.")
    runs = runs_among(names, root)
    if any(run.path == root for run in runs):
        raise UsageError(f"{output_dir} is one fold's folder. Give the experiment's, which is {root.parent}.")
    settings = _settings(cfg, flags, runs, root.name)
    notes = []
    try:
        uploader = Uploader(open_for_writing(settings), root)
        keep_trying = partial(persist, uploader.bucket, patience=settings.s3_retry_seconds)
        keep_trying(partial(uploader.send_loose_files, root))
        for run in runs:
            if not keep_trying(partial(uploader.send_run, run, unless_behind=True)):
                notes.append(f"Left {_title(run, root)} as it is: the bucket's copy is further on.")
    except (Unreachable, BucketError, Damaged, OSError) as error:
        raise settings.incomplete(root, str(error).rstrip(".")) from None
    return Transfer(settings.url, root, uploader.sent, notes)


def pull(name: str, output_dir: str | Path | None = None, cfg: Any = None, **flags: Any) -> Transfer:
    """Download an experiment. A local file that differs moves under `replaced/`."""
    if {"", ".", ".."} & set(name.rstrip("/").split("/")) or "\\" in name:
        raise UsageError(f"{name!r} is no experiment's name.")
    root = Path(output_dir or Path("output", name)).resolve()
    settings = _settings(cfg, {**flags, "name": name}, [], name)
    downloader = Downloader(Bucket(settings), root)
    keep_trying = partial(persist, downloader.bucket, patience=settings.s3_retry_seconds)
    done = Transfer(settings.url, root, downloader.received)
    try:
        listing = keep_trying(downloader.bucket.listing)
        if not listing:
            raise UsageError(f"There is nothing under {settings.url}. Check the name and s3_prefix.")
        names = [name for name in listing if downloader.accepts(name)]
        runs = runs_among(names, root)
        work = [partial(_pull_run, downloader, run) for run in runs]
        work += [partial(_pull_file, downloader, listing[name]) for name in outside_runs(names, runs, root)]
        for piece in work:
            try:
                done.notes += keep_trying(piece)
            except Damaged as error:
                done.failures.append(str(error))
    except Refused as error:
        raise UsageError(f"Cannot read {settings.url}: {error}.") from None
    except (BucketError, OSError) as error:
        raise FoldwiseError(f"The download from {settings.url} stopped: {error}. The same command goes on.") from None
    if downloader.refused:
        done.failures.append(f"Not written, for the reasons above: {first_few(map(repr, sorted(downloader.refused)))}.")
    done.notes += [f"Local files that differed are now in {folder}" for folder in sorted(downloader.moved_to)]
    return done


def _pull_run(downloader: Downloader, run: RunFolder) -> list[str]:
    title = _title(run, downloader.root)
    if (lock := run.try_lock()) is None:
        return [f"Left {title} as it is: a live process holds it."]
    try:
        remote = RemoteRun(downloader.bucket, downloader.root, run)
        if not remote.manifest:
            raise Damaged(f"The manifest of {title} in the bucket cannot be read.")
        if remote.is_same_run(stored_manifest(run)) and remote.lead() < 0:
            return [f"Left {title} as it is: the disk's copy is further on."]
        downloader.receive_run(remote)
        return []
    finally:
        lock.release()


def _pull_file(downloader: Downloader, stored: Stored) -> list[str]:
    """The bucket may hold files of a seed without its manifest. They must not mix with a local run of that seed."""
    root = downloader.root
    folders = [folder for folder in (root / stored.name).parents if folder.is_relative_to(root)]
    if not outside_runs([stored.name], (run for folder in folders for run in RunFolder.all_in(folder)), root):
        return [f"Skipped {stored.name}: the bucket has no run that it belongs to, and the disk has."]
    downloader.receive_file(stored)
    return []


def _title(run: RunFolder, root: Path) -> str:
    return f"seed {run.seed} in {folder_name(run.path, root) or './'}"


def _settings(cfg: Any, flags: Mapping[str, Any], runs: list[RunFolder], name: str) -> Settings:
    configured = Settings.of(cfg)
    given = {key: value for key, value in flags.items() if value is not None}
    # A run's own name holds even against the config's, since it may have been started with --name.
    asked = ("name",) if configured.s3_bucket_name else LOCATION
    saved = _saved(runs, [key for key in asked if key not in given])
    settings = replace(configured, **{"name": name, **saved, **given})
    if not settings.s3_bucket_name:
        raise UsageError("No bucket is named. Give --s3_bucket_name, or -C with a config that sets it.")
    if MASK in (getattr(settings, key) for key in KEYS):
        raise UsageError(f"{MASK} stands for a hidden key. Give the key itself, or the usual AWS credentials.")
    return settings


def _saved(runs: list[RunFolder], keys: list[str]) -> dict[str, Any]:
    """What the runs were started with. Those that named a bucket speak for all."""
    configs = [read_json(run.config) for run in runs if run.config.exists()]
    configs = [config for config in configs if config.get("s3_bucket_name")] or configs
    saved = {}
    for key in keys:
        values = sorted({str(config[key] or "") for config in configs if key in config})
        if len(values) > 1:
            raise UsageError(f"The runs differ in {key} ({first_few(map(repr, values))}). Choose with --{key}.")
        if values and MASK in values[0]:
            raise UsageError(f"The runs' {key} holds a secret, so it was not saved. Give --{key}.")
        if values:
            saved[key] = values[0]
    return saved
