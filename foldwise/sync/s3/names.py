"""A file's name in the bucket is its path from `root`, the experiment's folder. Which names belong to which run."""

from collections.abc import Iterable
from pathlib import Path

from foldwise.store.run_folder import REPLACED, RunFolder, seed_of


def name_of(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()


def folder_name(folder: Path, root: Path) -> str:
    """What the names of a folder's files start with."""
    return "".join(f"{part}/" for part in folder.relative_to(root).parts)


def run_title(run: RunFolder, root: Path) -> str:
    folder = folder_name(run.path, root) or "./"
    return f"seed {run.seed} in {folder}"


def is_transferred(name: str) -> bool:
    """Hidden files (locks, partial files, `.env`) and what was replaced stay where they are."""
    parts = name.split("/")
    is_hidden = any(part.startswith(".") and part not in (".", "..") for part in parts)
    return not is_hidden and REPLACED not in parts[:-1]


def names_under(folder: Path, root: Path) -> list[str]:
    names = [name_of(file, root) for file in sorted(folder.rglob("*")) if file.is_file()]
    return list(filter(is_transferred, names))


def runs_among(names: Iterable[str], root: Path) -> list[RunFolder]:
    """The runs whose manifests are among these names."""
    runs = []
    for name in sorted(filter(is_transferred, names)):
        path = root / name
        run = _run_named_like(path)
        if run is not None and run.manifest == path:
            runs.append(run)
    return runs


def outside_runs(names: Iterable[str], runs: Iterable[RunFolder], root: Path) -> list[str]:
    """The names that belong to none of these runs."""
    known = set(runs)
    outside = []
    for name in names:
        path = root / name
        if known.isdisjoint(map(_run_named_like, (path, *path.parents))):
            outside.append(name)
    return outside


def _run_named_like(entry: Path) -> RunFolder | None:
    seed = seed_of(entry.name)
    if seed is None:
        return None
    return RunFolder(entry.parent, seed)
