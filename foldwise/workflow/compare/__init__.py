"""The leaderboard of your own experiments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from foldwise.config.options import as_list
from foldwise.core.errors import FoldwiseError, UsageError, first_few
from foldwise.core.files import write_json
from foldwise.core.tables import check_encoding
from foldwise.predictions.direction import as_loss
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.runs import find_experiments
from foldwise.store.summary import Summary
from foldwise.workflow.blend.record import Blend
from foldwise.workflow.blend.rescoring import THE_METRIC, change_that_outdates
from foldwise.workflow.compare.bootstrap import RESAMPLES
from foldwise.workflow.compare.differences import differing_options
from foldwise.workflow.compare.gaps import Gap, Gaps
from foldwise.workflow.experiments import Experiment, is_blend, latest, short_names
from foldwise.workflow.metric_versions import metric_name, same_metric
from foldwise.workflow.summary import summarise, summary_lock

LEADERBOARD = "leaderboard.json"
_FEWEST_RESAMPLES = 20


@dataclass
class Row:
    name: str
    path: Path
    experiment: Experiment = field(repr=False)
    summary: Summary = field(repr=False)
    metric: str
    score: float | None
    fold_std: float | None
    seed_std: float | None
    folds: int
    seeds: int
    partial: bool
    leaderboard: float | None
    leak: str | None  # what allow_leak let through
    rank: int = 0  # from 1, among those with the same metric and targets
    gap: float | None = None  # its score less the leader's, on the rows that both have
    low: float | None = None  # the gap's 95% interval
    high: float | None = None
    verdict: str = ""  # leader, worse, noise, better; empty if the gap was not tested
    options: dict[str, Any] = field(default_factory=dict)  # its values of those that differ


@dataclass
class Comparison:
    rankings: list[list[Row]]  # one for each metric and targets, the longest first
    warnings: list[str]
    blends: list[Blend]

    @property
    def rows(self) -> list[Row]:
        return [row for ranking in self.rankings for row in ranking]

    def table(self) -> pd.DataFrame:
        """A row for each experiment, and a last column for each option that differs. `leak` is there if one has any."""
        scores = pd.DataFrame([vars(row) for row in self.rows]).drop(columns=["experiment", "summary", "options"])
        if not any(row.leak for row in self.rows):
            scores = scores.drop(columns="leak")
        options = pd.DataFrame([row.options for row in self.rows], dtype=object)
        options = options.rename(columns={name: f"cfg.{name}" for name in scores})
        return pd.concat([scores, options], axis=1)


def compare(
    paths: Sequence[str | Path] = (),
    resamples: int = RESAMPLES,
    top: int | None = None,
    *,
    table_encoding: str | None = None,
) -> Comparison:
    """Rank the experiments at or under `paths` (output/), and test the gaps of the `top` best (all) to the leader.

    Partial ones rank after whole ones. Those with another metric or other targets get a ranking of their own.
    `table_encoding` is that of the user's tables that are not UTF-8.
    """
    if (resamples and resamples < _FEWEST_RESAMPLES) or (top is not None and top < 1):
        raise UsageError(f"--resamples takes 0 or at least {_FEWEST_RESAMPLES}, and --top at least 1.")
    if table_encoding:
        check_encoding(table_encoding)  # here, or it would pass for a fault of each experiment
    warnings: list[str] = []
    experiments = _load_experiments(paths, table_encoding, warnings)
    names = short_names([experiment.path for experiment in experiments])
    kinds: dict[tuple[Any, ...], dict[str, Experiment]] = {}
    for name, experiment in zip(names, experiments, strict=True):
        kinds.setdefault(ranking_key(experiment), {})[name] = experiment
    if len(kinds) > 1:
        warnings.append("These experiments differ in metric or targets, so each kind is ranked apart.")

    rankings = []
    for by_name in kinds.values():
        scorer = _scorer(by_name.values())
        rows = [_row(name, experiment, scorer) for name, experiment in by_name.items()]
        _rank(rows)
        rankings.append(rows)
        warnings += _warnings_of_changes(rows, scorer)
        scored = [row for row in rows if row.score is not None]
        if not scored:
            continue
        leader, *others = scored
        warnings += _warnings_of_unlike_scores(leader, others)
        if resamples:
            tested = [row for row in others if top is None or row.rank <= top]
            warnings += _test_gaps(leader, tested, resamples, scorer)
    blends = [_as_it_stands(blend, rankings, warnings) for blend in _load_blends(paths, table_encoding, warnings)]
    return Comparison(sorted(rankings, key=len, reverse=True), warnings, blends)


def ranking_key(experiment: Experiment) -> tuple[Any, ...]:
    """The same for experiments whose scores can be ranked together."""
    cfg = experiment.options
    return (metric_name(cfg.metric), experiment.mode, tuple(as_list(cfg.id_col)), *as_list(cfg.target_cols))


def note_leaderboard(scores: Mapping[Any, float]) -> None:
    """Note leaderboard scores, by experiment's path. A score is shown for as long as the same settings are in it."""
    experiments = [Experiment.load(path) for path in scores]
    if not all(math.isfinite(score) for score in scores.values()):
        raise UsageError("A leaderboard score must be a finite number.")
    for experiment, score in zip(experiments, scores.values(), strict=True):
        with summary_lock(experiment.path):
            noted = _noted_scores(experiment) | {experiment.identity: float(score)}
            write_json(experiment.path / LEADERBOARD, {"format": FORMAT, "scores": noted})


