"""A table's rows as hashes: enough to know them again in another table, and nothing that can be read."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.tables import column_text
from foldwise.predictions.splits import IS_PSEUDO
from foldwise.store.leaks.hashing import EMPTY, combined, hash_keys, hash_values, sample_of

_COLUMNS_KEPT = 6
_COLUMNS_LOOKED_AT = 200
_NO_LIMIT = 2**64 - 1
_NEARLY_ALL = 0.8
_SCALARS = (
    *("string", "categorical", "boolean", "integer", "floating", "mixed-integer-float", "decimal"),
    *("date", "datetime", "datetime64"),
)


@dataclass(frozen=True, eq=False)
class Rows:
    """The arrays stand side by side, but for `groups`."""

    ids: np.ndarray | None
    columns: dict[str, np.ndarray]
    telling: list[str] = field(default_factory=list)  # the columns that no other data would agree in by chance
    counters: list[str] = field(default_factory=list)  # those that could serve as ids: 0, 1, 2, or 0.png, 1.png
    ids_are_telling: bool = False
    group_col: str | None = None
    groups: np.ndarray | None = None  # each one once
    limit: int = _NO_LIMIT  # a sample of a large table holds the rows whose `hashes` are below this
    held_out: int | None = None  # the `checksum` of the rows that were validated on, if they are of the same table

    @classmethod
    def of(cls, cfg: Config, table: pd.DataFrame) -> "Rows":
        """With the few columns that tell the most about a row."""
        ids = None
        if cfg.id_col in table:
            ids = table[cfg.id_col]
        names = _columns_to_keep(cfg, table)
        telling = [name for name in names if _is_telling(table[name], ids)]
        counters = [name for name in names if name not in telling and sample_of(table[name]).is_unique]
        rows = cls(None, {name: hash_values(table[name]) for name in names}, telling, counters)
        if ids is not None:
            rows = replace(rows, ids=hash_keys(ids), ids_are_telling=not is_numbered(ids))
        if cfg.group_col in table:
            groups = pd.unique(hash_keys(table[cfg.group_col]))
            rows = replace(rows, group_col=cfg.group_col, groups=groups[groups != EMPTY])
        return rows

    def alike(self, table: pd.DataFrame, id_col: str | None) -> "Rows":
        """Another table's rows, in those of these columns that it has."""
        ids = None
        if self.ids is not None and id_col in table:
            ids = hash_keys(table[id_col])
        return Rows(ids, {name: hash_values(table[name]) for name in self.columns if name in table})

    def __len__(self) -> int:
        return max(map(len, self._arrays), default=0)

    @property
    def hashes(self) -> np.ndarray:
        if not self._arrays:
            return np.empty(0, dtype=np.uint64)
        return combined(self._arrays)

    @property
    def checksum(self) -> int:
        """The same in any order of the rows."""
        return int(self.hashes.sum())

    @property
    def share_kept(self) -> float:
        return self.limit / _NO_LIMIT

    def has_columns_of(self, other: "Rows") -> bool:
        return len(self._arrays) == len(other._arrays)

    def take(self, wanted: np.ndarray) -> "Rows":
        ids = self.ids
        if ids is not None:
            ids = ids[wanted]
        return replace(self, ids=ids, columns={name: values[wanted] for name, values in self.columns.items()})

    def thinned(self, most: int) -> "Rows":
        """A sample by hash: it is the same whenever it is drawn, and equal rows are kept or left out together."""
        rows = self
        if len(self) > most:
            hashes = self.hashes
            limit = np.partition(hashes, most)[most]
            rows = replace(self.take(hashes < limit), limit=int(limit))
        if self.groups is not None and len(self.groups) > most:
            rows = replace(rows, groups=self.groups[self.groups < np.partition(self.groups, most)[most]])
        return rows

    @property
    def _arrays(self) -> list[np.ndarray]:
        if self.ids is None:
            return list(self.columns.values())
        return [self.ids, *self.columns.values()]


def is_numbered(column: pd.Series) -> bool:
    """Whether its values differ mainly in their digits, as 7, img_007.png and dates do. Other data may use them too."""
    values = column_text(sample_of(column)).drop_duplicates()
    return values.str.replace(r"\d+", "", regex=True).nunique() <= max(1, _NEARLY_ALL * len(values))


def _columns_to_keep(cfg: Config, table: pd.DataFrame) -> list[str]:
    """A target, and the columns with the most different values."""
    targets = [name for name in as_list(cfg.target_cols)[:_COLUMNS_LOOKED_AT] if name in table]
    variety = {}
    for name in [*targets, *table.columns[:_COLUMNS_LOOKED_AT]]:
        if _describes_a_row(cfg, table, name):
            variety[name] = sample_of(table[name]).nunique(dropna=False)
    ranked = sorted(variety, key=lambda name: -variety[name])
    target = [name for name in ranked if name in targets][:1]
    if cfg.fold_mode != "forward":  # where a constant may be the time
        ranked = [name for name in ranked if variety[name] > 1]  # source = "train" would hide a leak
    return list(dict.fromkeys(target + ranked))[:_COLUMNS_KEPT]


def _describes_a_row(cfg: Config, table: pd.DataFrame, name: object) -> bool:
    if not isinstance(name, str) or name in (cfg.id_col, IS_PSEUDO):
        return False
    if "fold" in name.lower() or "split" in name.lower():
        return False
    column = table[name]
    if not isinstance(column, pd.Series):  # several columns have this name
        return False
    return pd.api.types.infer_dtype(sample_of(column)) in _SCALARS


def _is_telling(column: pd.Series, ids: pd.Series | None) -> bool:
    """Measurements and free text are. Classes, counters, times and what is made from the id are not."""
    sample = sample_of(column)
    if sample.nunique() <= _NEARLY_ALL * len(sample):
        return False
    if sample.dtype.kind == "f":
        filled = sample.dropna()
        return bool((filled % 1 != 0).any()) and not filled.is_monotonic_increasing
    if is_numbered(column):
        return False
    if ids is None:
        return True
    pairs = zip(column_text(sample_of(ids)), column_text(sample), strict=True)
    return not all(name in text for name, text in pairs)
