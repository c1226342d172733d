"""Split a table's rows into folds: plain, stratified, grouped, both, or by time."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from foldwise.config.options import as_list
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.tables import column_text, copy_table, is_continuous, load_table, parse_times, writable_format
from foldwise.predictions.masks.run_length import is_empty_cell
from foldwise.predictions.metrics.entities import entity_spans, split_words
from foldwise.store.leaks.time_folds import TimeFolds, write_note
from foldwise.workflow.overwriting import OutputInUse, holds_table, output_path, refuse_replacing
from foldwise.workflow.target_kinds import filled_cells, is_list, is_mask_file, kind_of_cells

MOST_BINS = 20
BINS_BESIDE_OTHER_COLUMNS = 5
CLASSES_SHOWN = 10


def make_folds(
    df: pd.DataFrame,
    k: int = 5,
    *,
    stratify: str | Sequence[str] = (),
    group: str | None = None,
    time: str | None = None,
    seed: int = 0,
    bins: int | None = None,
    label_sep: str | None = None,
    date_order: str | None = None,
) -> pd.DataFrame:
    """A copy of `df` with a `fold` column, from 0 to k - 1. Time folds also mark the earliest rows -1."""
    stratify = as_list(stratify)
    for name in filter(None, (*stratify, group, time)):
        if name not in df:
            raise UsageError(f"There is no column {name}, only {first_few(df, 12)}.{did_you_mean(name, df.columns)}")
    if not 2 <= k <= len(df):
        raise UsageError(f"k is {k}, and must be from 2 to the number of rows, {len(df)}.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"The seed is {seed}, and must be from 0 to {2**32 - 1}.")
    if time and (stratify or group or seed):
        raise UsageError("Time alone decides time folds: leave out --stratify, --group and --seed.")
    if date_order and not time:
        raise UsageError("--date-order goes with --time.")
    if (bins is not None or label_sep) and not stratify:
        raise UsageError("--bins and --label-sep go with --stratify.")

    if time:
        return df.assign(fold=_by_time(parse_times(df[time], date_order), k))
    random = np.random.RandomState(seed)
    groups = None
    if group:
        groups = _group_codes(df[group], k, random)
    strata = None
    if stratify:
        labels = _labels(df[stratify], k, bins, label_sep, grouped=bool(group))
        strata = _strata(labels, k)
        if np.bincount(strata).max() < k:
            raise UsageError(f"No class of {first_few(stratify)} has as many rows as there are folds, {k}.")
    folds = _split(len(df), k, strata, groups, random)
    if len(np.unique(folds)) < k:
        raise UsageError(f"The groups of {group} cannot fill {k} stratified folds. Lower k, or leave out --stratify.")
    return df.assign(fold=folds)


def write_folds(
    table: str | Path, out: str | Path, k: int = 5, *, encoding: str | None = None, **options: Any
) -> pd.DataFrame:
    """Copy a table file with the `fold` column of `make_folds`, and return the rows with their folds.

    A table that is in use is left as it is if it has these very folds, and else refused. Time folds get a note
    beside the table, by which a run that would train on the future is refused.
    """
    out = output_path(out)
    writable_format(out)
    groups = as_list(options.get("group"))
    labels = as_list(options.get("stratify"))
    df = load_table(table, groups, labels=labels, encoding=encoding).df
    folded = make_folds(df, k, **options)

    def write(path: Path) -> None:
        copy_table(table, path, {"fold": folded["fold"].to_numpy()}, encoding)

    time_folds = None
    if options.get("time"):
        time_folds = TimeFolds.of(folded, options["time"], options.get("date_order"))
    try:
        _refuse_losing_a_table(table, out, has_folds="fold" in df)
    except OutputInUse:
        if holds_table(out, write):
            if time_folds:
                write_note(out, time_folds)
            return folded
        raise
    if "fold" in df:
        warn(f"{table} has a fold column already. {out} gets the new one in its place.")
    write_note(out, time_folds)
    write(out)
    return folded


def _refuse_losing_a_table(table: str | Path, out: Path, has_folds: bool) -> None:
    """A table may be written in place to get its first folds, whoever reads it."""
    if not (out.exists() and out.samefile(table)):
        refuse_replacing([out])
    elif has_folds:
        raise OutputInUse(f"{table} has folds already, which would be lost. Write to another file.")
    elif out.suffix.lower() in (".xlsx", ".zip"):
        raise UsageError(f"{table} may hold more than the table, which would be lost. Write to another file.")


def balance(
    df: pd.DataFrame,
    *,
    stratify: str | Sequence[str] = (),
    group: str | None = None,
    time: str | None = None,
    label_sep: str | None = None,
    date_order: str | None = None,
) -> pd.DataFrame:
    """A row for each fold: its size, its groups, its span of time, and its classes' counts or its mean target."""
    folds = df["fold"]
    columns = {"rows": folds.groupby(folds).size()}
    if group:
        columns["groups"] = df[group].groupby(folds).nunique()
    if time:
        times = parse_times(df[time], date_order)
        if times.dtype.kind == "M":
            times = times.dt.tz_localize(None)
        columns["from"] = times.groupby(folds).min()
        columns["to"] = times.groupby(folds).max()
    names = as_list(stratify)
    for name, column in _to_balance(df[names], label_sep).items():
        is_area = name not in names
        if is_area or (column.dtype.kind in "iuf" and column.nunique() > MOST_BINS):
            columns[f"{name} mean"] = column.groupby(folds).mean()
            columns[f"{name} std"] = column.groupby(folds).std()
        if not is_area and not is_continuous(column):
            columns |= _class_counts(column.set_axis(folds), label_sep, among_several=len(names) > 1)
    return pd.DataFrame(columns)


