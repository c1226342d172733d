"""Bringing objects to disk: only inside the target folder, and never over a file that differs."""

import hashlib
import os
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from foldwise.core.console import warn
from foldwise.core.errors import UsageError
from foldwise.core.files import PARTIAL, atomic, sha256
from foldwise.store.run_folder import REPLACED
from foldwise.sync.s3.bucket import Bucket, Stored
from foldwise.sync.s3.errors import Damaged
from foldwise.sync.s3.names import is_transferred
from foldwise.sync.s3.remote_run import RemoteRun

_LONGEST_FILE_NAME = 255


@dataclass
class Downloads:
    received: dict[str, int] = field(default_factory=dict)  # the size of each file, by its name
    refused: set[str] = field(default_factory=set)  # names that cannot be written
    moved_to: set[Path] = field(default_factory=set)  # the folders that got local files which differed


class Downloader:
    """Downloads into `root`, an experiment's folder. Every method can be called again after a failure."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self.bucket = bucket
        self.root = root
        self.done = Downloads()

    def accept_or_warn(self, name: str, within: Path) -> bool:
        """Whether an object is to be written. One whose name leads out of `within` gets a warning, once."""
        if not is_transferred(name):
            return False
        reason = _why_not_writable(name, self.root, within)
        if reason is None:
            return True
        if name not in self.done.refused:
            self.done.refused.add(name)
            warn(f"Skipped the object {name!r}: {reason}.")
        return False

    def receive_file(self, stored: Stored) -> None:
        """A file that belongs to no run."""
        target = self.root / stored.name
        if not self.accept_or_warn(stored.name, self.root) or self.bucket.holds_file(stored, target):
            return
        staged = self.root / f".{uuid.uuid4().hex}{PARTIAL}"
        try:
            self._download(stored, staged)
            if _are_equal(staged, target):
                return
            if target.exists():
                stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
                self._move_aside([target], self.root, stamp)
            self._place(stored.name, staged)
        finally:
            staged.unlink(missing_ok=True)

    def receive_run(self, remote: RemoteRun) -> None:
        """With the run's lock held. All is downloaded and verified before anything on disk changes."""
        run = remote.run
        manifest = run.read_manifest()
        names = [name for name in _in_order_of_placing(remote) if self.accept_or_warn(name, run.path)]
        staging = _plain_folder(run.path / f".download_seed{run.seed}")

        if manifest is not None and not remote.is_same_run(manifest):
            staged = self._stage(remote, names, staging)
            leaving = run.entries()
        else:
            missing = [name for name in names if not remote.holds(self.root / name)]
            staged = self._stage(remote, missing, staging)
            staged = {name: file for name, file in staged.items() if not _are_equal(file, self.root / name)}
            overwritten = [self.root / name for name in reversed(staged)]
            superseded = [file for file in (run.result, *run.states()) if remote.name(file) not in names]
            leaving = [file for file in overwritten + superseded if file.exists()]

        if leaving:
            _plain_folder(run.path / REPLACED)
            self._move_aside(leaving, run.path, run.move_aside([]).name)
        for name, file in staged.items():
            if self.accept_or_warn(name, run.path):  # again: an earlier object may be where this one needs a folder
                self._place(name, file)
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            run.resume.rmdir()

    def receive_missing_weights(self, remote: RemoteRun) -> None:
        """Those of the disk's own run that were deleted here. Its later predictions stay."""
        if not remote.is_same_run(remote.run.read_manifest()) or not remote.was_trained:
            return
        for name in remote.weights():
            if not (self.root / name).exists():
                self.receive_file(remote.objects[name])

    def _stage(self, remote: RemoteRun, names: list[str], staging: Path) -> dict[str, Path]:
        """Download into the staging folder what an interrupted download has not left there."""
        whole_states = set(remote.states())
        staged = {}
        for name in names:
            stored = remote.objects[name]
            file = staging / hashlib.sha256(name.encode()).hexdigest()
            try:
                if not self.bucket.holds_file(stored, file):
                    self._download(stored, file)
                staged[name] = file
            except Damaged as error:
                if name not in whole_states or len(whole_states) == 1:
                    raise
                whole_states.remove(name)
                warn(f"{error} The run's other state is used.")
        return staged

    def _download(self, stored: Stored, path: Path) -> None:
        with atomic(path) as partial, partial.open("wb+") as file:
            self.bucket.download(stored.name, file)

    def _place(self, name: str, staged: Path) -> None:
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(target)
        self.done.received[name] = target.stat().st_size

    def _move_aside(self, paths: list[Path], folder: Path, stamp: str) -> None:
        aside = _plain_folder(folder / REPLACED) / stamp
        for path in paths:
            target = aside / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        self.done.moved_to.add(aside)


def _in_order_of_placing(remote: RemoteRun) -> list[str]:
    """What vouches for the rest comes after it. Until the last is in place, the bucket is still further on."""
    states = list(reversed(remote.states()))
    records = [remote.name(remote.run.manifest), remote.name(remote.run.result)]
    names = [name for name in remote.objects if name not in states + records]
    if not remote.finished:
        names += states
    return names + [name for name in records if name in remote.objects]


def _are_equal(staged: Path, target: Path) -> bool:
    """An object that another tool uploaded has no SHA-256, and can be compared only once it is here."""
    if not target.is_file() or target.stat().st_size != staged.stat().st_size:
        return False
    return sha256(target) == sha256(staged)


def _why_not_writable(name: str, root: Path, within: Path) -> str | None:
    parts = name.split("/")
    names_a_drive = any(PureWindowsPath(part).drive for part in parts)
    if {"", ".", ".."} & set(parts) or "\\" in name or names_a_drive:
        return "its name could lead out of the folder"
    if "\0" in name or any(len(os.fsencode(part)) > _LONGEST_FILE_NAME for part in parts):
        return "no file can have its name"
    target = root / name
    on_the_way = [path for path in (target, *target.parents) if within in path.parents]
    if any(path.is_symlink() for path in on_the_way):
        return "a symbolic link is in its way"
    if target.is_dir() or any(path.is_file() for path in on_the_way[1:]):
        return "a file is where it needs a folder, or a folder where it needs a file"
    return None


def _plain_folder(path: Path) -> Path:
    if path.is_symlink() or path.is_file():
        raise UsageError(f"{path} is needed as a plain folder, and is a link or a file. Move it away.")
    return path
