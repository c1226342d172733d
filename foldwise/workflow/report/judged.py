"""One experiment's out-of-fold predictions beside the table's rows, and the table of its worst rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from foldwise.config.options import Config, as_list
from foldwise.core.tables.values import cell_text
from foldwise.predictions.keys import ids_of, key_name
from foldwise.predictions.table import Predictions
from foldwise.workflow.report.values import text

WORST_ROWS = 25
_OTHER_COLUMNS = 4


@dataclass(frozen=True)
class Errors:
    """Of one target."""

    view: dict[str, Any]  # what the page draws
    by_row: pd.Series  # under the rows' ids


@dataclass(frozen=True)
class Judged:
    cfg: Config
    oof: Predictions
    rows: pd.DataFrame

    @cached_property
    def ids(self) -> pd.Series:
        return ids_of(self.rows, self.cfg.id_col)

    def take(self, chosen: np.ndarray) -> "Judged":
        """For the rows that a mask marks."""
        if chosen.all():
            return self
        return Judged(self.cfg, self.oof.take(chosen), self.rows[chosen].reset_index(drop=True))

    def row(self, position: int) -> pd.Series:
        return self.rows.iloc[[position]].astype(object).iloc[0]

    def heading(self, position: int) -> dict[str, Any]:
        return {"id": text(cell_text(self.ids.iloc[position])), "fold": int(self.oof.folds[position])}

    def errors(self, by_row: np.ndarray, view: dict[str, Any]) -> Errors:
        return Errors(view | {"rows": len(self.rows)}, pd.Series(by_row, index=self.ids))

    def table(self, worst: np.ndarray, columns: dict[str, Sequence[Any]]) -> dict[str, Any]:
        """`columns` have a cell for each of the positions in `worst`."""
        others = self._other_columns()
        lines = []
        for place, position in enumerate(worst):
            own = [cells[place] for cells in columns.values()]
            of_the_table = [text(cell_text(self.rows[name].iloc[position])) for name in others]
            lines.append([*self.heading(position).values(), *own, *of_the_table])
        return {"columns": [key_name(self.cfg.id_col), "fold", *columns, *others], "worst": lines}

    def _other_columns(self) -> list[str]:
        """A few more of the table's columns: those that hold text, or all if there are few."""
        shown_anyway = (*as_list(self.cfg.id_col), "fold", *as_list(self.cfg.target_cols))
        others = [name for name in self.rows if name not in shown_anyway]
        if len(others) <= _OTHER_COLUMNS:
            return others
        return [name for name in others if not is_numeric_dtype(self.rows[name])][:_OTHER_COLUMNS]


def worst_of(errors: np.ndarray) -> np.ndarray:
    """The positions of the worst rows, the very worst first."""
    sizes = np.nan_to_num(np.abs(errors), nan=np.inf)
    return np.argsort(-sizes, kind="stable")[:WORST_ROWS]
