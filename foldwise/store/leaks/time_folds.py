"""What `folds --time` records beside its table, and which training rows lie in a fold's future."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from foldwise.core.errors import UsageError
from foldwise.core.files import write_json
from foldwise.core.tables import column_text, parse_times
from foldwise.store.leaks.hashing import sample_of
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.records import fields_of


@dataclass(frozen=True)
class TimeFolds:
    """The lists go from fold -1 upwards. Dates are seconds since 1970."""

    column: str
    date_order: str | None
    starts: list[float]
    rows: list[int]

    @classmethod
    def of(cls, table: pd.DataFrame, column: str, date_order: str | None) -> "TimeFolds":
        by_fold = _as_numbers(parse_times(table[column], date_order)).groupby(table["fold"])
        return cls(column, date_order, by_fold.min().tolist(), by_fold.size().tolist())

    @classmethod
    def beside(cls, table: str | Path) -> "TimeFolds | None":
        file = note_of(os.path.realpath(table))
        if not file.is_file():
            return None
        return cls(**fields_of(cls, read_stored(file), file))

    def made(self, val: pd.DataFrame, fold: int) -> bool:
        """Whether these are that fold's rows, and not those of another table that has since got the file's name."""
        if "fold" not in val or fold + 1 >= len(self.starts):
            return False
        times = self._times(sample_of(val.get(self.column, pd.Series())))
        if times.empty:
            return len(val) == self.rows[fold + 1]
        start, end = [*self.starts, np.inf][fold + 1 : fold + 3]
        return bool(times.between(start, end).all())

    def rows_in_the_future(self, train: pd.DataFrame, fold: int) -> int:
        """Those of later folds, and those that were added under fold -1 and are as late as this fold."""
        if "fold" not in train:
            return int((self._times(train.get(self.column, pd.Series())) >= self.starts[fold + 1]).sum())
        later = int((train["fold"] > fold).sum())
        never_validated = train["fold"] == -1
        if later or self.column not in train or never_validated.sum() == self.rows[0]:
            return later
        return int((self._times(train.loc[never_validated, self.column]) >= self.starts[fold + 1]).sum())

    def _times(self, cells: pd.Series) -> pd.Series:
        """Of the cells that are filled. None at all if they cannot be read."""
        cells = cells.dropna()
        if cells.dtype.kind not in "iufMm":
            cells = cells[column_text(cells) != ""]
        try:
            return _as_numbers(parse_times(cells, self.date_order))
        except UsageError:
            return pd.Series(dtype=float)


def note_of(table: str | Path) -> Path:
    return Path(f"{table}.time_folds.json")


def write_note(table: Path, time_folds: TimeFolds | None) -> None:
    """None takes away the note of a table that this one has replaced."""
    if time_folds is None:
        note_of(table).unlink(missing_ok=True)
    else:
        write_json(note_of(table), {"format": FORMAT, **asdict(time_folds)})


def _as_numbers(times: pd.Series) -> pd.Series:
    if times.dtype.kind == "M":
        times = times - pd.Timestamp(0, tz="UTC")
    if times.dtype.kind == "m":
        return times.dt.total_seconds()
    return times.astype(float)