def _noted_scores(experiment: Experiment) -> dict[str, float]:
    """By identity."""
    file = experiment.path / LEADERBOARD
    if not file.exists():
        return {}
    return read_stored(file).get("scores", {})


def _load_experiments(paths: Sequence[str | Path], table_encoding: str | None, warnings: list[str]) -> list[Experiment]:
    """One that is named must load. One that lies in a named folder may fail with a warning."""
    found: dict[Path, Experiment] = {}
    for path in map(Path, paths or ["output"]):
        folders = find_experiments(path)
        if paths and not folders and not is_blend(path):
            folders = [path]  # loading it says what it is instead
        for folder in folders:
            try:
                found[folder.resolve()] = Experiment.load(folder, table_encoding=table_encoding)
            except UsageError as error:
                if folder == path:
                    raise
                warnings.append(str(error))
    if not found:
        raise UsageError(f"There is no finished experiment in {first_few(paths or ['output/'])}.")
    return list(found.values())


def _load_blends(paths: Sequence[str | Path], table_encoding: str | None, warnings: list[str]) -> list[Blend]:
    """Those that are named, or lie directly in a folder that is."""
    folders = []
    for path in map(Path, paths or ["output"]):
        folders += [path, *sorted(path.glob("*"))]
    blends = []
    for folder in dict.fromkeys(filter(is_blend, folders)):
        try:
            blends.append(Blend.load(folder, table_encoding=table_encoding))
        except UsageError as error:
            warnings.append(str(error))
    return blends


def _as_it_stands(blend: Blend, rankings: list[list[Row]], warnings: list[str]) -> Blend:
    """Without its scores if the table has changed, or the metric of the ranking that its members are in."""
    members = {(blend.path / member.path).resolve() for member in blend.members.values() if member.path}
    scorer = None
    for rows in rankings:
        if rows[0].metric == metric_name(blend.metric) and any(row.path.resolve() in members for row in rows):
            scorer = _scorer(row.experiment for row in rows)
    changed = change_that_outdates(blend, scorer)
    if changed is None:
        return blend
    advice = "Blend again."
    if changed == THE_METRIC:
        advice = "Blend again with -C, which takes today's."
    warnings.append(f"The blend {blend.path} has no score: {changed} has changed since it was made. {advice}")
    return replace(blend, score=None, held_out_score=None)


def _scorer(experiments: Iterable[Experiment]) -> Experiment:
    """The one that was scored last. Its metric scores a whole ranking, so that a fix to the metric reaches all."""
    by_run = {experiment.representative: experiment for experiment in experiments}
    return by_run[latest(by_run)]


def _row(name: str, experiment: Experiment, scorer: Experiment) -> Row:
    summary = summarise(experiment, scorer)
    return Row(
        name=name,
        path=experiment.path,
        experiment=experiment,
        summary=summary,
        metric=metric_name(experiment.options.metric),
        score=summary.score,
        fold_std=summary.fold_std,
        seed_std=summary.seed_std,
        folds=len(experiment.by_fold),
        seeds=max(len(runs) for runs in experiment.by_fold.values()),
        partial=summary.partial,
        leaderboard=_noted_scores(experiment).get(experiment.identity),
        leak=experiment.leak,
    )


