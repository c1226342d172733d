"""Blend experiments and outside predictions on the competition's own metric."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from foldwise.config.options import Config
from foldwise.core.console import warn
from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.tables import write_table
from foldwise.predictions.averaging import line_up, positions_of, target_columns
from foldwise.predictions.direction import metric_mode
from foldwise.predictions.judge import AnyJudge, Judge, StockJudge, finite, numeric_columns
from foldwise.predictions.metrics import METRICS, find_metric
from foldwise.predictions.splits import Tables
from foldwise.predictions.truth import Truth
from foldwise.store.sources import copy_sources
from foldwise.workflow.blend.climbing import climb, loss_of_weights, mix
from foldwise.workflow.blend.members import (
    File,
    Member,
    gather_members,
    match_columns,
    own_columns,
    predictions_in,
    read_outside_test,
)
from foldwise.workflow.blend.record import SOURCE, Blend, is_blend, member_values
from foldwise.workflow.blend.thresholds import Rule, Thresholds, apply_thresholds
from foldwise.workflow.experiments import OOF, SUBMISSION, TEST, Experiment
from foldwise.workflow.jobs.project import ProjectSpec, without_secrets
from foldwise.workflow.summary import submission_of

METHODS = ("hill", "mean", "rank", "rank-hill")


def blend(
    runs: Sequence[File],
    out: File,
    method: str = "hill",
    *,
    outside: Sequence[File | Sequence[File]] = (),
    thresholds: bool = False,
    cfg: Config | None = None,
) -> Blend:
    """Write oof.csv, blend.json, and with test predictions submission.csv, in the folder `out`.

    `outside` holds pairs of an OOF file and a test file. The metric and the tables are those of `cfg`, or else those
    that the first experiment saved.
    """
    out = Path(out)
    if method not in METHODS:
        raise UsageError(f"The methods are {', '.join(METHODS)}.{did_you_mean(method, METHODS)}")
    if out.exists() and not is_blend(out) and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} holds something other than a blend. Name a new folder.")
    members = gather_members(runs, outside)
    cfg, truth = _scoring(cfg, members[0].experiment, out)
    ranks, stock = method.startswith("rank"), find_metric(cfg.metric)
    if ranks and not thresholds and stock and stock not in map(find_metric, ("auc", "ap", "spearman")):
        warn(f"Ranks keep only the order of predictions, and {cfg.metric} looks at their values.")

    stack = _Stack.read(members, cfg, truth, ranks)
    judge = Judge.of(cfg, stack.table(stack.values[0]), stack.rows)
    if (first_score := finite(judge.score())) is None:
        raise UsageError(f"The metric gives no score for {members[0].label('oof')}, so there is nothing to blend on.")
    quick = StockJudge.matching(cfg, judge.predictions, stack.rows, first_score) or judge
    fitter = _Fitter(quick, stack.values, method.endswith("hill"), None)
    if thresholds:
        fitter.thresholds = Thresholds.of(cfg, judge.predictions, stack.rows)
    weights, rules = fitter.fit(np.ones(len(stack.rows), bool))
    values, held_out = mix(weights, stack.values), fitter.held_out(stack.folds)

    recipe = Blend(
        path=out,
        method=method,
        ranks=ranks,
        weights={member.name: float(weight) for member, weight in zip(members, weights, strict=True)},
        thresholds=rules,
        metric=cfg.metric,
        mode=metric_mode(cfg),
        score=finite(judge.score(apply_thresholds(rules, values, stack.columns))),
        held_out_score=None if held_out is None else finite(judge.score(held_out)),
        partial=len(stack.rows) < len(truth.validated),
        rows=int(stack.once.sum()),
        id_col=str(cfg.id_col),
        columns=stack.columns,
        members={},
        settings={"name": cfg.config_file.stem, "overrides": without_secrets(cfg.config_overrides)},
    )
    for member, own, columns in zip(members, stack.values, stack.origins, strict=True):
        recipe.members[member.name] = _whereabouts(recipe, member) | {
            "score": finite(quick.score(own)),
            "columns": columns,
        }
    tables = {OOF: stack.table(values).assign(fold=stack.folds)[stack.once], **_test_tables(recipe, members, cfg)}
    _write(recipe, cfg, tables)
    return recipe


def _scoring(cfg: Config | None, first: Experiment | None, out: Path) -> tuple[Config, Truth]:
    if cfg is not None:
        cfg = ProjectSpec(cfg.project_dir, str(cfg.config_file), cfg.config_overrides).load()
        cfg.run_dir, cfg.assets_dir = out, out / SOURCE / "assets"
        truth = Truth(cfg)
        if not cfg.label_range and (known := Tables(truth.table, None, None).label_range(cfg)):
            cfg.label_range = cfg.config_overrides["label_range"] = known  # saved, for predicting without the table
        return cfg, truth
    if first is None:
        raise UsageError("With only outside files, name a config with -C: it gives the metric and the tables.")
    return first.config(), first.truth


@dataclass
class _Stack:
    """All members' OOF predictions, beside the table's rows."""

    values: np.ndarray  # members x rows x columns
    columns: list[str]
    origins: list[dict[str, Any]]  # each member's own columns
    labels: pd.DataFrame  # the id, and any text that the first member has
    rows: pd.DataFrame
    folds: np.ndarray
    once: np.ndarray  # marks the first row of each id

    @classmethod
    def read(cls, members: list[Member], cfg: Config, truth: Truth, ranks: bool) -> "_Stack":
        if not cfg.id_col:
            raise UsageError("Blending joins predictions by id, so the config must set id_col.")
        id_col, lead = cfg.id_col, members[0].label("oof")
        table = members[0].oof(id_col, cfg.table_encoding)
        line_up(table, table[id_col].drop_duplicates(), lead, lead)  # refuses an id that stands twice
        joined, rows = truth.join(table, lead)
        once = ~rows[id_col].duplicated().to_numpy()
        ids, unique_rows = (rows[id_col], rows) if once.all() else (rows[id_col][once], rows[once])
        spread = slice(None) if once.all() else positions_of(rows[id_col], ids)
        if members[0].experiment:
            columns = numeric_columns(joined, id_col)
            labels, folds = joined.drop(columns=[*columns, "fold"]), joined["fold"].to_numpy()
        else:
            columns = own_columns(predictions_in(joined, rows, cfg), cfg)
            labels, folds = joined[[id_col]], np.asarray(rows.get("fold", joined.get("fold", np.zeros(len(rows), int))))
        if not columns:
            raise UsageError(f"{lead} has no numeric predictions to blend.")

        targets = target_columns(pd.DataFrame(columns=columns, dtype=float), cfg)
        chances = [column in targets and find_metric(cfg.metric) == METRICS["log_loss"] for column in columns]
        stack = cls(np.empty((len(members), len(rows), len(columns))), columns, [], labels, rows, folds, once)
        for place, member in enumerate(tqdm(members, "reading", disable=None, leave=False, delay=2)):
            name = member.label("oof")
            table = line_up(member.oof(id_col, cfg.table_encoding) if place else table, ids, name, lead)
            if "fold" in table and not _same_split(table["fold"].to_numpy(), folds[once]):
                warn(f"{name} has other folds than the blend, so held_out_score may be too good.")
            predicted = table if member.experiment else predictions_in(table, unique_rows, cfg)
            stack.origins.append(match_columns(predicted, columns, cfg, name))
            stack.values[place] = member_values(table, id_col, stack.origins[-1], ranks, name)[spread]
            if (np.abs(stack.values[place].compress(chances, axis=1) - 0.5) > 0.5 + 1e-6).any():
                raise UsageError(f"{name} has values outside 0 to 1, and {cfg.metric} needs probabilities.")
        return stack

    def table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.concat([self.labels, pd.DataFrame(values, columns=self.columns)], axis=1)


def _same_split(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether the rows are divided alike, however the folds are numbered."""
    if np.array_equal(one, other):
        return True
    pairs = pd.DataFrame({"one": one, "other": other}).drop_duplicates()
    return pairs["one"].is_unique and pairs["other"].is_unique


