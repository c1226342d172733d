"""Copies of what a run needs in order to predict, for blends and bundles. Its secrets are blanked already."""

import shutil
from pathlib import Path

from foldwise.core.files import disk_errors, read_json, write_json
from foldwise.store.run_folder import RunFolder
from foldwise.store.runs import StoredRun
from foldwise.workflow.jobs.project import ProjectSpec


def copy_folder(folder: Path, target: Path) -> None:
    with disk_errors(target):
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def copy_settings(run: StoredRun, copy: RunFolder) -> None:
    """The config, the result, the whole source, and last the manifest, which shows that the copy is whole."""
    copy_folder(ProjectSpec.saved_with(run.folder).folder, copy.source)
    with disk_errors(copy.path):
        shutil.copyfile(run.folder.config, copy.config)
        shutil.copyfile(run.folder.result, copy.result)
    # In its stored format. These two are not the file's for predictions that format 1 moved aside with no manifest.
    command = {"config": run.manifest.config, "overrides": run.manifest.overrides}
    write_json(copy.manifest, read_json(run.folder.manifest) | command)
