"""Copies of the user's code: the source that a run or a blend saves, which predicts with no other file of theirs."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from foldwise.config.options import Config
from foldwise.config.plugins import IMPORT_ROOTS, search_path
from foldwise.core.files import PARTIAL, disk_errors, read_json, write_json
from foldwise.store.secrets import scrub_source
from foldwise.store.sources import Source, all_sources, read_source


def place_of(cfg: Config, source: Source) -> str:
    """Where the file goes in a copy of the competition folder."""
    file = source.file
    if source.root:
        return (_place_of_root(cfg, source.root) / file.relative_to(source.root)).as_posix()
    if file.parent == cfg.config_file.parent and file.parent not in search_path(cfg.project_dir):
        return f"configs/{file.name}"
    if file.is_relative_to(cfg.project_dir):
        return file.relative_to(cfg.project_dir).as_posix()
    return file.name


def _place_of_root(cfg: Config, root: Path) -> Path:
    for folder in (cfg.project_dir, Path.cwd()):
        if root.is_relative_to(folder) and root != folder:
            return root.relative_to(folder)
    return Path("imported", root.name)


def note_import_roots(cfg: Config, sources: Iterable[Source], copy: Path) -> None:
    """Tell a copy of the competition folder where it holds the modules that came through `sys.path`."""
    roots = {}
    if (copy / IMPORT_ROOTS).exists():
        roots = read_json(copy / IMPORT_ROOTS)
    for source in sources:
        if source.root:
            roots[source.module.partition(".")[0]] = _place_of_root(cfg, source.root).as_posix()
    if roots:
        write_json(copy / IMPORT_ROOTS, dict(sorted(roots.items())))


def with_whole_packages(sources: set[Source]) -> set[Source]:
    """A package on `sys.path`, such as a cloned repository's, may import its own modules by computed names."""
    whole = set(sources)
    for source in sources:
        if source.root and source.file.name == "__init__.py" and source.file.parent.parent == source.root:
            whole |= {Source(file, source.root) for file in source.file.parent.rglob("*.py")}
    return whole


def copy_sources(cfg: Config, target: Path, more: Iterable[Source] = ()) -> None:
    """Make `target` a competition folder with just the code of this config, and none of its secrets."""
    partial = target.with_name(f".{target.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    add_sources(cfg, partial, all_sources(cfg) | set(more))
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)


def add_sources(cfg: Config, target: Path, sources: set[Source]) -> None:
    """Those that `target` has already stay as they are."""
    with disk_errors(target):
        for source in with_whole_packages(sources):
            copy = target / place_of(cfg, source)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(scrub_source(read_source(source.file)), encoding="utf-8")
        note_import_roots(cfg, sources, target)
