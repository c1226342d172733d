"""A blend's own copy of each run's settings and source, which outlives whatever happens to the experiment."""

from collections.abc import Iterable
from pathlib import Path

from foldwise.core.files import read_json, write_json
from foldwise.store.run_folder import RunFolder
from foldwise.store.runs import StoredRun
from foldwise.workflow.copying import copy_settings

MEMBERS = "members"
_ASSETS = "assets.json"


def kept_folder(blend: Path, stamp: str, seed: int) -> RunFolder:
    """It is not named as a fold is, so that no command takes it for an experiment."""
    return RunFolder(blend / MEMBERS / stamp, seed)


def keep_settings(runs: Iterable[StoredRun], blend: Path) -> None:
    """Weights and assets are large, so they stay with the run. The assets' names are noted."""
    for run in runs:
        kept = kept_folder(blend, run.record["stamp"], run.seed)
        assets = run.folder.assets
        files = [file for file in assets.rglob("*") if file.is_file() and file.parent.name != "__pycache__"]
        write_json(kept.path / _ASSETS, {"files": sorted(file.relative_to(assets).as_posix() for file in files)})
        copy_settings(run, kept)


def noted_assets(kept: RunFolder) -> list[str]:
    file = kept.path / _ASSETS
    if not file.exists():
        return []
    return read_json(file).get("files", [])
