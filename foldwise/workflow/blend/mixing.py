"""The columns that a blend cannot hold as one block of numbers: arrays, and hard labels, which are voted on."""

from collections.abc import Mapping, Sequence

import pandas as pd
from pandas.api.types import is_numeric_dtype

from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.table import Predictions
from foldwise.predictions.table.roles import Roles
from foldwise.workflow.blend.columns import Origins, column_of


def labels_and_arrays(member: Predictions, origins: Origins) -> Predictions:
    """A member's key and these columns, under the blend's names."""
    columns = {name: column_of(member, origin.column) for name, origin in origins.items()}
    frame = member.frame[member.key_columns].assign(**columns)
    for name, column in columns.items():
        if column.hasnans and name not in member.array_columns:
            raise UsageError(f"{member.name} has no {name} for the ids {first_few(member.ids[column.isna()])}.")
    return Predictions(frame, member.id_col, name=member.name)


def voted_columns(parts: Sequence[Predictions], hard_labels: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The first member's hard labels, but for those where another member has fractions: numbers are averaged."""
    voted = {}
    for name in parts[0].value_columns:
        with_arrays = [part.name for part in parts if name in part.array_columns]
        if 0 < len(with_arrays) < len(parts):
            raise UsageError(f"Only {first_few(with_arrays)} of the members has arrays in {name}.")
        with_fractions = [part.name for part in parts if _has_fractions(part.frame[name])]
        if with_fractions and not all(is_numeric_dtype(part.frame[name]) for part in parts):
            raise UsageError(f"{name} holds classes, but in {first_few(with_fractions)} it holds fractions.")
        if name in hard_labels and not with_fractions:
            voted[name] = hard_labels[name]
    return voted


def _has_fractions(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and bool((column % 1 != 0).any())


def mix(parts: Sequence[Predictions], weights: Sequence[float], voted: Mapping[str, list[str]]) -> pd.DataFrame:
    """Of what `labels_and_arrays` gave, without the key. Fitting and predicting both use this."""
    used = [part.with_roles(Roles({}, voted)) for part, weight in zip(parts, weights, strict=True) if weight]
    mixed = Predictions.average(used, [float(weight) for weight in weights if weight])
    return mixed.frame[mixed.value_columns].reset_index(drop=True)


def agreed_text(first: Predictions, other: Predictions, names: Sequence[str]) -> list[str]:
    """Those of the first member's other columns that this one, in the same order of rows, does not contradict."""
    agreed = []
    for name in names:
        if name not in other.frame or _texts(first.frame[name]).equals(_texts(other.frame[name])):
            agreed.append(name)
    return agreed


def _texts(column: pd.Series) -> pd.Series:
    return column.astype(str).reset_index(drop=True)
