"""The files that a value of the config names: a file, a folder, a pattern, or a long list of files."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from foldwise.store.identity.data_names import says_cache
from foldwise.store.identity.data_sample import rank
from foldwise.store.run_folder import REPLACED

_MOST_FILES_LISTED = 250_000
_MOST_FOLDERS_LISTED = 20_000
_NO_DATA_SUFFIXES = (".py", ".pyc", ".ipynb", ".log", ".lock", ".md", ".tmp")
_NO_DATA_FOLDERS = (REPLACED, "wandb", "mlruns", "foldwise")
# A folder with one of these is a result, or an environment.
_NO_DATA_MARKS = frozenset(["cv.json", "blend.json", "bundle.json", "sweep.json", "pseudo.json", "pyvenv.cfg"])


def is_pattern(text: str) -> bool:
    """Such as shards/train-*.tar, or WebDataset's shards/train-{000..009}.tar. One that starts in no folder is not."""
    match = re.search(r"[*?]|\{\d+\.\.\d+\}", text)
    if match is None or os.path.exists(text):
        return False
    return os.path.dirname(text[: match.start()]).strip("./") != ""


def files_of(text: str, outputs: set[str]) -> dict[str, str]:
    """Each file's path by its relative name. `outputs` has the real paths of folders that runs write in."""
    path = os.path.expanduser(text)
    if os.path.isfile(path):
        return {"": path}
    if os.path.isdir(path):
        return dict(_walk(os.path.realpath(path), outputs))
    if not is_pattern(path):
        return {}
    files = {}
    top = os.path.dirname(re.split(r"[*?{]", path)[0])
    for pattern in _expanded(path):
        for file in glob.glob(pattern, recursive=True):
            if os.path.isfile(file):
                files[Path(os.path.relpath(file, top)).as_posix()] = file
    return files


def _expanded(pattern: str) -> list[str]:
    match = re.search(r"\{(\d+)\.\.(\d+)\}", pattern)
    if match is None:
        return [pattern]
    first, last = match.groups()
    patterns = []
    for number in range(int(first), min(int(last), int(first) + _MOST_FOLDERS_LISTED) + 1):
        patterns += _expanded(pattern.replace(match[0], str(number).zfill(len(first)), 1))
    return patterns


def _walk(top: str, outputs: set[str]) -> Iterator[tuple[str, str]]:
    """Level by level, in an order that is the same on every disk, until there are enough."""
    waiting = [("", top)]
    seen = set(outputs)
    files_left = _MOST_FILES_LISTED
    for number, (prefix, folder) in enumerate(waiting):  # the list grows meanwhile
        if files_left <= 0 or number >= _MOST_FOLDERS_LISTED:
            return
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError:
            continue
        if prefix and any(entry.name in _NO_DATA_MARKS for entry in entries):
            continue

        subfolders = []
        for entry in entries:
            if entry.is_dir():
                subfolders.append(entry)
            elif entry.is_file() and not entry.name.endswith(_NO_DATA_SUFFIXES):
                files_left -= 1
                yield prefix + entry.name, entry.path
        for entry in sorted(subfolders, key=lambda entry: rank(entry.name)):
            path = entry.path
            if entry.is_symlink():
                path = os.path.realpath(path)
            if path not in seen and entry.name not in _NO_DATA_FOLDERS and not says_cache(entry.name):
                seen.add(path)
                waiting.append((f"{prefix}{entry.name}/", path))
