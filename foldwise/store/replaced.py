"""Runs come back from `replaced/` when their settings are wanted again, and predictions when making new ones failed."""

import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from foldwise.core.console import notify
from foldwise.core.errors import UsageError
from foldwise.predictions.table.storage import files_of
from foldwise.store.plan import Found, Wanted, make_plan
from foldwise.store.run_folder import REPLACED, RunFolder


def recover_from_a_kill(folder: RunFolder) -> None:
    """The caller holds the run's lock, here and below."""
    _finish_return(folder)
    _restore_predictions(folder)


def bring_back_if_wanted(wanted: Wanted, folder: RunFolder) -> None:
    """Whatever is in its place moves aside."""
    if not folder.moved_aside():
        return
    plan = make_plan(wanted, Found.on_disk(folder, wanted))
    earlier = find_earlier_run(wanted, folder) if plan.replaces else None
    if earlier is None:
        return
    if folder.entries():
        moved_to = folder.move_aside(folder.entries())
        notify(f"The files of seed {folder.seed} are moved to {moved_to}: {plan.reason}.")
    notify(f"Seed {folder.seed} ran with these settings before, and comes back from {earlier.path}.")
    earlier.path.rename(_returning(folder))
    _finish_return(folder)


def find_earlier_run(wanted: Wanted, folder: RunFolder) -> RunFolder | None:
    """One that has the wanted settings, and has come some way. A finished one before others, and then the latest."""
    if not wanted.train or wanted.resume == "never":
        return None
    usable = []
    for aside in folder.moved_aside():
        if not aside.log.exists():  # only earlier predictions
            continue
        try:
            found = Found.on_disk(aside, wanted)
            is_wanted = not make_plan(replace(wanted, resume="auto"), found).replaces
        except UsageError:  # it is damaged, or has lost its weights
            continue
        if is_wanted and (found.trained or found.has_states):
            usable.append(found)
    if not usable:
        return None
    return max(usable, key=lambda found: (found.finished, found.trained)).folder


def _finish_return(folder: RunFolder) -> None:
    """Also of one that a kill cut short."""
    returning = _returning(folder)
    if not returning.is_dir():
        return
    move_back(RunFolder(returning, folder.seed), folder)
    manifest = folder.read_manifest()
    if manifest:
        folder.write_manifest(replace(manifest, placed=time.time()))


def _restore_predictions(folder: RunFolder) -> None:
    """A finished run that was killed while it predicted again is finished once more."""
    manifest = folder.read_manifest()
    if manifest is None or folder.finished:
        return
    own = {}
    for aside in folder.moved_aside():
        with suppress(UsageError):  # damaged
            earlier = aside.read_manifest()
            if earlier and earlier.id == manifest.id and aside.finished and not aside.log.exists():
                own[earlier.placed] = aside
    if own:
        remove(predictions_of(folder))
        move_back(own[max(own)], folder)


def predictions_of(folder: RunFolder) -> list[Path]:
    """What predicting writes, the result first."""
    files = [folder.result, folder.submission, folder.config, folder.source]
    for stage in ("val", "test"):
        files += [folder.outputs(stage), *files_of(folder.predictions(stage))]
    return [file for file in files if file.exists()]


def remove(entries: list[Path]) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def move_back(aside: RunFolder, folder: RunFolder) -> None:
    """The manifest first, and last the result, which says that the run is whole."""
    for entry in reversed(aside.entries()):
        entry.replace(folder.path / entry.name)
    if any(aside.path.iterdir()):  # files that the user put there
        aside.path.rename(aside.path.with_name(f"{time.strftime('%Y%m%d-%H%M%S')}-left"))
    else:
        aside.path.rmdir()


def _returning(folder: RunFolder) -> Path:
    return folder.path / REPLACED / f".returning_seed{folder.seed}"
