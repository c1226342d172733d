"""`Predictions`: what a model predicted for each id, and how such tables are joined, averaged and stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables import read_table, write_table
from foldwise.predictions.classes import class_column


def positions_of(ids: pd.Series, among: pd.Series) -> np.ndarray:
    """The join by id: where each id stands in `among`, which holds none twice. -1 for one that it lacks."""
    if ids.dtype != among.dtype:  # only one table's ids all look like numbers
        ids = ids.astype(str)
        among = among.astype(str)
    return pd.Index(among).get_indexer(ids)


@dataclass(frozen=True, eq=False)
class Predictions:
    """The key, a column for each numeric target, a probability column for each class, and any others.

    Out-of-fold predictions have a column `fold` too. Plug-ins and notebooks get `frame`.
    """

    frame: pd.DataFrame
    id_col: str | None
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # of each target that has some, in column order
    name: str = "the predictions"  # for messages

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, cfg: Config, name: str = "the predictions", targets: Iterable[str] | None = None
    ) -> "Predictions":
        """Reads the classes of `targets` (the config's) out of the column names. Nothing else does."""
        if targets is None:
            targets = as_list(cfg.target_cols)
        classes = {}
        for target in targets:
            found = _classes_in_column_names(frame, target, cfg)
            if found:
                classes[target] = found
        return cls(frame, cfg.id_col, classes, name)

    @classmethod
    def without_rows(cls, columns: Sequence[str], cfg: Config) -> "Predictions":
        """For what is known only by its numeric columns, as a saved blend is."""
        return cls.from_frame(pd.DataFrame(columns=columns, dtype=float), cfg)

    @classmethod
    def load(cls, file: Path, cfg: Config) -> "Predictions":
        """A file that `save` wrote. It is UTF-8, whatever the config's table_encoding."""
        frame = read_table(file, cfg.id_col)
        # In a column of texts, an empty mask and the class None are predictions, and no gaps.
        texts = [name for name in frame if infer_dtype(frame[name]) == "string" and frame[name].hasnans]
        if texts:
            frame = read_table(file, cfg.id_col, text_cols=texts)
        return cls.from_frame(frame, cfg, str(file))

    def save(self, file: Path) -> None:
        write_table(self.frame, file)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def ids(self) -> pd.Series:
        return self.frame[self.id_col]

    @property
    def folds(self) -> np.ndarray:
        return self.frame["fold"].to_numpy()

    @property
    def numeric_columns(self) -> list[str]:
        numeric = self.frame.head(0).select_dtypes(["number", "bool"])
        return [name for name in numeric if name not in (self.id_col, "fold")]

    def columns_of(self, target: str) -> list[str]:
        """The columns that predict a target: one for each of its classes, or its own, or none."""
        if target in self.classes:
            return [class_column(target, name) for name in self.classes[target]]
        if target in self.frame:
            return [target]
        return []

    def columns_of_all(self, targets: Iterable[str]) -> list[str]:
        """Empty unless every target has some."""
        columns = []
        for target in targets:
            own = self.columns_of(target)
            if not own:
                return []
            columns += own
        return columns

    def has_numbers_for(self, target: str) -> bool:
        return target in self.classes or is_numeric_dtype(self.frame.get(target))

    def array(self, columns: Sequence[str]) -> np.ndarray:
        """Rows x columns, as floats."""
        return self.frame[list(columns)].to_numpy(float)

    def named(self, name: str) -> "Predictions":
        return replace(self, name=name)

    def with_array(self, columns: Sequence[str], values: np.ndarray) -> "Predictions":
        """A copy with other values in these columns."""
        frame = self.frame.copy()
        frame[list(columns)] = values
        return replace(self, frame=frame)

    def with_ids(self, ids: pd.Series) -> "Predictions":
        """The same rows, under the ids as another table types them."""
        return replace(self, frame=self.frame.assign(**{str(self.id_col): ids}))

    def with_folds(self, folds: int | np.ndarray) -> "Predictions":
        return replace(self, frame=self.frame.assign(fold=folds))

    def without_folds(self) -> "Predictions":
        if "fold" not in self.frame:
            return self
        return replace(self, frame=self.frame.drop(columns="fold"))

    def select(self, columns: Sequence[str]) -> "Predictions":
        """The key and these columns."""
        return self._with_fewer_columns(self.frame[[self.id_col, *columns]])

    def take(self, rows: np.ndarray) -> "Predictions":
        """By position, or by a mask."""
        return replace(self, frame=self.frame.iloc[rows].reset_index(drop=True))

    def require_unique_ids(self) -> None:
        if not self.ids.is_unique:
            raise UsageError(f"{self.name} holds these ids twice: {first_few(self.doubled_ids())}.")

    def doubled_ids(self) -> np.ndarray:
        return self.ids[self.ids.duplicated()].unique()

    def pick(self, ids: pd.Series, owner: str) -> "Predictions":
        """A row for each of `owner`'s ids, in their order. Rows of other ids are left out."""
        if not self.ids.is_unique:
            raise UsageError(f"The predictions hold these ids twice: {first_few(self.doubled_ids())}.")
        positions = positions_of(ids, self.ids)
        if (positions < 0).any():
            lacking = ids[positions < 0].astype(str).replace("", "an empty one")
            raise UsageError(f"The predictions lack these ids of {owner}: {first_few(lacking)}.")
        return self.take(positions)

    def align(self, ids: pd.Series, owner: str) -> "Predictions":
        """The rows in the order of `owner`'s ids, which are unique. It must have just those ids, each once."""
        if np.array_equal(self.ids.to_numpy(), ids.to_numpy()):
            return self
        self.require_unique_ids()
        positions = positions_of(ids, self.ids)
        if len(self) == len(ids) and (positions >= 0).all():
            return self.take(positions)

        faults = []
        lacking = ids[positions < 0]
        if len(lacking):
            faults.append(f"lacks {first_few(lacking, 3)}")
        others = self.ids[positions_of(self.ids, ids) < 0]
        if len(others):
            faults.append(f"has {first_few(others, 3)}")
        raise UsageError(f"The ids of {self.name} do not line up with those of {owner}: it {', and '.join(faults)}.")

    @staticmethod
    def concat(parts: Sequence["Predictions"]) -> "Predictions":
        """The rows of all parts, which have the same columns."""
        first = parts[0]
        frame = pd.concat([part.frame for part in parts], ignore_index=True)
        if frame[first.id_col].dtype == object:  # some parts' ids may all have looked like numbers
            frame[first.id_col] = frame[first.id_col].astype(str)
        return replace(first, frame=frame)

    @staticmethod
    def average(parts: Sequence["Predictions"]) -> "Predictions":
        """The mean of each number and of each class's probability, id by id, in the first part's order.

        A column of text stays if all parts agree on it.
        """
        first, *others = parts
        if not others:
            return first
        for part in others:
            unshared = set(part.frame.columns) ^ set(first.frame.columns)
            if unshared:
                raise UsageError(
                    f"Only one of {first.name} and {part.name} has the columns {first_few(sorted(unshared))}."
                )
        frames = [first.frame] + [part.align(first.ids, first.name).frame for part in others]

        averaged = {}
        for name in first.frame:
            columns = [frame[name] for frame in frames]
            if name == first.id_col:
                averaged[name] = first.ids
            elif all(is_numeric_dtype(column) for column in columns):
                averaged[name] = sum(column.to_numpy(float) for column in columns) / len(columns)
            elif all(column.equals(columns[0]) for column in columns):
                averaged[name] = columns[0]
        return first._with_fewer_columns(pd.DataFrame(averaged))

    @staticmethod
    def average_folds(by_fold: Mapping[int | None, Sequence["Predictions"]]) -> "Predictions":
        """The mean over each fold's seeds, and then over the folds."""
        means = [Predictions.average(seeds).named(f"fold {fold}") for fold, seeds in by_fold.items()]
        return Predictions.average(means)

    def _with_fewer_columns(self, frame: pd.DataFrame) -> "Predictions":
        classes = {}
        for target, names in self.classes.items():
            kept = [name for name in names if class_column(target, name) in frame]
            if kept:
                classes[target] = kept
        return replace(self, frame=frame, classes=classes)


def _classes_in_column_names(frame: pd.DataFrame, target: str, cfg: Config) -> list[str]:
    if is_numeric_dtype(frame.get(target)):
        return []
    prefix = class_column(target, "")
    # Beside the target y, another target y_2 owns the columns y_2 and y_2_cat.
    longer_targets = [other for other in as_list(cfg.target_cols) if other.startswith(prefix)]
    their_prefixes = tuple(class_column(other, "") for other in longer_targets)

    classes = []
    for column in map(str, frame.columns):
        if not column.startswith(prefix) or column == cfg.id_col:
            continue
        if column in longer_targets or column.startswith(their_prefixes):
            continue
        if is_numeric_dtype(frame[column]):
            classes.append(column.removeprefix(prefix))
    return classes
