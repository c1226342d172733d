"""The names of one run's files. A fold's folder holds a run for each seed."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from foldwise.core.files import read_json

REPLACED = "replaced"


def fold_name(fold: int | None) -> str:
    return "holdout" if fold is None else f"fold{fold}"


def seed_of(name: str) -> int | None:
    """The seed that an entry of a fold's folder belongs to."""
    match = re.fullmatch(r"[^.].*_seed(\d+)(\.[\w.]+)?", name)
    return int(match[1]) if match else None


def state_step(name: str) -> int | None:
    """The step of a resume state, whose name is `step{step}_{checksum}.pth`."""
    match = re.fullmatch(r"step(\d+)_[0-9a-f]+\.pth", name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class RunFolder:
    path: Path
    seed: int

    @classmethod
    def all_in(cls, path: Path) -> list["RunFolder"]:
        """The runs that were started in a fold's folder, by seed."""
        seeds = (seed_of(file.name) for file in path.glob("run_seed*.json"))
        return [cls(path, seed) for seed in sorted(seed for seed in seeds if seed is not None)]

    def file(self, stem: str, suffix: str = "") -> Path:
        return self.path / f"{stem}_seed{self.seed}{suffix}"

    @property
    def manifest(self) -> Path:
        """Written first: the run's `id`, `fingerprint`, `seed_drawn`, and what it was started with."""
        return self.file("run", ".json")

    @property
    def result(self) -> Path:
        """Written last, and the only sign that the run finished."""
        return self.file("result", ".json")

    @property
    def config(self) -> Path:
        return self.file("config", ".json")

    @property
    def log(self) -> Path:
        return self.file("log", ".jsonl")

    @property
    def source(self) -> Path:
        return self.file("source")

    @property
    def resume(self) -> Path:
        return self.file("resume")

    @property
    def submission(self) -> Path:
        return self.file("submission", ".csv")

    def checkpoint(self, which: str) -> Path:
        return self.file(f"checkpoint_{which}", ".pth")

    def outputs(self, stage: str) -> Path:
        return self.file(f"{stage}_data", ".pth")

    def predictions(self, stage: str) -> Path:
        return self.file(f"predictions_{stage}", ".csv")

    @property
    def finished(self) -> bool:
        return self.result.exists()

    def read_manifest(self) -> dict[str, Any]:
        return read_json(self.manifest) if self.manifest.exists() else {}

    def states(self) -> list[Path]:
        """The resume states, newest first."""
        steps = {file: state_step(file.name) for file in self.resume.glob("*.pth")}
        return sorted((file for file in steps if steps[file] is not None), key=lambda f: -(steps[f] or 0))

    def entries(self) -> list[Path]:
        """The run's files and folders: the result first and the manifest last, the safe order to take them away."""
        found = (entry for entry in self.path.glob("*_seed*") if seed_of(entry.name) == self.seed)
        return sorted(found, key=lambda entry: (entry != self.result, entry == self.manifest, entry.name))

    def files(self) -> list[Path]:
        """Every whole file of the run, those in its folders included."""
        nested = ([entry] if entry.is_file() else sorted(entry.rglob("*")) for entry in self.entries())
        return [file for files in nested for file in files if file.is_file() and not file.name.startswith(".")]

    def move_aside(self, entries: Iterable[Path]) -> Path:
        """Move entries into a new folder under `replaced/`, and return that folder."""
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-seed{self.seed}"
        aside, tries = self.path / REPLACED / stamp, 1
        while aside.exists():
            tries += 1
            aside = aside.with_name(f"{stamp}-{tries}")
        aside.mkdir(parents=True)
        for entry in entries:
            entry.rename(aside / entry.name)
        return aside

    def try_lock(self, wait: float = 0) -> BaseFileLock | None:
        """Hold the run until the lock is released or this process dies. None if a live process holds it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / f".lock_seed{self.seed}", thread_local=False)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            return None
        return lock