def _rank(rows: list[Row]) -> None:
    """Sort the rows, and give each its rank, its options and its plain gap."""
    mode = rows[0].experiment.mode
    rows.sort(key=lambda row: (row.score is None, row.partial, as_loss(row.score or 0, mode)))
    options = differing_options([row.experiment for row in rows])
    for place, row in enumerate(rows):
        row.rank = place + 1
        row.options = options[place]

    leader, *others = rows
    if leader.score is None:
        return
    leader.verdict = "leader"
    for row in others:
        if row.score is not None:
            row.gap = row.score - leader.score


def _warnings_of_changes(rows: list[Row], scorer: Experiment) -> list[str]:
    """Of what makes a score here another than the one that `cv` gave."""
    warnings = []
    by_changed_table: dict[str, list[str]] = {}
    other_metric = []
    not_summed_up = []
    for row in rows:
        experiment = row.experiment
        if experiment.written_summary and not experiment.is_summed_up:
            not_summed_up.append(row.name)
        if row.summary.no_score:
            warnings.append(f"{row.name} has no score: {row.summary.no_score}")
        if row.score is None:
            continue
        if experiment.changed_table:
            by_changed_table.setdefault(experiment.changed_table, []).append(row.name)
        if not same_metric(experiment.representative, scorer.representative):
            other_metric.append(row.name)

    for table, names in by_changed_table.items():
        warnings.append(
            f"{table} has changed since the runs of {first_few(names)} were made. "
            "Their saved predictions are scored on it as it is now."
        )
    if other_metric:
        warnings.append(
            f"The metric's code in {first_few(other_metric)} differs from the latest, that of {scorer.path}. "
            "Their saved predictions are scored with the latest."
        )
    if not_summed_up:
        warnings.append(
            f"The runs of {first_few(not_summed_up)} have changed since cv summed them up. The scores here are "
            "those of today's runs. Run cv again to bring oof.csv, cv.json and submission.csv up to date."
        )
    return warnings


def _warnings_of_unlike_scores(leader: Row, others: list[Row]) -> list[str]:
    other_rows = []
    other_split = []
    other_labels = []
    for row in others:
        if row.summary.ids and leader.summary.ids:
            if row.summary.ids != leader.summary.ids:
                other_rows.append(row.name)
            elif row.summary.split != leader.summary.split:
                other_split.append(row.name)
        are_known = row.summary.labels and leader.summary.labels
        if are_known and row.summary.ids == leader.summary.ids and row.summary.labels != leader.summary.labels:
            other_labels.append(row.name)

    warnings = []
    if other_rows:
        warnings.append(
            f"The folds of {first_few(other_rows)} differ from those of {leader.name}: "
            "their scores are on other rows, and gaps on the shared ones."
        )
    if other_split:
        warnings.append(
            f"The folds of {first_few(other_split)} differ from those of {leader.name}, "
            "so part of a gap may be due to the split."
        )
    if other_labels:
        warnings.append(
            f"The table of {first_few(other_labels)} has other labels than that of {leader.name}: "
            "each score is on its own table, and the tested gaps are on the leader's."
        )
    return warnings


def _test_gaps(leader: Row, others: list[Row], resamples: int, scorer: Experiment) -> list[str]:
    """Give each row its interval and verdict. Returns a warning for each cause that kept some from it."""
    untested: dict[str, list[str]] = {}
    gaps = None
    for row in tqdm(others, "testing gaps", disable=None, leave=False, delay=2):
        try:
            if not (row.summary.pooled and leader.summary.pooled):
                raise UsageError("that takes a pooled OOF score on both sides.")
            gaps = gaps or Gaps(leader.experiment, leader.summary, resamples, scorer)
            _set_verdict(row, gaps.of(row.experiment, row.summary))
        except FoldwiseError as error:
            untested.setdefault(str(error), []).append(row.name)
        except Exception as error:  # a metric that needs all rows, for one. The ranking stands without the test.
            untested.setdefault(f"the metric failed with {error!r}.", []).append(row.name)
    return [f"The gap of {first_few(names)} is not tested: {cause}" for cause, names in untested.items()]


def _set_verdict(row: Row, gap: Gap) -> None:
    if not math.isfinite(gap.size + gap.margin):
        raise UsageError("the metric has no value on most halves of the rows.")
    row.gap = gap.size
    row.low = gap.size - gap.margin
    row.high = gap.size + gap.margin
    if abs(gap.size) <= gap.margin:
        row.verdict = "noise"
    elif as_loss(gap.size, row.experiment.mode) > 0:
        row.verdict = "worse"
    else:
        row.verdict = "better"
