"""Line up predictions by id, and average them."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, first_few
from foldwise.predictions.table import class_columns


def target_columns(table: pd.DataFrame, cfg: Config) -> list[str]:
    """The columns that predict `cfg.target_cols`. Empty unless every target has some."""
    found = [
        list(class_columns(table, target, cfg).values()) or [target] * (target in table)
        for target in as_list(cfg.target_cols)
    ]
    return [column for columns in found for column in columns] if all(found) else []


def positions_of(ids: pd.Series, among: pd.Series) -> np.ndarray:
    """Where each id stands in `among`, which holds none twice; -1 for one that it lacks."""
    if ids.dtype != among.dtype:
        ids, among = ids.astype(str), among.astype(str)
    return pd.Index(among).get_indexer(ids)


def line_up(table: pd.DataFrame, ids: pd.Series, name: str, other: str) -> pd.DataFrame:
    """The table's rows in the order of `ids`, which are unique. It must have just those ids, each once."""
    own = table[ids.name]
    if len(own) == len(ids) and np.array_equal(own.to_numpy(), ids.to_numpy()):
        return table
    if not own.is_unique:
        raise UsageError(f"{name} holds these ids twice: {first_few(own[own.duplicated()].unique())}.")
    positions = positions_of(ids, own)
    if len(own) != len(ids) or (positions < 0).any():
        faults = {"lacks": ids[positions < 0], "has": own[positions_of(own, ids) < 0]}
        words = [f"{verb} {first_few(found, 3)}" for verb, found in faults.items() if len(found)]
        raise UsageError(f"The ids of {name} do not line up with those of {other}: it {', and '.join(words)}.")
    return table.iloc[positions].reset_index(drop=True)


def average(tables: Mapping[str, pd.DataFrame], id_col: str) -> pd.DataFrame:
    """The mean of the numeric columns, in the first table's order. A text column stays if all tables agree on it."""
    (first_name, first), *others = tables.items()
    if not others:
        return first
    for name, table in others:
        if odd := set(table.columns) ^ set(first.columns):
            raise UsageError(f"Only one of {first_name} and {name} has the columns {first_few(sorted(odd))}.")
    lined_up = [first, *(line_up(table, first[id_col], name, first_name) for name, table in others)]
    columns = {}
    for column in first:
        if column != id_col and all(is_numeric_dtype(table[column]) for table in lined_up):
            columns[column] = sum(table[column].to_numpy(float) for table in lined_up) / len(lined_up)
        elif column == id_col or all(table[column].equals(first[column]) for table in lined_up):
            columns[column] = first[column]
    return pd.DataFrame(columns)


def average_runs(tables: Iterable[tuple[int | None, str, pd.DataFrame]], id_col: str) -> pd.DataFrame:
    """From each run's fold, name and test predictions: the mean over a fold's seeds, and then over the folds."""
    folds: dict[int | None, dict[str, pd.DataFrame]] = {}
    for fold, name, table in tables:
        folds.setdefault(fold, {})[name] = table
    return average({f"fold {fold}": average(seeds, id_col) for fold, seeds in folds.items()}, id_col)
