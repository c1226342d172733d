"""Whole experiments to and from S3."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foldwise.core.errors import FoldwiseError, UsageError, first_few
from foldwise.core.files import read_json
from foldwise.core.secrets import MASK
from foldwise.store.run_folder import RunFolder
from foldwise.sync.s3.connection import Connection
from foldwise.sync.s3.errors import BucketError, Damaged, Refused, Unreachable
from foldwise.sync.s3.names import names_under, run_title, runs_among
from foldwise.sync.s3.operations import Operations
from foldwise.sync.s3.settings import DEFAULT_FOLDER, KEYS, LOCATION, Settings, portable_folder
from foldwise.workflow.overwriting import output_path, refuse_replacing


@dataclass
class Transfer:
    url: str
    folder: Path
    copied: dict[str, int] = field(default_factory=dict)  # the size of each file, by its name in the experiment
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
    settings = _with_folder(_settings(cfg, flags, runs, root.name), runs, root)
    transfer = Transfer(settings.url, root)
    try:
        with closing(Connection(settings, root)) as connection:
            connection.check_writable()
            transfer.url = connection.settings.url
            connection.call(Operations.send_loose_files, root)
            for run in runs:
                if not connection.call(Operations.send_run_unless_behind, run):
                    transfer.notes.append(f"Left {run_title(run, root)} as it is: the bucket's copy is further on.")
            transfer.copied = connection.call(Operations.uploads)
    except (Unreachable, BucketError, Damaged, OSError) as error:
        raise settings.incomplete(root, str(error).rstrip(".")) from None
    return transfer


def pull(name: str, output_dir: str | Path | None = None, cfg: Any = None, **flags: Any) -> Transfer:
    """Download an experiment. A local file that differs moves under `replaced/`, unless a run reads it."""
    parts = name.rstrip("/").split("/")
    if {"", ".", ".."} & set(parts) or "\\" in name:
        raise UsageError(f"{name!r} is no experiment's name.")
    root = output_path(output_dir or Path("output", name)).resolve()
    settings = _settings(cfg, {**flags, "name": name}, [], name)
    folders = [portable_folder(output_dir, name)]
    if settings.folder != DEFAULT_FOLDER:  # the config's
        folders.insert(1 if output_dir else 0, settings.folder)
    settings = replace(settings, folder=DEFAULT_FOLDER)
    transfer = Transfer(settings.url, root)
    try:
        with closing(Connection(settings, root)) as connection:
            _choose_place(connection, folders, transfer)
            _download_all(connection, transfer)
    except Refused as error:
        raise UsageError(f"Cannot read {settings.url}: {error}.") from None
    except (BucketError, OSError) as error:
        raise FoldwiseError(f"The download from {settings.url} stopped: {error}. The same command goes on.") from None
    return transfer


def _choose_place(connection: Connection, folders: list[str], transfer: Transfer) -> None:
    """Of the experiments of this name: the one from the first of these folders, else the plain one, or the only one."""
    settings = connection.settings
    places = connection.call(Operations.places)
    if not places:
        return
    meant = [replace(settings, folder=folder).place_by_folder for folder in folders] + [settings.name]
    matches = [place for place in meant if place in places] or places
    if matches[0] not in meant and len(matches) > 1:
        raise UsageError(f"{settings.name} was run in several folders. Pull one of: {', '.join(places)}.")
    connection.go_to(matches[0])
    transfer.url = connection.settings.url
    others = [place for place in places if place != matches[0]]
    if others:
        transfer.notes.append(f"This is {matches[0]}. From other folders, the bucket also has: {', '.join(others)}.")


def _download_all(connection: Connection, transfer: Transfer) -> None:
    def download(operation: Callable[..., str | None], piece: object) -> None:
        try:
            why_not = connection.call(operation, piece)
        except Damaged as error:  # it does not hold up the others
            transfer.failures.append(str(error))
            return
        if why_not:
            transfer.notes.append(why_not)

    listed = connection.call(Operations.list_experiment)
    if listed is None:
        raise UsageError(f"There is nothing under {transfer.url}. Check the name and s3_prefix.")
    refuse_replacing(connection.call(Operations.differing_files, listed.loose_files), experiments=[transfer.folder])
    for run in listed.runs:
        download(Operations.pull_run, run)
    for stored in listed.loose_files:
        download(Operations.pull_file, stored)

    downloads = connection.call(Operations.downloads)
    transfer.copied = downloads.received
    if downloads.refused:
        refused = first_few(map(repr, sorted(downloads.refused)))
        transfer.failures.append(f"Not written, for the reasons above: {refused}.")
    for folder in sorted(downloads.moved_to):
        transfer.notes.append(f"Local files that differed are now in {folder}")


def _settings(cfg: Any, flags: Mapping[str, Any], runs: list[RunFolder], default_name: str) -> Settings:
    configured = Settings.of(cfg)
    given = {key: value for key, value in flags.items() if value is not None}
    from_runs = list(LOCATION)
    if configured.s3_bucket_name:
        from_runs = ["name"]  # a run's own holds even against the config's, since it may have been started with --name
    saved = _saved_options(runs, [key for key in from_runs if key not in given])
    settings = replace(configured, **{"name": default_name, **saved, **given})
    if not settings.s3_bucket_name:
        raise UsageError("No bucket is named. Give --s3_bucket_name, or -C with a config that sets it.")
    if any(getattr(settings, key) == MASK for key in KEYS):
        raise UsageError(f"{MASK} stands for a hidden key. Give the key itself, or the usual AWS credentials.")
    return settings


def _with_folder(settings: Settings, runs: list[RunFolder], root: Path) -> Settings:
    """With the output_dir that the runs were made for, which a folder that was moved or pulled keeps."""
    configs = [read_json(run.config) for run in runs if run.config.exists()]
    named_so = [config for config in configs if config.get("name") == settings.name]
    if not named_so:  # --name gives another, which is taken as it is
        return replace(settings, folder=DEFAULT_FOLDER, place=settings.name)
    folders = {portable_folder(config.get("output_dir"), settings.name) for config in named_so}
    if len(folders) == 1:
        return replace(settings, folder=folders.pop())
    return replace(settings, folder=portable_folder(root, settings.name))


def _saved_options(runs: list[RunFolder], keys: list[str]) -> dict[str, Any]:
    """What the runs were started with. Those that named a bucket speak for all."""
    configs = [read_json(run.config) for run in runs if run.config.exists()]
    with_bucket = [config for config in configs if config.get("s3_bucket_name")]
    if with_bucket:
        configs = with_bucket
    saved = {}
    for key in keys:
        values = sorted({str(config[key] or "") for config in configs if key in config})
        if not values:
            continue
        if len(values) > 1:
            raise UsageError(f"The runs differ in {key} ({first_few(map(repr, values))}). Choose with --{key}.")
        if MASK in values[0]:
            raise UsageError(f"The runs' {key} holds a secret, so it was not saved. Give --{key}.")
        saved[key] = values[0]
    return saved
