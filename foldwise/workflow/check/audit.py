"""Look through a config's tables for what would spoil a score or a submission."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.tables import column_text, is_continuous
from foldwise.predictions.splits import read_config_table, read_sample, training_rows, validation_rows


@dataclass(frozen=True)
class Finding:
    """An error is surely wrong: a leak, or a submission that cannot be made. A warning may be intended."""

    level: Literal["error", "warning"]
    message: str


def audit_tables(cfg: Config) -> list[Finding]:
    """Every finding once, errors first. All folds are audited, whichever one `cfg.fold` names."""
    findings = []

    @cache
    def read(path: str | Path, as_text: bool = False) -> pd.DataFrame | None:
        try:
            if as_text:
                return read_sample(cfg, path)
            return read_config_table(cfg, path, text_cols=as_list(cfg.group_col))
        except UsageError as error:
            findings.append(Finding("error", str(error)))
            return None

    trains, vals = ([read(path) for path in as_list(paths or None)] for paths in (cfg.train_df, cfg.val_df))
    test = read(cfg.test_df) if cfg.test_df else None
    sample = read(cfg.sample_submission, as_text=True) if cfg.sample_submission else None

    labelled = dict(
        zip(map(str, as_list(cfg.train_df or None) + as_list(cfg.val_df or None)), trains + vals, strict=True)
    )
    for name, table in labelled.items():
        if table is not None:
            findings += [*_keys(cfg, name, table), *_targets(cfg, name, table)]
            findings += _shared_with_test(cfg, name, table, test) if test is not None else []
    if trains and all(table is not None for table in trains + vals):
        findings += _splits(cfg, trains, vals)
    if test is not None:
        findings += _keys(cfg, str(cfg.test_df), test, needs_group=False)
    if sample is not None:
        findings += _submission(cfg, sample, test)
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.level)


def _keys(cfg: Config, name: str, table: pd.DataFrame, needs_group: bool = True) -> Iterator[Finding]:
    for key in ("id_col", "group_col") if needs_group else ("id_col",):
        column = getattr(cfg, key)
        if column and column not in table:
            yield Finding("warning", f"{name} has no column {column} ({key}).{did_you_mean(column, table.columns)}")
        elif column and (empty := (table[column] == "").to_numpy()).any():
            yield Finding("warning", f"{name} has no {column} in the rows {first_few(empty.nonzero()[0] + 1)}.")
    if cfg.id_col in table and (doubled := _doubled(table[cfg.id_col])):
        yield Finding("warning", f"{name} has several rows for the ids {first_few(doubled)}.")


def _targets(cfg: Config, name: str, table: pd.DataFrame) -> Iterator[Finding]:
    targets = as_list(cfg.target_cols)
    if absent := [target for target in targets if target not in table]:
        nearest = did_you_mean(absent[0], table.columns)
        yield Finding("warning", f"{name} has no column {first_few(absent)} (target_cols).{nearest}")
    gaps = {
        target: int((table[target].isna() | table[target].isin([float("inf"), float("-inf")])).sum())
        for target in targets
        if target in table
    }
    if counts := [f"{target} in {count:,} of {len(table):,} rows" for target, count in gaps.items() if count]:
        yield Finding("warning", f"{name} has missing or infinite targets: {first_few(counts)}.")


def _shared_with_test(cfg: Config, name: str, table: pd.DataFrame, test: pd.DataFrame) -> Iterator[Finding]:
    """Only warnings: test ids often start again at 0, and pseudo-labelled rows are test rows."""
    for column in filter(None, dict.fromkeys((cfg.id_col, cfg.group_col))):
        if shared := _shared(table, test, column):
            yield Finding("warning", f"{name} shares values of {column} with the test table: {first_few(shared)}.")


def _splits(cfg: Config, trains: list[pd.DataFrame], vals: list[pd.DataFrame]) -> Iterator[Finding]:
    """Split the rows as training would, for each fold."""
    held = vals or trains
    lists = [len(paths) for paths in (cfg.train_df, cfg.val_df) if isinstance(paths, list | tuple) and paths]
    present = {int(fold) for table in held if "fold" in table for fold in table["fold"].unique()} - {-1}
    if cfg.fold is None and vals and not lists:
        yield from _split(cfg, "val_df", trains[0], vals[0], one_table=False)
    if not vals and "fold" not in trains[0]:
        level: Literal["error", "warning"] = "warning" if cfg.fold is None else "error"
        yield Finding(level, "There is no fold column and no val_df, so nothing is validated. See `foldwise folds`.")
        return

    forward = cfg.fold_mode == "forward"
    wanted = {max(cfg.fold, 0)} if cfg.fold is not None else set()
    if gaps := set(range(min(max(present, default=0), len(present) + 1000))) - present - wanted:
        yield Finding("warning", f"These folds have no rows: {first_few(sorted(gaps))}.")
    if not forward and not vals and len(present) > 1 and (share := (trains[0]["fold"] == -1).mean()) > 0:
        yield Finding(
            "warning",
            f"{share:.0%} of the rows have fold -1, and are never validated. "
            'If these are time folds, set fold_mode to "forward", or runs will train on the future.',
        )
    for fold in sorted(wanted | (set(range(max(lists))) if lists else present)):
        if lists and fold >= min(lists):
            yield Finding("error", f"The list in train_df or val_df has no table for fold {fold}.")
            continue
        train, val = (tables[fold if len(tables) > 1 else 0] for tables in (trains, held))
        val = validation_rows(val, fold)
        train = training_rows(train, fold, cfg.fold_mode)
        if val.empty or train.empty:
            level = "error" if fold in wanted else "warning"
            yield Finding(level, f"Fold {fold} has no rows to {'validate' if val.empty else 'train'} on.")
        else:
            yield from _split(cfg, f"Fold {fold}", train, val, one_table=not vals)


def _split(cfg: Config, name: str, train: pd.DataFrame, val: pd.DataFrame, one_table: bool) -> Iterator[Finding]:
    # In time folds the same shop or patient rightly comes back later.
    level: Literal["error", "warning"] = "warning" if cfg.fold_mode == "forward" else "error"
    if cfg.id_col and (shared := _shared(train, val, cfg.id_col)):
        leak = one_table or _same_rows(train, val, cfg.id_col, shared)
        yield Finding(level if leak else "warning", f"{name} shares ids with its training rows: {first_few(shared)}.")
    if cfg.fold_mode != "forward" and (shared := _shared(train, val, cfg.group_col)):
        yield Finding("error", f"{name} shares groups ({cfg.group_col}) with its training rows: {first_few(shared)}.")

    unseen, absent = [], []
    for target in as_list(cfg.target_cols):
        if target in train and target in val and _holds_classes(both := pd.concat([train[target], val[target]])):
            labels = column_text(both).where(both.notna())
            trained, validated = (set(part.dropna()) for part in (labels.iloc[: len(train)], labels.iloc[len(train) :]))
            unseen += [f"{target}={label}" for label in sorted(validated - trained)]
            absent += [f"{target}={label}" for label in sorted(trained - validated)]
    if unseen:
        yield Finding("warning", f"{name} has classes that its training rows lack: {first_few(unseen)}.")
    if absent:
        yield Finding("warning", f"{name} has no rows of the classes {first_few(absent)}.")


def _holds_classes(column: pd.Series) -> bool:
    """Not amounts, masks or free text, whose values hardly repeat; and not soft labels."""
    if is_continuous(column) or (column.dtype.kind == "f" and (column.dropna() % 1 != 0).any()):
        return False
    return column_text(column).nunique() <= max(10, len(column) // (20 if column.dtype.kind in "iuf" else 2))


def _submission(cfg: Config, sample: pd.DataFrame, test: pd.DataFrame | None) -> Iterator[Finding]:
    name = cfg.sample_submission
    id_col = cfg.id_col if cfg.id_col in sample else sample.columns[0]
    if doubled := _doubled(sample[id_col]):
        yield Finding("error", f"{name} has several rows for the ids {first_few(doubled)}.")
    if test is None or id_col not in test or id_col != cfg.id_col:
        return  # the postprocess makes the sample's ids, which only a run can check
    wanted, given = sample[id_col], test[id_col].astype(str)
    missing, extra = wanted[~wanted.isin(given)], given[~given.isin(wanted)]
    if len(missing):
        message = f"{name} has ids that the test table lacks: {first_few(missing.unique())}."
        if missing.str.lstrip("0").isin(extra.str.lstrip("0")).any():
            message += " They differ in leading zeros: was one of the files saved by a spreadsheet?"
        known = set(given)
        derived = all(_extends(text, known) for text in missing)
        yield Finding("warning" if derived else "error", message + " The postprocess must make them." * derived)
    elif len(extra):
        yield Finding("warning", f"The test table has ids that {name} lacks: {first_few(extra.unique())}.")


def _extends(text: str, known: set[str]) -> bool:
    """As clip7_5 is a piece of clip7."""
    return any(text[: cut.start()] in known or text[cut.end() :] in known for cut in re.finditer(r"[\W_]", text))


def _doubled(ids: pd.Series) -> list[object]:
    return [value for value in ids[ids.duplicated()].unique() if value != ""]


def _shared(one: pd.DataFrame, other: pd.DataFrame, column: str | None) -> list[object]:
    if column not in one or column not in other:
        return []
    left, right = one[column], other[column]
    if left.dtype != right.dtype:
        left, right = left.astype(str), right.astype(str)
    return [value for value in right[right.isin(left)].unique() if value != ""]


def _same_rows(train: pd.DataFrame, val: pd.DataFrame, id_col: str, shared: list[object]) -> bool:
    """Two files may each count their ids from 0. It is a leak when the rows with those ids agree as well."""
    columns = [name for name in train if name in val and name != "fold"]
    ids = set(map(str, shared))
    left, right = (table.loc[table[id_col].astype(str).isin(ids), columns].apply(column_text) for table in (train, val))
    agreeing = left.drop_duplicates().merge(right.drop_duplicates())[id_col].nunique()
    return len(columns) > 1 and agreeing == len(ids)
