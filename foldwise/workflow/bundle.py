"""A folder that predicts offline: weights, assets, each run's saved source, and the foldwise package."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldwise import __version__
from foldwise.config.options import Config
from foldwise.core.errors import FoldwiseError, UsageError
from foldwise.core.files import PARTIAL, disk_errors, write_json
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.run_folder import RunFolder
from foldwise.workflow.blend.record import SOURCE, Blend
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.project import ProjectSpec
from foldwise.workflow.jobs.scratch import cleanup_pipe, private_folder, removed_if_killed
from foldwise.workflow.overwriting import checked_output
from foldwise.workflow.predict import load_members
from foldwise.workflow.predict.runs import final_checkpoint
from foldwise.workflow.readers import PathLike

# All that a bundle consists of.
_ABOUT = "bundle.json"
_LIB = "lib"
_RUN = "run"
_SCRIPT = "predict.py"
_ENTRIES = (_ABOUT, _LIB, _RUN, _SCRIPT)

_PACKAGE = Path(__file__).parents[1]
_WITHOUT_CACHES = shutil.ignore_patterns("__pycache__")
_MODEL_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")
_TRIAL_ROWS = 8
_SCRIPT_TEXT = '''"""Predict with the runs in this folder. It needs no network, and foldwise need not be installed.

    python predict.py --test_df test.csv --sample_submission sample_submission.csv -o submission.csv

It takes the flags of `foldwise predict` (see --help). bundle.json lists the runs and their libraries' versions.
"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(HERE / "lib"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.getenv("PYTHONPATH")]))
    os.environ.update(HF_HUB_OFFLINE="1", NO_ALBUMENTATIONS_UPDATE="1", PYTHONDONTWRITEBYTECODE="1")

    from foldwise.cli import main

    sys.exit(main(["predict", str(HERE / "run"), *sys.argv[1:]]))