def _class_counts(by_fold: pd.Series, label_sep: str | None, among_several: bool) -> dict[str, pd.Series]:
    """Columns of `balance`, for labels under the index of their folds."""
    labels = by_fold
    if label_sep or _holds_types(by_fold):
        labels = _label_lists(by_fold, label_sep)
    counts = labels.dropna().groupby(level=0).value_counts().unstack(fill_value=0)
    counts = counts.reindex(by_fold.index.unique().sort_values(), fill_value=0)
    classes = list(counts)
    if len(classes) > CLASSES_SHOWN:
        return {f"{by_fold.name} classes, of {len(classes)}": (counts > 0).sum(axis=1)}
    if among_several and set(classes) == {0, 1}:
        return {f"{by_fold.name}=1": counts.iloc[:, classes.index(1)]}
    return {f"{by_fold.name}={label}": column for label, column in counts.items()}


def _split(
    rows: int, k: int, strata: np.ndarray | None, groups: np.ndarray | None, random: np.random.RandomState
) -> np.ndarray:
    if strata is None and groups is None:
        splitter = KFold(k, shuffle=True, random_state=random)
    elif strata is None:
        splitter = GroupKFold(k)
    elif groups is None:
        splitter = StratifiedKFold(k, shuffle=True, random_state=random)
    else:
        splitter = StratifiedGroupKFold(k)

    order = np.arange(rows)
    if strata is not None:
        # Strata are dealt out in the order in which they appear. Sorted, small neighbours make up for each other.
        order = np.argsort(strata, kind="stable")
        strata = strata[order]
    if groups is not None:
        groups = groups[order]
    folds = np.empty(rows, dtype=np.int64)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about rare classes, which we tell ourselves
        for fold, (_, held_out) in enumerate(splitter.split(order, strata, groups)):
            folds[order[held_out]] = fold
    return folds


def _group_codes(column: pd.Series, k: int, random: np.random.RandomState) -> np.ndarray:
    texts = column_text(column).str.strip()
    missing = texts == ""
    if missing.any():
        raise UsageError(f"{column.name} has no group in row {missing.argmax() + 1}. Give such rows a group each.")
    codes, groups = pd.factorize(texts)
    if len(groups) < k:
        raise UsageError(f"{column.name} has {len(groups)} groups, too few for {k} folds.")
    # The splitters break ties by a group's number. Their own shuffling would give up balance.
    return random.permutation(len(groups))[codes]


def _to_balance(df: pd.DataFrame, label_sep: str | None) -> pd.DataFrame:
    """In place of masks their areas, and in place of tags the set of their entities' types."""
    if label_sep:
        return df
    columns = {}
    for name, column in df.items():
        kind = kind_of_cells(column)
        if kind == "masks":
            columns[f"{name} area"] = _areas(column)
        elif kind == "tags":
            columns[str(name)] = column.map(lambda cell: {span.type for span in entity_spans(split_words(cell))})
        elif kind == "lists" and infer_dtype(column) != "string":  # such as tags by their numbers
            columns[str(name)] = column.map(lambda cell: set(split_words(cell)))
        else:
            columns[str(name)] = column
    return pd.DataFrame(columns)


def _areas(masks: pd.Series) -> pd.Series:
    if any(is_mask_file(cell) or is_list(cell) for cell in filled_cells(masks)):
        raise UsageError(
            f"{masks.name} holds masks, and only those in run-length text are balanced by their area. "
            "Give --stratify a column with each mask's area or class."
        )
    areas = []
    for row, cell in enumerate(masks):
        lengths = [] if is_empty_cell(cell) else cell.split()[1::2]
        if not all(map(str.isdecimal, lengths)):
            raise UsageError(f"{masks.name} holds run-length text, but {cell!r:.60} in row {row + 1}.")
        areas.append(sum(map(int, lengths)))
    return pd.Series(areas, masks.index)


