"""The modules that only a running train.py knows of: those that code imports late, or by a computed name.

The manifest notes where each lies, so that any command can tell whether it has changed.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from foldwise.config.options import Config
from foldwise.config.plugins import search_path
from foldwise.store import sources
from foldwise.store.identity.code import file_meaning
from foldwise.store.identity.values import HASHED, IMPORT
from foldwise.store.records import Fingerprint, Manifest
from foldwise.store.source_copies import add_sources
from foldwise.store.sources import Source


def with_recorded_imports(cfg: Config, fingerprint: Fingerprint, manifest: Manifest) -> Fingerprint:
    now = {name: HASHED + file_meaning(source.file) for name, source in recorded_imports(cfg, manifest).items()}
    weights = {name: meaning for name, meaning in now.items() if name in manifest.parts.weights}
    score = {name: meaning for name, meaning in now.items() if name not in weights}
    known = fingerprint.weights.keys() | fingerprint.outputs.keys()
    score = {name: meaning for name, meaning in score.items() if name not in known}
    return replace(fingerprint, weights=weights | fingerprint.weights, score=score | fingerprint.score)


def recorded_imports(cfg: Config, manifest: Manifest) -> dict[str, Source]:
    """Those that are still there, by their names in the fingerprint."""
    found = {}
    for name, (place, file) in manifest.imports.items():
        root = cfg.project_dir / place
        source = Source(root / file)
        if root not in search_path(cfg.project_dir):
            source = Source(root.resolve() / file, root.resolve())
        if source.file.is_file():
            found[name] = source
    return found


def note_imports(cfg: Config, manifest: Manifest, saved_source: Path) -> Manifest:
    """Add what this process has imported by now to the manifest, and to the saved source."""
    training = {source for source in sources.training_sources(cfg) if source.root} | sources.imported_otherwise(cfg)
    scoring = {source for source in sources.scoring_sources(cfg) if source.root}
    add_sources(cfg, saved_source, training | scoring)
    weights, score = _meanings(cfg, training), _meanings(cfg, scoring)
    places = {}
    for source in training | scoring:
        root = _root_of(cfg, source)
        places[_name_of(cfg, source)] = [_place_of_root(cfg, root), source.file.relative_to(root).as_posix()]
    return replace(
        manifest,
        parts=replace(manifest.parts, weights=weights | manifest.parts.weights, score=score | manifest.parts.score),
        predicted_with=weights | score | manifest.predicted_with,
        imports=manifest.imports | places,
    )


def _meanings(cfg: Config, code: Iterable[Source]) -> dict[str, str]:
    return {_name_of(cfg, source): HASHED + file_meaning(source.file) for source in code}


def _name_of(cfg: Config, source: Source) -> str:
    return f"{IMPORT}{Source(source.file, _root_of(cfg, source)).module}"


def _root_of(cfg: Config, source: Source) -> Path:
    if source.root:
        return source.root
    folders = [folder for folder in search_path(cfg.project_dir) if source.file.is_relative_to(folder)]
    return max(folders, key=lambda folder: len(folder.parts), default=source.file.parent)


def _place_of_root(cfg: Config, root: Path) -> str:
    """From the competition folder, if it lies in that."""
    for folder in (cfg.project_dir, Path.cwd()):
        if root.is_relative_to(folder):
            return root.relative_to(folder).as_posix()
    return os.fspath(root)