'''


@dataclass
class Bundle:
    folder: Path
    runs: int
    size: int  # in bytes
    outside: list[str]  # members of the blend whose predictions predict.py must be given
    doubts: list[str]  # what the trial found


@dataclass(frozen=True)
class _Member:
    name: str
    experiment: Experiment
    place: str  # its folder in run/; empty for an experiment that is bundled alone

    def copy_of(self, run: RunFolder, bundle: Path) -> RunFolder:
        return RunFolder(bundle / _RUN / self.place / run.path.name, run.seed)


def bundle(run: PathLike, out: PathLike, trial: bool = True, *, table_encoding: str | None = None) -> Bundle:
    """Write the bundle of an experiment or a blend. It replaces an earlier one in `out`, and no other file.

    With `trial`, a run of each member then predicts a few rows offline, with empty model caches.
    `table_encoding` is that of the tables which the trial reads, if they are not UTF-8.
    """
    blend, experiments = load_members(run, table_encoding)
    folders = [experiment.path for experiment in experiments.values()]
    out = checked_output(out, entries=_ENTRIES, inputs=[("a member", path) for path in folders], experiments=folders)
    _require_replaceable(out, Path(run))
    members = _members(experiments, in_a_blend=blend is not None)

    try:
        with disk_errors(out), _partial_folder(out.resolve()) as partial:
            _write(partial, blend, members)
            size = sum(file.stat().st_size for file in partial.rglob("*") if file.is_file())
            _move_in(partial, out)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None

    made = Bundle(out, sum(len(member.experiment.runs) for member in members), size, outside=[], doubts=[])
    if blend:
        made.outside = blend.outside
    if trial:
        for member in members:
            doubt = _try(member, out)
            if doubt:
                made.doubts.append(doubt)
    return made


def _require_replaceable(out: Path, run: Path) -> None:
    if out.exists():
        is_empty = out.is_dir() and not any(out.iterdir())
        is_bundle = (out / _ABOUT).is_file() and "foldwise" in read_stored(out / _ABOUT)
        if not is_empty and not is_bundle:
            raise UsageError(f"{out} exists and is no bundle, so nothing was written. Name a new folder.")
    if run.resolve().is_relative_to(out.resolve()):
        raise UsageError(f"{run} lies in {out}, which would be replaced. Name another folder.")


@contextmanager
def _partial_folder(out: Path) -> Iterator[Path]:
    """Beside `out`, and removed however this process ends. One that a power cut left goes with the next bundle."""
    for entry in out.parent.glob(f".*{PARTIAL}"):
        match = re.fullmatch(rf"\.{re.escape(out.name)}\.(\d{{1,9}}){re.escape(PARTIAL)}", entry.name)
        if match and not _is_another_live_process(int(match[1])):
            shutil.rmtree(entry, ignore_errors=True)
    partial = out.with_name(f".{out.name}.{os.getpid()}{PARTIAL}")
    with removed_if_killed(partial):
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _is_another_live_process(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return pid != os.getpid()


def _members(experiments: Mapping[str, Experiment], in_a_blend: bool) -> list[_Member]:
    members = []
    for number, (name, experiment) in enumerate(experiments.items()):
        place = ""
        if in_a_blend:
            place = f"member{number}"
        members.append(_Member(name, experiment, place))
    return members


def _write(folder: Path, blend: Blend | None, members: list[_Member]) -> None:
    checkpoints = {}  # the original of each copy
    listing = {}
    for member in members:
        runs = member.experiment.runs
        for run in runs:
            copy = member.copy_of(run.folder, folder)
            checkpoint = final_checkpoint(run)
            checkpoints[copy.path / checkpoint.name] = checkpoint
            _copy_settings_and_source(run.folder, copy)
        listing[member.name] = {"runs": [run.name for run in runs], "versions": runs[0].manifest.versions}
    _copy_weights(checkpoints)
    if blend:
        blend.moved(folder / _RUN, {member.name: member.place for member in members}).save()
        shutil.copytree(blend.path / SOURCE, folder / _RUN / SOURCE, ignore=_WITHOUT_CACHES)
    shutil.copytree(_PACKAGE, folder / _LIB / "foldwise", ignore=shutil.ignore_patterns("__pycache__", "template"))
    (folder / _SCRIPT).write_text(_SCRIPT_TEXT, encoding="utf-8")
    write_json(folder / _ABOUT, {"format": FORMAT, "foldwise": __version__, "members": listing})


def _copy_settings_and_source(run: RunFolder, copy: RunFolder) -> None:
    """What was saved with a run has its secrets blanked already. Logs and predictions stay behind."""
    copy.path.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run.manifest, copy.manifest)
    shutil.copyfile(run.config, copy.config)
    shutil.copyfile(run.result, copy.result)
    shutil.copytree(ProjectSpec.saved_with(run).folder, copy.source, ignore=_WITHOUT_CACHES)
    if run.assets.is_dir():
        shutil.copytree(run.assets, copy.assets, ignore=_WITHOUT_CACHES)


def _copy_weights(checkpoints: Mapping[Path, Path]) -> None:
    """Without the rest of each checkpoint. That needs torch, so a subprocess does it."""
    command = [sys.executable, "-m", "foldwise.engine.checkpoint.strip"]
    for copy, original in checkpoints.items():
        command += [str(original), str(copy)]
    # From the folder that holds this package, so that it is found even where it is not installed.
    ended = _run_before_cleanup(command, cwd=_PACKAGE.parent)
    message = ended.stderr.strip() or f"Copying the weights ended with status {ended.returncode}."
    if ended.returncode == UsageError.status:
        raise UsageError(message)
    if ended.returncode:
        raise FoldwiseError(message)


def _run_before_cleanup(command: list[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """After a kill of this process, the command writes on. Its folder is removed only once it has ended."""
    return subprocess.run(command, capture_output=True, text=True, pass_fds=[cleanup_pipe().write_end], **options)


def _move_in(partial: Path, out: Path) -> None:
    """Other files in an earlier bundle, such as Kaggle's dataset-metadata.json, stay."""
    if not out.exists():
        partial.rename(out)
        return
    earlier = partial / "earlier"  # is removed with `partial`
    earlier.mkdir()
    for name in _ENTRIES:
        if (out / name).exists():
            shutil.move(out / name, earlier)
        shutil.move(partial / name, out)


def _try(member: _Member, bundle: Path) -> str | None:
    """Have the member's first run predict from the bundle. Returns what went wrong."""
    flags = _trial_flags(member.experiment.options)
    if flags is None:
        return f"{member.name} was not tried, since none of its tables is here."
    with private_folder("bundle") as trial:
        _link_one_run(bundle, member.copy_of(member.experiment.runs[0].folder, bundle), trial)
        command = [sys.executable, str(trial / _SCRIPT), *flags, "-o", str(trial / "out.csv")]
        empty_caches = dict.fromkeys(_MODEL_CACHES, str(trial / "cache"))
        ended = _run_before_cleanup(command, env=os.environ | empty_caches)
    if ended.returncode == 0:
        return None
    cause = ended.stderr.strip().removeprefix("error: ")
    return f"{member.name} did not predict from the bundle, offline. {cause}"


def _trial_flags(options: Config) -> list[str] | None:
    """For a few rows of the test table, or else of a labelled one. None if no table is here."""
    candidates = (options.test_df, options.val_df, options.train_df)
    tables = [path for path in candidates if isinstance(path, str) and os.path.isfile(path)]
    if not tables:
        return None
    flags = ["--test_df", tables[0], "--row_limit", str(_TRIAL_ROWS)]
    if tables[0] == options.test_df and os.path.isfile(options.sample_submission or ""):
        flags += ["--sample_submission", str(options.sample_submission)]
    if options.table_encoding:
        flags += ["--table_encoding", options.table_encoding]
    return flags


def _link_one_run(bundle: Path, run: RunFolder, trial: Path) -> None:
    """Make `trial` a bundle with just this run of `bundle`."""
    fold = trial / _RUN / run.path.name
    fold.mkdir(parents=True)
    for entry in run.entries():
        (fold / entry.name).symlink_to(entry.absolute())
    (trial / _LIB).symlink_to((bundle / _LIB).absolute())
    shutil.copyfile(bundle / _SCRIPT, trial / _SCRIPT)  # through a link, it would find the whole bundle