@dataclass
class _Fitter:
    judge: AnyJudge
    stack: np.ndarray
    climbs: bool
    thresholds: Thresholds | None

    def fit(self, chosen: np.ndarray) -> tuple[np.ndarray, dict[str, Rule]]:
        """Weights and thresholds from the chosen rows alone. The climb is judged under the mean's thresholds."""
        weights = np.full(len(self.stack), 1 / len(self.stack))
        rules = self._rules(weights, chosen)
        if self.climbs and len(weights) > 1:
            weights = climb(loss_of_weights(self.judge, self.stack, chosen, rules), len(weights))
            rules = self._rules(weights, chosen, rules)
        return weights, rules

    def _rules(self, weights: np.ndarray, chosen: np.ndarray, start: dict[str, Rule] | None = None) -> dict[str, Rule]:
        if self.thresholds is None:
            return {}
        return self.thresholds.fit(self.judge.take(chosen), mix(weights, self.stack)[chosen], chosen, start)

    def held_out(self, folds: np.ndarray) -> np.ndarray | None:
        """Each fold's rows, blended with what was fitted on the others. None if there are no others to fit on."""
        names = np.unique(folds)
        if len(names) < 2 and (self.thresholds or (self.climbs and len(self.stack) > 1)):
            return None
        values = np.empty(self.stack.shape[1:])
        for fold in tqdm(names, "holding out each fold", disable=None, leave=False, delay=2):
            own = folds == fold
            weights, rules = self.fit(~own)
            values[own] = apply_thresholds(rules, mix(weights, (rows[own] for rows in self.stack)), self.judge.columns)
        return values


