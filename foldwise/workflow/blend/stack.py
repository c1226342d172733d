"""All members' OOF predictions side by side, and their blend for any weights."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from tqdm import tqdm

from foldwise.config.options import Config, as_list
from foldwise.core.console import warn
from foldwise.core.errors import UsageError
from foldwise.predictions.keys import positions_of
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.table import Predictions
from foldwise.predictions.table.combining import cannot_combine
from foldwise.predictions.table.roles import Roles
from foldwise.predictions.truth import Truth
from foldwise.workflow.blend.climbing import weighted_sum
from foldwise.workflow.blend.columns import (
    Origins,
    columns_to_blend,
    match_by_name,
    match_columns,
    member_values,
    without_true_targets,
)
from foldwise.workflow.blend.members import ExperimentMember, Member, OutsideMember
from foldwise.workflow.blend.mixing import agreed_text, labels_and_arrays, mix, voted_columns


class Stack:
    """Beside the table's rows. The first member decides the rows and the columns."""

    def __init__(self, members: list[Member], cfg: Config, truth: Truth, ranks: bool) -> None:
        if not cfg.id_col:
            raise UsageError("Blending joins predictions by id, so the config must set id_col.")
        self._cfg = cfg
        self._ranks = ranks
        oof = members[0].read_oof(cfg)
        oof.require_unique_ids()
        oof, self.rows = _beside_the_table(members[0], oof, truth)
        self.first_of_id = ~oof.ids.duplicated().to_numpy()  # the table may have several rows for an id

        self._left_out: tuple[str, ...] = ()
        self._texts: list[str] = []  # other columns, on which the members agree
        if isinstance(members[0], ExperimentMember):
            self.folds = oof.folds
            self._texts = oof.uncombinable_columns
            wanted = [name for name in oof.value_columns if name not in self._texts]
        else:
            self.folds = _folds_of_outside(oof, self.rows)
            oof = without_true_targets(oof, self.rows, cfg)
            wanted = columns_to_blend(oof, cfg)
        if not wanted:
            raise UsageError(f"{oof.name} has nothing that can be blended. {cannot_combine(oof.value_columns)}")
        self._first = oof
        self.arrays = [name for name in wanted if name in oof.array_columns]
        hard_labels = _hard_labels(oof, wanted, cfg)
        self.other_columns = [name for name in wanted if name in self.arrays or name in hard_labels]
        if ranks:
            _refuse_ranks(oof, self.other_columns)
            self.other_columns = []
        self.columns = [name for name in wanted if name not in self.other_columns]  # of plain numbers
        self._layout = Predictions.without_rows(self.columns, cfg)
        self._layout = self._layout.with_roles(Roles(oof.classes))

        self.values = np.empty((len(members), len(self.rows), len(self.columns)))
        self.others: list[Predictions] = []  # each member's hard labels and arrays, if the blend has any
        self.origins: list[Origins] = []  # of each member
        self._fill(members, oof)
        self.roles = self._layout.roles
        if self.others:
            self.roles = Roles(self._layout.classes, voted_columns(self.others, hard_labels))
            self._move_averaged_labels()

    def blend(self, weights: np.ndarray, chosen: np.ndarray | None = None) -> Predictions:
        """With these weights, of the rows that `chosen` marks or of all."""
        rows: slice | np.ndarray = slice(None)
        if chosen is not None:
            rows = chosen
        values = weighted_sum(weights, (member[rows] for member in self.values))
        keys_and_text = self._first.frame[[*self._first.key_columns, *self._texts]].iloc[rows]
        parts = [keys_and_text.reset_index(drop=True), pd.DataFrame(values, columns=self.columns)]
        if self.others:
            parts.append(mix([other.take(rows) for other in self.others], weights.tolist(), self.roles.hard_labels))
        return Predictions(pd.concat(parts, axis=1), self._cfg.id_col, self.roles, self._first.name, self._left_out)

    def _fill(self, members: list[Member], oof: Predictions) -> None:
        """One member's numbers are in memory at a time, starting with `oof`, the first one's."""
        cfg = self._cfg
        rows = self.rows
        row_of_id: slice | np.ndarray = slice(None)
        if not self.first_of_id.all():
            row_of_id = positions_of(oof.ids, oof.ids[self.first_of_id])
            oof = oof.take(self.first_of_id)
            rows = rows[self.first_of_id]
        first = oof

        for place, member in enumerate(tqdm(members, "reading", disable=None, leave=False, delay=2)):
            if place > 0:
                oof = member.read_oof(cfg).align(first.ids, first.name)
            if "fold" in oof.frame and not _same_split(oof.folds, self.folds[self.first_of_id]):
                warn(f"{oof.name} has other folds than the blend, so held_out_score may be too good.")
            if isinstance(member, OutsideMember):
                oof = without_true_targets(oof, rows, cfg)
            origins = match_columns(oof, self._layout, cfg)
            self.values[place] = member_values(oof, origins, self._ranks)[row_of_id]
            self._check_probabilities(self.values[place], oof.name)
            is_one_column = not self.columns and len(self.other_columns) == 1
            other_origins = match_by_name(oof, self.other_columns, is_one_column and isinstance(member, OutsideMember))
            if other_origins:
                self.others.append(labels_and_arrays(oof, other_origins).take(row_of_id))
            self.origins.append({**origins, **other_origins})
            self._keep_agreed_text(first, oof)

    def _keep_agreed_text(self, first: Predictions, oof: Predictions) -> None:
        agreed = agreed_text(first, oof, self._texts)
        lost_targets = [name for name in self._texts if name not in agreed and name in as_list(self._cfg.target_cols)]
        if lost_targets:
            raise UsageError(f"{first.name} and {oof.name} cannot be blended. {cannot_combine(lost_targets)}")
        self._left_out += tuple(name for name in self._texts if name not in agreed)
        self._texts = agreed

    def _move_averaged_labels(self) -> None:
        """Where another member has fractions, the first one's labels are plain numbers too."""
        kept = [name for name in self.other_columns if name in self.arrays or name in self.roles.hard_labels]
        moved = [name for name in self.other_columns if name not in kept]
        if not moved:
            return
        self.values = np.concatenate([self.values, [other.numbers(moved) for other in self.others]], axis=2)
        self.columns += moved
        self.other_columns = kept
        self.others = [other.select(kept) for other in self.others if kept]

    def _check_probabilities(self, values: np.ndarray, name: str) -> None:
        metric = find_metric(self._cfg.metric)
        if not metric or not metric.needs_true_probabilities:
            return
        are_scored = np.isin(self.columns, self._layout.columns_of_all(as_list(self._cfg.target_cols)))
        if (np.abs(values[:, are_scored] - 0.5) > 0.5 + 1e-6).any():
            raise UsageError(f"{name} has values outside 0 to 1, and {self._cfg.metric} needs probabilities.")


def _hard_labels(first: Predictions, wanted: list[str], cfg: Config) -> Mapping[str, list[str]]:
    """By the blend's names. An outside file may have its lone column under any."""
    if len(wanted) == 1 and len(first.value_columns) == 1 and wanted[0] not in first.frame:
        renamed = first.frame.rename(columns={first.value_columns[0]: wanted[0]})
        return Predictions.from_frame(renamed, cfg).roles.hard_labels
    return first.roles.hard_labels


def _refuse_ranks(oof: Predictions, other_columns: list[str]) -> None:
    unranked = [name for name in other_columns if name in oof.frame and name not in oof.numeric_columns]
    if unranked:
        raise UsageError(f"Ranks need a number in each row, which {unranked[0]} has not. Use --method hill or mean.")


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
