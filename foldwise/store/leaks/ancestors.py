"""The record of an earlier run, or of a checkpoint."""

import ast
import os
from pathlib import Path

from foldwise.config.loading import for_fold
from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.core.files import read_json
from foldwise.predictions.splits import read_tables
from foldwise.store.identity import file_content
from foldwise.store.leaks.record import Record, record_file
from foldwise.store.leaks.rows import Rows
from foldwise.store.records import Manifest
from foldwise.store.run_folder import RunFolder, seed_of

_GENERATIONS_DERIVED = 10
_USES_THE_TABLES = ("tables = get_data(cfg)", "with fw.open_run(cfg, tables)")


def record_of_checkpoint(path: str | Path, generation: int = 0) -> Record:
    """Of a checkpoint, a resume state or a folder of states. Empty where it cannot be known."""
    path = Path(os.path.realpath(path))
    if path.is_dir():
        path = max(path.glob("step*.pth"), default=path)
    run = _run_that_holds(path)
    carried = Record.in_checkpoint(path)
    if carried is None:
        if run and not record_file(run).exists():
            return _derived(run, generation)
        return Record()
    if run and record_file(run).exists():
        whole = Record.load(record_file(run))
        if whole.for_checkpoint() == carried.for_checkpoint():  # or another run's file has been put there
            return whole
    return carried


def record_of_run(run: RunFolder) -> Record:
    if record_file(run).exists():
        return Record.load(record_file(run))
    return _derived(run, 0)


def _run_that_holds(checkpoint: Path) -> RunFolder | None:
    for entry in (checkpoint, checkpoint.parent):  # a state lies in its run's resume folder
        seed = seed_of(entry.name)
        if seed is not None:
            return RunFolder(entry.parent, seed)
    return None


def _derived(run: RunFolder, generation: int) -> Record:
    """A run of format 1 kept no record. It is made from those of its inputs that are sure to be unchanged."""
    manifest = run.read_manifest()
    if manifest is None or not run.config.exists() or generation > _GENERATIONS_DERIVED:
        return Record()
    cfg = Config(**read_json(run.config))
    tables = []
    if not manifest.inference_only and _is_unchanged(cfg, manifest, "train_df") and _kept_the_rows_as_read(run):
        only_training = {"train": False, "train_val": True, "val": False, "test": False}
        try:
            train = read_tables(Config(**vars(cfg) | only_training)).train
        except UsageError:  # in an encoding that it did not name, say
            train = None
        if train is not None:
            tables.append(Rows.of(cfg, train))
    if _is_unchanged(cfg, manifest, "pretrained_weights"):
        tables += record_of_checkpoint(str(for_fold(cfg, "pretrained_weights")), generation + 1).tables
    return Record.of(tables)


def _is_unchanged(cfg: Config, manifest: Manifest, key: str) -> bool:
    path = for_fold(cfg, key)
    if not path or not os.path.isfile(path):
        return False
    stored = [*as_list(manifest.parts.weights.get(key)), *manifest.parts.this_fold.values()]
    return file_content(path) in stored


def _kept_the_rows_as_read(run: RunFolder) -> bool:
    """Whether its utils.py and train.py took the rows of `read_tables`, with no filter of the user's."""
    try:
        utils = ast.parse((run.source / "utils.py").read_bytes())
        script = ast.unparse(ast.parse((run.source / "train.py").read_bytes()))
    except (OSError, SyntaxError):
        return False
    if "\n    ".join(_USES_THE_TABLES) not in script:
        return False
    for function in utils.body:
        if isinstance(function, ast.FunctionDef) and function.name == "get_data":
            return any(ast.unparse(statement) == "return fw.read_tables(cfg)" for statement in function.body)
    return False
