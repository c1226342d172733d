"""Bringing objects to disk: only inside the target folder, and never over a file that differs."""

import hashlib
import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from foldwise.core.console import warn
from foldwise.core.errors import UsageError
from foldwise.core.files import PARTIAL, atomic, sha256
from foldwise.store.run_folder import REPLACED
from foldwise.sync.s3.bucket import Bucket, Damaged, Stored
from foldwise.sync.s3.layout import RemoteRun, stored_manifest, travels
from foldwise.sync.s3.snapshot import Snapshot

LONGEST_FILE_NAME = 255


class Downloader:
    """Downloads into `root`, an experiment's folder. Every method can be called again after a failure."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self.bucket, self.root = bucket, root
        self.received: dict[str, int] = {}
        self.refused: set[str] = set()
        self.moved_to: set[Path] = set()

    def accepts(self, name: str, within: Path | None = None) -> bool:
        """Whether an object is to be written. One whose name leads astray is told, once."""
        if not travels(name):
            return False
        fault = _fault(name, self.root, within or self.root)
        if fault and name not in self.refused:
            self.refused.add(name)
            warn(f"Skipped the object {name!r}: {fault}.")
        return not fault

    def receive_file(self, stored: Stored) -> None:
        """A file that belongs to no run."""
        if not self.accepts(stored.name) or self._on_disk(stored):
            return
        staged = self.root / f".{uuid.uuid4().hex}{PARTIAL}"
        try:
            self._download(stored, staged)
            if self._is_news(stored.name, staged):
                target = self.root / stored.name
                if target.exists():
                    self._move_aside([target], self.root, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
                self._place(stored.name, staged)
        finally:
            staged.unlink(missing_ok=True)

    def receive_run(self, remote: RemoteRun) -> None:
        """With the run's lock held. All is downloaded and verified before anything on disk changes."""
        run = remote.run
        manifest = stored_manifest(run)
        another = bool(manifest) and not remote.is_same_run(manifest)
        states = list(reversed(remote.states()))
        # What vouches for the rest comes after it. Until the last is in place, the bucket is still further on.
        last = [*states, remote.name(run.manifest), remote.name(run.result)]
        names = [name for name in remote.objects if name not in last]
        names += [name for name in last if name in remote.objects and not (remote.finished and name in states)]
        names = [name for name in names if self.accepts(name, within=run.path)]

        staging = _own_folder(run.path / f".download_seed{run.seed}")
        staged = self._stage([remote.objects[name] for name in names], states, staging, everything=another)
        if another:
            leaving = run.entries()
        else:
            staged = {name: file for name, file in staged.items() if self._is_news(name, file)}
            leaving = [self.root / name for name in reversed(staged) if (self.root / name).exists()]
            leaving += [
                file for file in (run.result, *run.states()) if file.exists() and remote.name(file) not in names
            ]
        if leaving:
            _own_folder(run.path / REPLACED)
            self._move_aside(leaving, run.path, run.move_aside([]).name)
        for name, file in staged.items():
            if self.accepts(name, within=run.path):  # again: an earlier object may be where this one needs a folder
                self._place(name, file)
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            run.resume.rmdir()

    def _stage(self, objects: list[Stored], states: list[str], staging: Path, everything: bool) -> dict[str, Path]:
        staged, damaged = {}, []
        for stored in objects:
            if not everything and self._on_disk(stored):
                continue
            file = staging / hashlib.sha256(stored.name.encode()).hexdigest()
            try:
                if not self._on_disk(stored, file):
                    self._download(stored, file)
                staged[stored.name] = file
            except Damaged as error:
                damaged.append(stored.name)
                if stored.name not in states or len(damaged) == len(states):
                    raise
                warn(f"{error} The run's other state is used.")
        return staged

    def _on_disk(self, stored: Stored, path: Path | None = None) -> bool:
        path = path or self.root / stored.name
        if not path.is_file() or path.stat().st_size != stored.size:
            return False
        with Snapshot.open(path, self.bucket.progressed) as snapshot:
            return self.bucket.holds(stored, snapshot)

    def _is_news(self, name: str, staged: Path) -> bool:
        """An object that another tool uploaded has no SHA-256, and can be compared only once it is here."""
        target = self.root / name
        return (
            not target.is_file() or target.stat().st_size != staged.stat().st_size or sha256(target) != sha256(staged)
        )

    def _download(self, stored: Stored, path: Path) -> None:
        with atomic(path) as partial, partial.open("wb") as file:
            self.bucket.download(stored.name, file)

    def _place(self, name: str, staged: Path) -> None:
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(target)
        self.received[name] = target.stat().st_size

    def _move_aside(self, paths: list[Path], folder: Path, stamp: str) -> None:
        aside = _own_folder(folder / REPLACED) / stamp
        for path in paths:
            target = aside / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        self.moved_to.add(aside)


def _fault(name: str, root: Path, within: Path) -> str:
    """Why a name cannot be written under `within`, or nothing."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\\" in name or any(PureWindowsPath(part).drive for part in parts):
        return "its name could lead out of the folder"
    if "\0" in name or any(len(os.fsencode(part)) > LONGEST_FILE_NAME for part in parts):
        return "no file can have its name"
    target = root / name
    on_the_way = [path for path in (target, *target.parents) if within in path.parents]
    if any(path.is_symlink() for path in on_the_way):
        return "a symbolic link is in its way"
    if target.is_dir() or any(path.is_file() for path in on_the_way[1:]):
        return "a file is where it needs a folder, or a folder where it needs a file"
    return ""


def _own_folder(path: Path) -> Path:
    if path.is_symlink() or path.is_file():
        raise UsageError(f"{path} is needed as a plain folder, and is a link or a file. Move it away.")
    return path
