"""Which names belong to which run, and how far a run has come, on disk and in the bucket alike."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from foldwise.store.migrations import migrated, read_stored
from foldwise.store.run_folder import REPLACED, RunFolder, seed_of, state_step
from foldwise.sync.s3.bucket import Bucket, Stored
from foldwise.sync.s3.snapshot import Snapshot


def travels(name: str) -> bool:
    """Hidden files (locks, partial files, `.env`) and what was replaced stay where they are."""
    *folders, last = name.split("/")
    hidden = any(part.startswith(".") and part not in (".", "..") for part in (*folders, last))
    return not hidden and REPLACED not in folders


def folder_name(folder: Path, root: Path) -> str:
    """What the names of a folder's files start with."""
    return "".join(f"{part}/" for part in folder.relative_to(root).parts)


def names_under(folder: Path, root: Path) -> list[str]:
    names = (file.relative_to(root).as_posix() for file in sorted(folder.rglob("*")) if file.is_file())
    return [name for name in names if travels(name)]


def runs_among(names: Iterable[str], root: Path) -> list[RunFolder]:
    """The runs whose manifests are among these names."""
    runs = []
    for name in sorted(filter(travels, names)):
        path = root / name
        if (seed := seed_of(path.name)) is not None and (run := RunFolder(path.parent, seed)).manifest == path:
            runs.append(run)
    return runs


def outside_runs(names: Iterable[str], runs: Iterable[RunFolder], root: Path) -> list[str]:
    """The names that belong to none of these runs."""
    known = set(runs)

    def in_a_run(path: Path) -> bool:
        seeds = ((entry.parent, seed_of(entry.name)) for entry in (path, *path.parents))
        return any(RunFolder(folder, seed) in known for folder, seed in seeds if seed is not None)

    return [name for name in names if not in_a_run(root / name)]


def stored_manifest(run: RunFolder) -> dict[str, Any]:
    return read_stored(run.manifest) if run.manifest.exists() else {}


def has_trained(manifest: dict[str, Any], finished: bool) -> bool:
    return finished or "trained" in manifest


class RemoteRun:
    """What the bucket holds of a run. `root` is the local folder that stands for the bucket's root."""

    def __init__(self, bucket: Bucket, root: Path, run: RunFolder, listing: dict[str, Stored] | None = None) -> None:
        self.bucket, self.root, self.run = bucket, root, run
        self.folder = folder_name(run.path, root)
        self.objects = {
            name: stored
            for name, stored in (bucket.listing(self.folder) if listing is None else listing).items()
            if name.startswith(self.folder) and seed_of(name.removeprefix(self.folder).split("/")[0]) == run.seed
        }
        self.manifest = self._read_manifest()

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    @property
    def finished(self) -> bool:
        return self.name(self.run.result) in self.objects

    def states(self) -> dict[str, int]:
        """The resume states with their steps, newest first."""
        inside = self.name(self.run.resume) + "/"
        steps = {name: state_step(name.removeprefix(inside)) for name in self.objects if name.startswith(inside)}
        return dict(sorted(((name, step) for name, step in steps.items() if step is not None), key=lambda s: -s[1]))

    def is_same_run(self, manifest: dict[str, Any]) -> bool:
        return bool(self.manifest and manifest) and self.manifest.get("id") == manifest.get("id")

    def holds(self, path: Path) -> bool:
        """Whether the bucket has this local file as it is now."""
        if self.name(path) not in self.objects or not path.is_file():
            return False
        with Snapshot.open(path, self.bucket.progressed) as snapshot:
            return self.bucket.holds(self.objects[self.name(path)], snapshot)

    def lead(self) -> int:
        """1 if the bucket's copy of the run is further on than the disk's, -1 if the disk's is, else 0."""
        states = self.run.states()
        steps = [state_step(state.name) or 0 for state in states]
        here = _progress(stored_manifest(self.run), self.run.finished, steps)
        there = _progress(self.manifest, self.finished, self.states().values())
        if here == there and 0 <= here < math.inf and self.name(states[0]) in self.objects:
            # A state's name holds its checksum, so one that differs from the verified upload was damaged on disk.
            verified = self.bucket.sha256(self.objects[self.name(states[0])]) is not None
            return int(verified and not self.holds(states[0]))
        return (there > here) - (there < here)

    def _read_manifest(self) -> dict[str, Any]:
        """Empty when it is missing or no manifest at all: the objects are then nobody's, and only ever moved aside."""
        name = self.name(self.run.manifest)
        try:
            manifest = json.loads(self.bucket.read(name)) if name in self.objects else {}
        except ValueError:
            return {}
        if not isinstance(manifest, dict):
            return {}
        migrated(manifest, self.bucket.settings.url + name)
        return manifest


def _progress(manifest: dict[str, Any], finished: bool, steps: Iterable[int]) -> float:
    return math.inf if has_trained(manifest, finished) else max(steps, default=-1)
