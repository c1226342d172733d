"""blend.json: all that it takes to repeat a blend on new predictions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, first_few
from foldwise.core.files import write_json
from foldwise.predictions.averaging import line_up
from foldwise.predictions.metrics import find_metric
from foldwise.predictions.submission import make_submission
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.workflow.blend.climbing import mix
from foldwise.workflow.blend.thresholds import Rule, apply_thresholds
from foldwise.workflow.experiments import Experiment
from foldwise.workflow.jobs.project import ProjectSpec

RECIPE, SOURCE = "blend.json", "source"
# For each of the blend's columns, the member's column that gives it, or {"one_minus": column}.
ColumnMap = Mapping[str, Any]


def is_blend(path: str | Path) -> bool:
    return (Path(path) / RECIPE).is_file()


def member_values(table: pd.DataFrame, id_col: str, columns: ColumnMap, ranks: bool, name: str) -> np.ndarray:
    """A member's predictions in the blend's columns. Ranks are within the table, from 0 to 1. Ties share one."""
    values = np.empty((len(table), len(columns)))
    for place, origin in enumerate(columns.values()):
        own = origin if isinstance(origin, str) else origin["one_minus"]
        if own not in table:
            raise UsageError(f"{name} has no column {own}, which its OOF has. It has {first_few(table)}.")
        column = pd.to_numeric(table[own], errors="coerce").astype(float)
        if (wrong := ~np.isfinite(column)).any():
            raise UsageError(
                f"{name} has no finite number for {own} in {wrong.sum():,} row(s), the first being "
                f"{id_col} {table[id_col][wrong].iloc[0]} with {str(table[own][wrong].iloc[0])!r}."
            )
        column = (column.rank() - 0.5) / len(column) if ranks else column
        values[:, place] = column if isinstance(origin, str) else 1 - column
    return values


@dataclass
class Blend:
    path: Path
    method: str
    ranks: bool
    weights: dict[str, float]
    thresholds: dict[str, Rule]
    metric: str | None
    mode: str
    score: float | None
    held_out_score: float | None
    partial: bool
    rows: int
    id_col: str
    columns: list[str]
    members: dict[str, dict[str, Any]]
    settings: dict[str, Any]  # the config's name and overrides in source/, and the folder of its assets

    @classmethod
    def load(cls, path: str | Path) -> "Blend":
        if not is_blend(path):
            raise UsageError(f"There is no {Path(path) / RECIPE}.")
        content = read_stored(Path(path) / RECIPE)
        content["settings"] = content.get("config")
        names = [field.name for field in fields(cls)[1:]]
        if missing := [name for name in names if name not in content]:
            raise UsageError(f"{Path(path) / RECIPE} is damaged: it lacks {first_few(missing)}.")
        return cls(Path(path), **{name: content[name] for name in names})

    def save(self) -> None:
        content = {field.name: getattr(self, field.name) for field in fields(self)[1:-1]}
        write_json(self.path / RECIPE, {"format": FORMAT, **content, "config": self.settings})

    def relative(self, path: str | Path) -> str:
        """A path as blend.json holds it, so that a folder with the blend and its members can move."""
        return Path(os.path.relpath(Path(path).resolve(), self.path.resolve())).as_posix()

    @property
    def used(self) -> list[str]:
        return [name for name, weight in self.weights.items() if weight]

    @property
    def outside(self) -> list[str]:
        """The members in use that came as files, and so cannot predict anew."""
        return [name for name in self.used if "runs" not in self.members[name]]

    def experiments(self) -> dict[str, Experiment]:
        """The other members in use, each with just the runs that were blended."""
        members = {name: self.members[name] for name in self.used if name not in self.outside}
        return {
            name: Experiment.load((self.path / member["path"]).resolve(), records=member["runs"])
            for name, member in members.items()
        }

    def config(self) -> Config:
        """The config whose metric scored the blend, and whose `to_submission` applies."""
        cfg = ProjectSpec((self.path / SOURCE).absolute(), self.settings["name"], self.settings["overrides"]).load()
        cfg.run_dir, cfg.assets_dir = self.path, self.path / SOURCE / "assets"
        cfg.use_assets = cfg.assets_dir.is_dir()
        return cfg

    def apply(self, predictions: Mapping[str, pd.DataFrame], thresholds: bool = True) -> pd.DataFrame:
        """Blend each used member's predictions, joined by id: ranks if any, then weights, then thresholds if any."""
        if missing := [name for name in self.used if name not in predictions]:
            raise UsageError(f"The blend needs predictions of {first_few(missing)}.")
        lead = self.used[0]
        ids = predictions[lead][self.id_col].drop_duplicates()

        def values_of(name: str) -> np.ndarray:
            table = line_up(predictions[name], ids, name, lead)
            return member_values(table, self.id_col, self.members[name]["columns"], self.ranks, name)

        values = mix((self.weights[name] for name in self.used), map(values_of, self.used))
        rules = self.thresholds if thresholds else {}
        table = pd.DataFrame(apply_thresholds(rules, values, self.columns), columns=self.columns)
        for target in rules:  # for stock metrics, the submission spells labels as its sample does
            if target in table and not find_metric(self.metric) and (table[target] % 1 == 0).all():
                table[target] = table[target].astype(int)
        text = predictions[lead].select_dtypes(exclude=["number", "bool"]).drop(columns=self.id_col, errors="ignore")
        text = text[[]] if lead in self.outside else text
        return pd.concat([ids.reset_index(drop=True), table, text.reset_index(drop=True)], axis=1)

    def submission(self, predictions: Mapping[str, pd.DataFrame], sample_path: str | None) -> pd.DataFrame:
        return make_submission(self.config(), self.apply(predictions), sample_path)
