"""Which of a member's columns gives each of a blend's. Outside files name theirs in their own way."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.console import say
from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.classes import label_text, positive_class
from foldwise.predictions.keys import has_key, key_name
from foldwise.predictions.labels import read_labelled
from foldwise.predictions.table import Predictions
from foldwise.predictions.table.roles import Roles, as_in_format_1, in_sorted_order

_CELLS_LOOKED_AT = 100  # to tell whether a column holds numbers


@dataclass(frozen=True)
class Origin:
    """A member's column, as it gives one of the blend's."""

    column: str
    one_minus: bool = False  # it holds the probability of the other class

    @classmethod
    def from_json(cls, content: Any) -> "Origin":
        if isinstance(content, str):
            return cls(content)
        return cls(content["one_minus"], one_minus=True)

    def to_json(self) -> str | dict[str, str]:
        if self.one_minus:
            return {"one_minus": self.column}
        return self.column


Origins = Mapping[str, Origin]  # by the blend's column


def member_values(member: Predictions, origins: Origins, ranks: bool = False) -> np.ndarray:
    """A member's predictions in the blend's columns. Ranks are within the table, from 0 to 1. Ties share one."""
    values = np.empty((len(member), len(origins)))
    for place, origin in enumerate(origins.values()):
        numbers = _finite_numbers(member, origin.column)
        if ranks:
            numbers = (numbers.rank() - 0.5) / len(numbers)
        if origin.one_minus:
            numbers = 1 - numbers
        values[:, place] = numbers
    return values


def column_of(member: Predictions, column: str) -> pd.Series:
    if column not in member.frame:
        raise UsageError(f"{member.name} has no column {column}, which its OOF has. It has {first_few(member.frame)}.")
    return member.frame[column]


def _finite_numbers(member: Predictions, column: str) -> pd.Series:
    cells = column_of(member, column)
    if column in member.array_columns:
        raise UsageError(f"{member.name} has arrays in {column}, where the blend's first member has numbers.")
    numbers = _as_numbers(cells)
    wrong = ~np.isfinite(numbers)
    if wrong.any():
        raise UsageError(
            f"{member.name} has no finite number for {column} in {wrong.sum():,} row(s), the first being "
            f"{key_name(member.id_col)} {member.ids[wrong].iloc[0]} with {str(cells[wrong].iloc[0])!r}."
        )
    return numbers


def _as_numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce").astype(float)


def read_outside(path: Path, cfg: Config) -> Predictions:
    """Another model's file, whose key columns may be spelled in another letter case."""
    read = partial(
        read_labelled, cfg, path, text_cols=(), label_cols=as_list(cfg.target_cols), encoding=cfg.table_encoding
    )
    frame = read(cfg.id_col)
    names = {}
    for name in as_list(cfg.id_col):
        own = _find_column(name, frame.columns)
        if own is None:
            raise UsageError(f"{path} has no column {name} to join by. It has {first_few(frame)}.")
        names[own] = name
    if not has_key(frame, cfg.id_col):
        frame = read(list(names)).rename(columns=names)
    return _outside_predictions(frame, cfg, str(path))


def _outside_predictions(frame: pd.DataFrame, cfg: Config, name: str) -> Predictions:
    """The order of another model's columns does not tell the positive class."""
    found = Predictions.from_frame(frame, cfg, name)
    return found.with_roles(in_sorted_order(found.roles, cfg, listed_first=True))


def read_outside_test(path: Path, origins: Origins, roles: Roles | None, cfg: Config) -> Predictions:
    """An outside member's test file, with the column names of its OOF file: it is often a submission, with others.

    `roles` are the blend's, and None for one of format 1.
    """
    test = read_outside(path, cfg)
    needed = {column: origin.column for column, origin in origins.items() if not origin.one_minus}
    if all(in_the_oof in test.frame for in_the_oof in needed.values()):
        return test
    if all(column in test.frame for column in needed):
        renamed = {in_the_oof: test.frame[column].to_numpy() for column, in_the_oof in needed.items()}
    else:
        blend = Predictions.without_rows(list(origins), cfg)
        found = match_columns(test, blend.with_roles(roles or as_in_format_1(blend.roles, cfg)), cfg)
        values = member_values(test, {column: found[column] for column in needed})
        renamed = dict(zip(needed.values(), values.T, strict=True))
    return _outside_predictions(test.frame[test.key_columns].assign(**renamed), cfg, test.name)


def without_true_targets(oof: Predictions, rows: pd.DataFrame, cfg: Config) -> Predictions:
    """An outside OOF often has them, under the very names that predictions are looked for by."""
    targets = [target for target in as_list(cfg.target_cols) if target in rows]
    columns = _columns_of_numbers(oof)
    has_spare_columns = len(columns) > len(targets)
    true_columns = set()
    for column in columns:
        for target in targets:
            roughly = has_spare_columns and column.casefold() == target.casefold()
            if is_numeric_dtype(rows[target]) and _equals_truth(oof.frame[column], rows[target], roughly):
                true_columns.add(column)
    for target in targets:
        if target in oof.frame and not is_numeric_dtype(rows[target]):
            labelled = rows[target].notna().to_numpy()
            if np.array_equal(oof.frame[target][labelled].map(label_text), rows[target][labelled].map(label_text)):
                true_columns.add(target)
    if not true_columns:
        return oof
    return _outside_predictions(oof.frame.drop(columns=list(true_columns)), cfg, oof.name)


