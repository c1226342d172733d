"""What goes into a blend: experiments, and the OOF and test files of models that were trained elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.console import say
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables import read_table
from foldwise.predictions.table import class_columns, positive_class
from foldwise.workflow.blend.record import ColumnMap, is_blend, member_values
from foldwise.workflow.experiments import Experiment, short_names

File = str | Path


@dataclass
class Member:
    name: str
    experiment: Experiment | None = None
    files: tuple[Path, ...] = ()  # an outside OOF, and perhaps its test predictions

    @property
    def has_test(self) -> bool:
        return self.experiment.has_test if self.experiment else len(self.files) > 1

    def label(self, stage: str) -> str:
        return str(self.experiment.path if self.experiment else self.files[stage == "test"])

    def oof(self, id_col: str, encoding: str | None) -> pd.DataFrame:
        if self.experiment is None:
            return _read_outside(self.files[0], id_col, encoding)
        if self.experiment.options.id_col != id_col:
            raise UsageError(f"{self.experiment.path} has id_col {self.experiment.options.id_col}, and not {id_col}.")
        return self.experiment.oof()


def gather_members(runs: Sequence[File], outside: Sequence[File | Sequence[File]]) -> list[Member]:
    pairs = [tuple(map(Path, as_list(files))) for files in outside]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise UsageError("--outside takes an OOF file and then its test file. Give the flag again for each model.")
    for run in map(Path, runs):
        if run.is_file():
            raise UsageError(f"{run} is a file. Give another model's predictions as --outside OOF TEST.")
        if is_blend(run):
            raise UsageError(f"{run} is a blend, whose weights have seen every fold. Name its members instead.")
    paths = [*map(Path, runs), *(pair[0] for pair in pairs)]
    if not paths:
        raise UsageError("Name the experiments to blend.")
    places = [path.resolve() for path in paths]
    if twice := [path for path, place in zip(paths, places, strict=True) if places.count(place) > 1]:
        raise UsageError(f"{twice[0]} is named twice.")
    names = short_names(paths)
    experiments = [
        Member(name, Experiment.load(run).require_finished()) for name, run in zip(names, runs, strict=False)
    ]
    return experiments + [Member(name, files=pair) for name, pair in zip(names[len(runs) :], pairs, strict=True)]


def read_outside_test(path: File, origins: ColumnMap, cfg: Config) -> pd.DataFrame:
    """An outside member's test file, with the column names of its OOF file: it is often a submission, with others."""
    id_col = str(cfg.id_col)
    table = _read_outside(Path(path), id_col, cfg.table_encoding)
    needed = {column: origin for column, origin in origins.items() if isinstance(origin, str)}
    if all(origin in table for origin in needed.values()):
        return table
    found = match_columns(table, list(origins), cfg, str(path))
    values = member_values(table, id_col, {column: found[column] for column in needed}, False, str(path))
    return table[[id_col]].assign(**dict(zip(needed.values(), values.T, strict=True)))


def _read_outside(path: Path, id_col: str, encoding: str | None) -> pd.DataFrame:
    """A table of predictions whose id column may be spelled in another letter case."""
    table = read_table(path, id_col, encoding=encoding)
    if id_col in table:
        return table
    own = _spelled(id_col, table.columns)
    if own is None:
        raise UsageError(f"{path} has no column {id_col} to join by. It has {first_few(table)}.")
    return read_table(path, own, encoding=encoding).rename(columns={own: id_col})


def _spelled(name: str, columns: Any) -> str | None:
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def predictions_in(table: pd.DataFrame, rows: pd.DataFrame, cfg: Config) -> pd.DataFrame:
    """An outside OOF less its true targets, which often stand under the very names that we look for."""
    columns = _columns_of_numbers(table, cfg)

    def is_truth(column: str, target: str) -> bool:
        own, truth = (pd.to_numeric(each, errors="coerce").to_numpy(float) for each in (table[column], rows[target]))
        known = np.isfinite(own) & np.isfinite(truth)
        if not known.any():
            return False
        errors, scale = np.abs(own - truth)[known], truth[known].std()
        if column.casefold() == target.casefold() and len(columns) > len(targets):  # even if rounded, or since mended
            return bool(np.mean(errors <= 0.01 * scale) >= 0.9)
        return bool((errors <= 1e-6 * (scale + np.abs(truth[known]))).all())

    targets = [target for target in as_list(cfg.target_cols) if target in rows]
    return table.drop(columns=[column for column in columns if any(is_truth(column, target) for target in targets)])


def _columns_of_numbers(table: pd.DataFrame, cfg: Config) -> list[str]:
    """One with a stray word among its numbers counts, so that the word is named later."""
    columns = (column for column in table if column not in (cfg.id_col, "fold"))
    return [column for column in columns if pd.to_numeric(table[column].head(100), errors="coerce").notna().any()]


def match_columns(table: pd.DataFrame, wanted: list[str], cfg: Config, name: str) -> dict[str, Any]:
    """Which of the table's columns gives each wanted one. What is not plain from the names is said."""
    if all(column in table for column in wanted):
        return {column: column for column in wanted}
    own = _columns_of_numbers(table, cfg)
    targets = as_list(cfg.target_cols)
    bare = f"{targets[0]}_" if len(targets) == 1 else ""
    found = {column: _spelled(column, own) or _spelled(column.removeprefix(bare), own) for column in wanted}
    if all(found.values()):
        return found

    if len(targets) == 1:
        theirs = class_columns(table, targets[0], cfg)
        ours = class_columns(pd.DataFrame(columns=wanted, dtype=float), targets[0], cfg)
        single = _spelled(targets[0], own) or (own[0] if len(own) == 1 else None)
        if len(theirs) == 2 and len(wanted) == 1:
            single = list(theirs.values())[positive_class(list(theirs))]
        if single and len(wanted) == 1:
            say(f"{name}: its column {single} is taken as {wanted[0]}.")
            return {wanted[0]: single}
        if single and len(ours) == len(wanted) == 2:
            positive = list(ours.values())[positive_class(list(ours))]
            positive = next((column for column in wanted if found[column] == single), positive)
            if not pd.to_numeric(table[single], errors="coerce").dropna().between(0, 1).all():
                raise UsageError(f"{name} must hold probabilities in {single}, from 0 to 1.")
            say(f"{name}: its column {single} is taken as {positive}.")
            return {column: single if column == positive else {"one_minus": single} for column in wanted}
    raise UsageError(
        f"{name} lacks the predictions {first_few(column for column in wanted if not found[column])}. "
        f"Besides ids, folds and true targets it has numbers in {first_few(own) or 'no column'}."
    )


def own_columns(table: pd.DataFrame, cfg: Config) -> list[str]:
    """The blend's columns when the first member is an outside file."""
    targets = as_list(cfg.target_cols)
    by_target = [list(class_columns(table, target, cfg).values()) or [target] for target in targets]
    return [column for columns in by_target for column in columns] or _columns_of_numbers(table, cfg)