def _whereabouts(recipe: Blend, member: Member) -> dict[str, Any]:
    if member.experiment:
        return {"path": recipe.relative(member.experiment.path), "runs": member.experiment.records}
    return {
        "oof": recipe.relative(member.files[0]),
        "test": recipe.relative(member.files[1]) if member.has_test else None,
    }


def _test_tables(recipe: Blend, members: list[Member], cfg: Config) -> dict[str, pd.DataFrame]:
    if lacking := [member.name for member in members if member.name in recipe.used and not member.has_test]:
        warn(f"No submission is written, since there are no test predictions of {first_few(lacking)}.")
        return {}
    tests: dict[str, pd.DataFrame] = {}
    for member in (member for member in members if member.name in recipe.used or member.files[1:]):
        origins = recipe.members[member.name]["columns"]
        own = member.experiment
        table = own.test_predictions() if own else read_outside_test(member.files[1], origins, cfg)
        if tests:  # now, and whatever its weight, so that the message names the file
            name, lead = next(iter(tests.items()))
            table = line_up(table, lead[recipe.id_col].drop_duplicates(), member.label("test"), name)
        member_values(table, recipe.id_col, origins, False, member.label("test"))
        tests[member.name] = table
    submission = submission_of(cfg, recipe.apply(tests))
    return {TEST: recipe.apply(tests, thresholds=False)} | ({} if submission is None else {SUBMISSION: submission})


def _write(recipe: Blend, cfg: Config, tables: dict[str, pd.DataFrame]) -> None:
    out = recipe.path
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {out}: {error.strerror}.") from None
    for name in (OOF, TEST, SUBMISSION):
        (out / name).unlink(missing_ok=True)
    recipe.save()  # now, for it marks the folder as a blend's, which the same command may write again
    copy_sources(cfg, out / SOURCE)
    if cfg.use_assets:
        shutil.copytree(cfg.assets_dir, out / SOURCE / "assets")
    for name, table in tables.items():
        write_table(table, out / name)
