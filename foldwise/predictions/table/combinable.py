"""Text that is no class, such as a run-length code, serves a single run. These tell when several runs need it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError
from foldwise.predictions.table import Predictions
from foldwise.predictions.table.combining import cannot_combine


def needed_text(predictions: Predictions, cfg: Config, tables: list[pd.DataFrame], submitted: list[str]) -> list[str]:
    """The columns that one run already shows an average to need, and to lack.

    One that only repeats a column of `tables` is the same in all runs. `submitted` is the sample's header.
    """
    texts = [name for name in predictions.uncombinable_columns if not _is_copied(predictions.frame[name], tables)]
    if len(predictions.uncombinable_columns) == len(predictions.value_columns):
        return texts
    needed = []
    for name in texts:
        if name in [*as_list(cfg.target_cols), *submitted] and name not in predictions.classes:
            needed.append(name)
    return needed


def _is_copied(column: pd.Series, tables: list[pd.DataFrame]) -> bool:
    cells = column.fillna("").astype(str)
    return any(cells.isin(table[column.name].fillna("").astype(str)).all() for table in tables if column.name in table)


@contextmanager
def missing_text_explained(average: Predictions, cfg: Config) -> Iterator[None]:
    """Around what makes an average's submission, which fails in some way of its own where it lacks a column."""
    targets = [name for name in as_list(cfg.target_cols) if name in average.left_out and name not in average.classes]
    if average.left_out and (not average.value_columns or (targets and not cfg.sample_submission)):
        raise UsageError(f"The runs cannot be combined. {cannot_combine(targets or average.left_out)}")
    try:
        yield
    except (UsageError, KeyError, AttributeError) as error:
        named = [name for name in average.left_out if re.search(rf"\b{re.escape(str(name))}\b", str(error))]
        if not named:
            raise
        raise UsageError(f"The runs cannot be combined. {cannot_combine(named)}") from None
