"""What goes into a blend: experiments, and the OOF and test files of models that were trained elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from foldwise.config.options import Config, as_list
from foldwise.core.console import warn
from foldwise.core.errors import UsageError
from foldwise.predictions.keys import positions_of
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.table import Predictions
from foldwise.predictions.truth import Truth
from foldwise.workflow.blend.columns import (
    Origins,
    columns_to_blend,
    match_columns,
    member_values,
    read_outside,
    read_outside_test,
    without_true_targets,
)
from foldwise.workflow.experiments import Experiment, is_blend, short_names

File = str | Path


@dataclass(frozen=True)
class ExperimentMember:
    name: str
    experiment: Experiment

    @property
    def has_test(self) -> bool:
        return self.experiment.has_test

    def read_oof(self, cfg: Config) -> Predictions:
        id_col = self.experiment.options.id_col
        if id_col != cfg.id_col:
            raise UsageError(f"{self.experiment.path} has id_col {id_col}, and not {cfg.id_col}.")
        return self.experiment.read_oof()

    def read_test(self, origins: Origins, cfg: Config) -> Predictions:
        return self.experiment.test_from_runs()


@dataclass(frozen=True)
class OutsideMember:
    name: str
    oof: Path
    test: Path | None = None

    @property
    def has_test(self) -> bool:
        return self.test is not None

    def read_oof(self, cfg: Config) -> Predictions:
        return read_outside(self.oof, cfg)

    def read_test(self, origins: Origins, cfg: Config) -> Predictions:
        assert self.test
        return read_outside_test(self.test, origins, cfg)


Member = ExperimentMember | OutsideMember


def gather_members(
    runs: Sequence[File], outside: Sequence[File | Sequence[File]], table_encoding: str | None
) -> list[Member]:
    """The experiments first."""
    folders = [Path(run) for run in runs]
    pairs = [list(map(Path, as_list(files))) for files in outside]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise UsageError("--outside takes an OOF file and then its test file. Give the flag again for each model.")
    for folder in folders:
        if folder.is_file():
            raise UsageError(f"{folder} is a file. Give another model's predictions as --outside OOF TEST.")
        if is_blend(folder):
            raise UsageError(f"{folder} is a blend, whose weights have seen every fold. Name its members instead.")
    paths = folders + [pair[0] for pair in pairs]
    if not paths:
        raise UsageError("Name the experiments to blend.")
    places = [path.resolve() for path in paths]
    for path in paths:
        if places.count(path.resolve()) > 1:
            raise UsageError(f"{path} is named twice.")

    names = dict(zip(paths, short_names(paths), strict=True))
    members: list[Member] = []
    for folder in folders:
        experiment = Experiment.load(folder, table_encoding=table_encoding).require_finished()
        members.append(ExperimentMember(names[folder], experiment))
    for pair in pairs:
        members.append(OutsideMember(names[pair[0]], *pair))
    return members


class Stack:
    """All members' OOF predictions, beside the table's rows. The first member decides the rows and the columns."""

    def __init__(self, members: list[Member], cfg: Config, truth: Truth, ranks: bool) -> None:
        if not cfg.id_col:
            raise UsageError("Blending joins predictions by id, so the config must set id_col.")
        self._cfg = cfg
        self._ranks = ranks
        oof = members[0].read_oof(cfg)
        oof.require_unique_ids()
        self._first_name = oof.name
        oof, self.rows = _beside_the_table(members[0], oof, truth)
        self.first_of_id = ~oof.ids.duplicated().to_numpy()  # the table may have several rows for an id

        if isinstance(members[0], ExperimentMember):
            self.columns = oof.numeric_columns
            self.folds = oof.folds
            self._ids_and_text = oof.frame.drop(columns=[*self.columns, "fold"])
        else:
            self.columns = columns_to_blend(without_true_targets(oof, self.rows, cfg), cfg)
            self.folds = _folds_of_outside(oof, self.rows)
            self._ids_and_text = oof.frame[[cfg.id_col]]
        if not self.columns:
            raise UsageError(f"{oof.name} has no numeric predictions to blend.")
        self._layout = Predictions.without_rows(self.columns, cfg)

        self.values = np.empty((len(members), len(self.rows), len(self.columns)))
        self.origins: list[Origins] = []  # of each member
        self._fill(members, oof)

    def predictions(self, values: np.ndarray) -> Predictions:
        """Values for these rows and columns, with the ids and any text of the first member."""
        frame = pd.concat([self._ids_and_text, pd.DataFrame(values, columns=self.columns)], axis=1)
        return Predictions(frame, self._cfg.id_col, self._layout.roles, self._first_name)

    def _fill(self, members: list[Member], oof: Predictions) -> None:
        """One member is in memory at a time, starting with `oof`, the first one's."""
        cfg = self._cfg
        rows = self.rows
        row_of_id: slice | np.ndarray = slice(None)
        if not self.first_of_id.all():
            oof = oof.take(self.first_of_id)
            rows = rows[self.first_of_id]
            row_of_id = positions_of(self.rows[cfg.id_col], rows[cfg.id_col])

        for place, member in enumerate(tqdm(members, "reading", disable=None, leave=False, delay=2)):
            if place > 0:
                oof = member.read_oof(cfg).align(rows[cfg.id_col], self._first_name)
            if "fold" in oof.frame and not _same_split(oof.folds, self.folds[self.first_of_id]):
                warn(f"{oof.name} has other folds than the blend, so held_out_score may be too good.")
            if isinstance(member, OutsideMember):
                oof = without_true_targets(oof, rows, cfg)
            origins = match_columns(oof, self._layout, cfg)
            self.origins.append(origins)
            self.values[place] = member_values(oof, origins, self._ranks)[row_of_id]
            self._check_probabilities(self.values[place], oof.name)

    def _check_probabilities(self, values: np.ndarray, name: str) -> None:
        metric = find_metric(self._cfg.metric)
        if not metric or not metric.needs_true_probabilities:
            return
        are_scored = np.isin(self.columns, self._layout.columns_of_all(as_list(self._cfg.target_cols)))
        if (np.abs(values[:, are_scored] - 0.5) > 0.5 + 1e-6).any():
            raise UsageError(f"{name} has values outside 0 to 1, and {self._cfg.metric} needs probabilities.")


def _beside_the_table(member: Member, oof: Predictions, truth: Truth) -> tuple[Predictions, pd.DataFrame]:
    try:
        return truth.pair(oof)
    except UsageError as error:
        if isinstance(member, ExperimentMember) and member.experiment.changed_table:
            table = member.experiment.changed_table
            raise UsageError(f"{error} {table} has changed since its runs were made. Run its cv again.") from None
        raise


def _folds_of_outside(oof: Predictions, rows: pd.DataFrame) -> np.ndarray:
    if "fold" in rows:
        return rows["fold"].to_numpy()
    if "fold" in oof.frame:
        return oof.folds
    return np.zeros(len(rows), int)


def _same_split(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether the rows are divided alike, however the folds are numbered."""
    if np.array_equal(one, other):
        return True
    pairs = pd.DataFrame({"one": one, "other": other}).drop_duplicates()
    return pairs["one"].is_unique and pairs["other"].is_unique
