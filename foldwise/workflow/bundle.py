"""A folder that predicts offline: weights, assets, each run's saved source, and the foldwise package."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foldwise import __version__
from foldwise.core.errors import FoldwiseError, UsageError
from foldwise.core.files import PARTIAL, disk_errors, write_json
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.project import ProjectSpec
from foldwise.workflow.predict import PathLike, load_members
from foldwise.workflow.predict.runs import final_checkpoint

_PACKAGE = Path(__file__).parents[1]
_ABOUT = "bundle.json"
_NO_CACHES = shutil.ignore_patterns("__pycache__")
_TRIAL_ROWS = 8
_SCRIPT = '''"""Predict with the runs in this folder. It needs no network, and foldwise need not be installed.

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


def bundle(run: PathLike, out: PathLike, trial: bool = True) -> Bundle:
    """Write the bundle of an experiment or a blend. It replaces an earlier one in `out`, and no other file.

    With `trial`, a run of each member then predicts a few rows offline, with empty model caches.
    """
    run, out = Path(run), Path(out)
    blend, members = load_members(run)
    if out.exists() and not (out.is_dir() and (_is_bundle(out) or not any(out.iterdir()))):
        raise UsageError(f"{out} exists and is no bundle, so nothing was written. Name a new folder.")
    if run.resolve().is_relative_to(out.resolve()):
        raise UsageError(f"{run} lies in {out}, which would be replaced. Name another folder.")
    places = {name: f"member{number}" if blend else "" for number, name in enumerate(members)}

    made = out.resolve().parent / f".{out.resolve().name}.{os.getpid()}{PARTIAL}"
    try:
        with disk_errors(out):
            _copy_runs({made / "run" / places[name]: member for name, member in members.items()})
            if blend:
                blend.moved(made / "run", places).save()
                shutil.copytree(run / "source", made / "run/source", ignore=_NO_CACHES)
            shutil.copytree(_PACKAGE, made / "lib/foldwise", ignore=shutil.ignore_patterns("__pycache__", "template"))
            (made / "predict.py").write_text(_SCRIPT, encoding="utf-8")
            listing = {
                name: {"runs": [run.name for run in member.runs], "versions": member.runs[0].manifest.versions}
                for name, member in members.items()
            }
            write_json(made / _ABOUT, {"format": FORMAT, "foldwise": __version__, "members": listing})
            size = sum(file.stat().st_size for file in made.rglob("*") if file.is_file())
            _move_in(made, out)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(made, ignore_errors=True)

    tried = (_try(name, member, out, places[name]) for name, member in members.items() if trial)
    count = sum(len(member.runs) for member in members.values())
    return Bundle(out, count, size, list(blend.outside) if blend else [], [doubt for doubt in tried if doubt])


def _is_bundle(folder: Path) -> bool:
    return (folder / _ABOUT).is_file() and "foldwise" in read_stored(folder / _ABOUT)


def _copy_runs(experiments: Mapping[Path, Experiment]) -> None:
    """What was saved with a run has its secrets blanked already. Logs and predictions stay behind."""
    weights = []
    for target, experiment in experiments.items():
        for run in experiment.runs:
            files, folder, checkpoint = run.folder, target / run.folder.path.name, final_checkpoint(run)
            weights += [checkpoint, folder / checkpoint.name]
            folder.mkdir(parents=True, exist_ok=True)
            for file in (files.manifest, files.config, files.result):
                shutil.copyfile(file, folder / file.name)
            for tree in (ProjectSpec.saved_with(files).folder, *filter(Path.is_dir, [files.assets])):
                shutil.copytree(tree, folder / tree.name, ignore=_NO_CACHES)
    # From the folder that holds this package, so that it is found even where it is not installed.
    command = [sys.executable, "-m", "foldwise.engine.checkpoint.strip", *map(str, weights)]
    stripped = subprocess.run(command, cwd=_PACKAGE.parent, capture_output=True, text=True)
    if stripped.returncode:
        kind = UsageError if stripped.returncode == UsageError.status else FoldwiseError
        raise kind(stripped.stderr.strip() or f"Copying the weights ended with status {stripped.returncode}.")


def _move_in(made: Path, out: Path) -> None:
    """Other files in an earlier bundle, such as Kaggle's dataset-metadata.json, stay."""
    if not out.exists():
        made.rename(out)
        return
    (earlier := made / "earlier").mkdir()
    for name in (_ABOUT, "lib", "run", "predict.py"):
        if (out / name).exists():
            shutil.move(out / name, earlier)
        shutil.move(made / name, out)


def _try(name: str, experiment: Experiment, out: Path, place: str) -> str | None:
    """What goes wrong when the member's first run predicts from the bundle."""
    options, first = experiment.options, experiment.runs[0].folder
    tables = [options.test_df, options.val_df, options.train_df]
    table = next((path for path in tables if isinstance(path, str) and os.path.isfile(path)), None)
    if table is None:
        return f"{name} was not tried, since none of its tables is here."
    with tempfile.TemporaryDirectory(prefix="foldwise-bundle-") as temporary:
        trial = Path(temporary)
        (trial / "run" / first.path.name).mkdir(parents=True)
        for entry in (out / "run" / place / first.path.name).glob(f"*_seed{first.seed}*"):
            (trial / "run" / first.path.name / entry.name).symlink_to(entry.absolute())
        (trial / "lib").symlink_to((out / "lib").absolute())
        shutil.copyfile(out / "predict.py", trial / "predict.py")
        caches = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"), str(trial / "cache"))
        flags = ["--test_df", table, "--row_limit", str(_TRIAL_ROWS), "-o", str(trial / "out.csv")]
        if table == options.test_df and os.path.isfile(options.sample_submission or ""):
            flags += ["--sample_submission", str(options.sample_submission)]
        command = [sys.executable, str(trial / "predict.py"), *flags]
        tried = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    cause = tried.stderr.strip().removeprefix("error: ")
    return f"{name} did not predict from the bundle, offline. {cause}" if tried.returncode else None