def _equals_truth(column: pd.Series, target: pd.Series, roughly: bool) -> bool:
    """`roughly` allows for a truth that was rounded, or of which a few rows have been fixed since."""
    own = _as_numbers(column).to_numpy()
    truth = _as_numbers(target).to_numpy()
    known = np.isfinite(own) & np.isfinite(truth)
    if not known.any():
        return False
    truth = truth[known]
    errors = np.abs(own[known] - truth)
    if roughly:
        return bool(np.mean(errors <= 0.01 * truth.std()) >= 0.9)
    return bool((errors <= 1e-6 * (truth.std() + np.abs(truth))).all())


def columns_to_blend(outside: Predictions, cfg: Config) -> list[str]:
    """The blend's columns when its first member is an outside file."""
    columns = []
    for target in as_list(cfg.target_cols):
        columns += outside.columns_of(target) or [target]
    return columns or _columns_of_numbers(outside)


def match_columns(member: Predictions, blend: Predictions, cfg: Config) -> Origins:
    """For each numeric column of `blend`. A match that is not plain from the names is said."""
    wanted = blend.numeric_columns
    if all(column in member.frame for column in wanted):
        return {column: Origin(column) for column in wanted}

    targets = as_list(cfg.target_cols)
    bare_classes = {}
    if len(targets) == 1 and targets[0] in blend.classes:
        bare_classes = dict(zip(blend.columns_of(targets[0]), blend.classes[targets[0]], strict=True))
    own = _columns_of_numbers(member)
    by_name = {}
    for column in wanted:
        found = _find_column(column, own) or _find_column(bare_classes.get(column, column), own)
        if found:
            by_name[column] = Origin(found)
    if len(by_name) == len(wanted):
        return by_name

    if len(targets) == 1:
        origins = _match_single_column(member, blend, targets[0], by_name)
        if origins:
            return origins
    raise UsageError(
        f"{member.name} lacks the predictions {first_few(column for column in wanted if column not in by_name)}. "
        f"Besides ids, folds and true targets it has numbers in {first_few(own) or 'no column'}."
    )


def match_by_name(member: Predictions, wanted: list[str], alone: bool) -> Origins:
    """For hard labels and arrays. If the blend has that column `alone`, a single column of any name will do."""
    origins = {}
    for column in wanted:
        found = _find_column(column, member.value_columns)
        if found is None and alone and len(member.value_columns) == 1:
            found = member.value_columns[0]
            say(f"{member.name}: its column {found} is taken as {column}.")
        if found is None and column in member.classes:
            raise UsageError(
                f"{member.name} has a probability for each class of {column}, and the blend's first member only a "
                "label. Have its postprocess return the probabilities too."
            )
        if found is None:
            raise UsageError(f"{member.name} lacks the predictions {column}. It has {first_few(member.value_columns)}.")
        origins[column] = Origin(found)
    return origins


def _match_single_column(member: Predictions, blend: Predictions, target: str, by_name: Origins) -> Origins:
    """For one numeric or binary target, a single column of any name will do. Empty if there is none such."""
    wanted = blend.numeric_columns
    own = _columns_of_numbers(member)
    single = _find_column(target, own)
    if not single and len(own) == 1:
        single = own[0]

    if len(wanted) == 1:
        single = _positive_column(member, target) or single
        if not single:
            return {}
        say(f"{member.name}: its column {single} is taken as {wanted[0]}.")
        return {wanted[0]: Origin(single)}

    taken_as = _positive_column(blend, target)
    if not single or not taken_as or len(wanted) != 2:
        return {}
    for column in wanted:
        if by_name.get(column) == Origin(single):  # it is named for a class, which may be the negative one
            taken_as = column
    if not _as_numbers(member.frame[single]).dropna().between(0, 1).all():
        raise UsageError(f"{member.name} must hold probabilities in {single}, from 0 to 1.")
    say(f"{member.name}: its column {single} is taken as {taken_as}.")
    return {column: Origin(single, one_minus=column != taken_as) for column in wanted}


def _positive_column(predictions: Predictions, target: str) -> str | None:
    classes = predictions.classes.get(target, [])
    if len(classes) != 2:
        return None
    return predictions.columns_of(target)[positive_class(classes)]


def _find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, or else the only one that differs from it in letter case."""
    alike = [column for column in columns if column.casefold() == name.casefold()]
    if name in alike:
        return name
    if len(alike) == 1:
        return alike[0]
    return None


def _columns_of_numbers(member: Predictions) -> list[str]:
    """One with a stray word among its numbers counts, so that the word is named later."""
    first_rows = member.frame.head(_CELLS_LOOKED_AT)
    columns = [column for column in member.value_columns if column not in member.array_columns]
    return [column for column in columns if _as_numbers(first_rows[column]).notna().any()]
