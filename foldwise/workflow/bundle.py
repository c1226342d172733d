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
from foldwise.store.summary import SUMMARY
from foldwise.workflow import confinement
from foldwise.workflow.blend.record import SOURCE, Blend
from foldwise.workflow.copying import copy_folder, copy_settings
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.scratch import cleanup_pipe, private_folder, removed_if_killed
from foldwise.workflow.overwriting import checked_output
from foldwise.workflow.predict import load_members
from foldwise.workflow.predict.scored import require_weights, scored_checkpoint
from foldwise.workflow.readers import PathLike

# All that a bundle consists of.
_ABOUT = "bundle.json"
_LIB = "lib"
_RUN = "run"
_SCRIPT = "predict.py"
_ENTRIES = (_ABOUT, _LIB, _RUN, _SCRIPT)

_PACKAGE = Path(__file__).parents[1]
_MODEL_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR")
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
_CONFINED_TEXT = """import pathlib
import runpy

runpy.run_path({confinement!r})["confine"]({folders!r})
exec(compile(pathlib.Path({original!r}).read_bytes(), {original!r}, "exec"))
"""
_LOAD_BLEND_TEXT = """import sys

sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])

from foldwise.predictions.submission import own_to_submission
from foldwise.workflow.blend.record import Blend

own_to_submission(Blend.load(sys.argv[2]).config("test"))
"""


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

    With `trial`, a run of each member then predicts a few rows offline, with empty model caches and only the
    bundled code.
    `table_encoding` is that of the tables which the trial reads, if they are not UTF-8.
    """
    blend, experiments = load_members(run, table_encoding)
    folders = [experiment.path for experiment in experiments.values()]
    out = checked_output(out, entries=_ENTRIES, inputs=[("a member", path) for path in folders], experiments=folders)
    _require_replaceable(out, Path(run))
    require_weights(experiments.values(), in_a_blend=blend is not None)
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
        doubts = [_try(member, out) for member in members]
        if blend:
            doubts.append(_try_blend_source(out))
        made.doubts = [doubt for doubt in doubts if doubt]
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
            checkpoint = scored_checkpoint(run).absolute()
            checkpoints[copy.path / checkpoint.name] = checkpoint
            copy_settings(run, copy)  # logs and predictions stay behind
            if run.folder.assets.is_dir():
                copy_folder(run.folder.assets, copy.assets)
        listing[member.name] = {"runs": [run.name for run in runs], "versions": runs[0].manifest.versions}
    _copy_weights(checkpoints)
    if blend:
        blend.moved(folder / _RUN, {member.name: (member.place, member.experiment) for member in members}).save()
        copy_folder(blend.path / SOURCE, folder / _RUN / SOURCE)
    elif members[0].experiment.is_summed_up:  # it tells whose config makes the submission
        shutil.copyfile(members[0].experiment.path / SUMMARY, folder / _RUN / SUMMARY)
    shutil.copytree(_PACKAGE, folder / _LIB / "foldwise", ignore=shutil.ignore_patterns("__pycache__", "template"))
    (folder / _SCRIPT).write_text(_SCRIPT_TEXT, encoding="utf-8")
    write_json(folder / _ABOUT, {"format": FORMAT, "foldwise": __version__, "members": listing})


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
    """Have one of the member's runs predict from the bundle. Returns what went wrong."""
    flags = _trial_flags(member.experiment.options)
    if flags is None:
        return f"{member.name} was not tried, since none of its tables is here."
    with private_folder("bundle") as trial:
        _lay_out_trial(bundle, member.copy_of(member.experiment.representative.folder, bundle), trial)
        cause = _run_in_trial(trial, [*flags, "-o", str(trial / "out.csv")])
    if cause is None:
        return None
    return f"{member.name} did not predict from the bundle, offline. {cause}"


def _try_blend_source(bundle: Path) -> str | None:
    """The blend has a config and a `to_submission` of its own, which no member's trial loads."""
    with private_folder("bundle") as trial:
        script = trial / "load_blend.py"
        script.write_text(_LOAD_BLEND_TEXT, encoding="utf-8")
        _write_confined(trial / _SCRIPT, script, [bundle, trial])
        cause = _run_in_trial(trial, [str((bundle / _LIB).absolute()), str(bundle / _RUN)])
    if cause is None:
        return None
    return f"The blend's own config did not load from the bundle, offline. {cause}"


def _run_in_trial(trial: Path, arguments: list[str]) -> str | None:
    """In the working folder, from which the paths of the data count. Returns why it failed."""
    environment = os.environ | dict.fromkeys(_MODEL_CACHES, str(trial / "cache")) | {"HF_HUB_OFFLINE": "1"}
    ended = _run_before_cleanup([sys.executable, str(trial / _SCRIPT), *arguments], env=environment)
    if ended.returncode == 0:
        return None
    return ended.stderr.strip().removeprefix("error: ")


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


def _lay_out_trial(bundle: Path, run: RunFolder, trial: Path) -> None:
    """Make `trial` a bundle with just this run of `bundle`, whose scripts can import none of the user's other code."""
    copy = RunFolder(trial / _RUN / run.path.name, run.seed)
    copy_folder(run.source, copy.source)
    for entry in run.entries():
        if entry != run.source:
            (copy.path / entry.name).symlink_to(entry.absolute())
    (trial / _LIB).symlink_to((bundle / _LIB).absolute())
    _write_confined(trial / _SCRIPT, bundle / _SCRIPT, [bundle, trial])
    _write_confined(copy.source / "train.py", run.source / "train.py", [bundle, trial])


def _write_confined(script: Path, original: Path, folders: list[Path]) -> None:
    """A script that runs `original` as if that lay in its place, and that may import only from these folders."""
    text = _CONFINED_TEXT.format(
        confinement=confinement.__file__,
        folders=[str(folder.absolute()) for folder in (*folders, _PACKAGE)],
        original=str(original.absolute()),
    )
    script.write_text(text, encoding="utf-8")