def _labels(df: pd.DataFrame, k: int, bins: int | None, label_sep: str | None, grouped: bool) -> list[np.ndarray]:
    """What to balance: each column's classes or quantiles, or whether a row has each label of a list."""
    as_given = df
    df = _to_balance(df, label_sep)
    has_numbers = any(dtype.kind in "iuf" for dtype in df.dtypes)
    if bins is not None and (bins < 2 or not has_numbers):
        raise UsageError("--bins must be 2 or more, and needs a column of numbers in --stratify.")
    several = df.shape[1] > 1
    if bins:
        bin_count = bins
    elif several:
        bin_count = BINS_BESIDE_OTHER_COLUMNS
    else:
        bin_count = int(np.clip(len(df) // (2 * k), 2, MOST_BINS))

    labels = []
    for name, column in df.items():
        if label_sep or _holds_types(column):
            cells = _label_lists(column.reset_index(drop=True), label_sep)
            for label in cells.unique():
                labels.append(np.bincount(cells.index[cells == label], minlength=len(df)) > 0)
        elif name not in as_given or _wants_bins(column, k, bins, alone=not (grouped or several)):
            quantiles = column.rank(pct=True).to_numpy(float, na_value=0)
            labels.append(np.ceil(quantiles * bin_count))
        else:
            labels.append(_classes(column, str(name), k))
    if not labels:
        raise UsageError(f"{first_few(df)} holds no labels.")
    return labels


def _strata(labels: list[np.ndarray], k: int) -> np.ndarray:
    """Number the combinations of labels. One that is too rare to split joins the others with its rarest label."""
    rows = len(labels[0])
    combination = np.zeros(rows, int)
    rarest_label = np.zeros(rows, int)
    rarest_count = np.full(rows, rows + 1)
    labels_seen = 0
    for values in labels:
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        rarest_label = np.where(counts[codes] < rarest_count, labels_seen + codes, rarest_label)
        rarest_count = np.minimum(rarest_count, counts[codes])
        labels_seen += len(counts)
        combination = pd.factorize(combination * len(counts) + codes)[0] + 1
    too_rare = np.bincount(combination)[combination] < k
    combination[too_rare] = 0
    _, strata = np.unique(rarest_label * (rows + 1) + combination, return_inverse=True)
    return strata


def _wants_bins(column: pd.Series, k: int, bins: int | None, alone: bool) -> bool:
    """Whole numbers may be classes or amounts. Dealt out in order they serve as both, but only by themselves."""
    if column.dtype.kind not in "iuf":
        return False
    counts = column.value_counts()
    if bins:
        return len(counts) > bins
    if is_continuous(column):
        return True
    if len(counts) <= MOST_BINS:
        return False
    if alone:
        return counts.max() < k
    return counts.median() < k


def _classes(column: pd.Series, name: str, k: int) -> np.ndarray:
    if column.dtype.kind not in "iuf":
        column = column_text(column)
    codes, classes = pd.factorize(column, sort=True)
    rare = classes[np.bincount(codes[codes >= 0]) < k]
    if 0 < len(rare) < len(classes):
        warn(f"These values of {name} have fewer than {k} rows, so some folds lack them: {first_few(rare)}.")
    return codes


def _holds_types(column: pd.Series) -> bool:
    return isinstance(column.iloc[0], set)


def _label_lists(column: pd.Series, separator: str | None) -> pd.Series:
    """An entry for each label in each cell, under its row's index."""
    if _holds_types(column):
        return column.map(sorted).explode().dropna()
    labels = column_text(column).str.split(separator, regex=False).explode().str.strip()
    return labels[labels != ""]


def _by_time(times: pd.Series, k: int) -> np.ndarray:
    """k + 1 blocks in the order of time, of about equal rows, cut only between different times."""
    codes, distinct = pd.factorize(times, sort=True)
    if len(distinct) <= k:
        raise UsageError(
            f"{times.name} has {len(distinct)} different times. {k} folds need {k + 1}, so that each has a past."
        )
    rows_before = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    starts = [0]
    for blocks_left in range(k + 1, 1, -1):
        done = rows_before[starts[-1]]
        even_cut = done + (len(codes) - done) / blocks_left
        nearest = np.abs(rows_before - even_cut).argmin()
        starts.append(int(np.clip(nearest, starts[-1] + 1, len(distinct) - blocks_left + 1)))
    return np.searchsorted(starts, codes, side="right").astype(np.int64) - 2
