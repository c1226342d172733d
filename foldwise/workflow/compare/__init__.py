"""The leaderboard of your own experiments."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from tqdm import tqdm

from foldwise.config.options import OPTIONS, as_list
from foldwise.core.errors import FoldwiseError, UsageError, first_few
from foldwise.core.files import write_json
from foldwise.predictions.judge import finite
from foldwise.predictions.metrics import METRICS, find_metric
from foldwise.store.describe import describe
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.runs import find_experiments
from foldwise.workflow.blend.record import Blend, is_blend
from foldwise.workflow.compare.bootstrap import RESAMPLES
from foldwise.workflow.compare.gaps import Gaps, metric_code
from foldwise.workflow.experiments import Experiment, short_names
from foldwise.workflow.summary import summarise

LEADERBOARD = "leaderboard.json"
_FEWEST_RESAMPLES = 20
_TABLES = ("train_df", "val_df", "pretrained_weights")
_NO_BEARING_ON_THE_OOF = ("batch_size_val", *(key for key, option in OPTIONS.items() if option.affects == "outputs"))


@dataclass
class Row:
    name: str
    path: Path
    experiment: Experiment = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    metric: str
    score: float | None
    fold_std: float | None
    seed_std: float | None
    folds: int
    seeds: int
    partial: bool
    leaderboard: float | None
    rank: int = 0  # from 1, among those with the same metric and targets
    gap: float | None = None  # its score less the leader's, on the rows that both have
    low: float | None = None  # the gap's 95% interval
    high: float | None = None
    verdict: str = ""  # leader, worse, noise, better; empty if the gap was not tested
    options: dict[str, Any] = field(default_factory=dict)  # its values of those that differ


@dataclass
class Comparison:
    rows: list[Row]
    warnings: list[str]
    blends: list[Blend]

    def table(self) -> pd.DataFrame:
        """A row for each experiment, and a last column for each option that differs."""
        hidden = ("experiment", "summary", "options")
        figures = pd.DataFrame([{key: v for key, v in vars(row).items() if key not in hidden} for row in self.rows])
        options = pd.DataFrame([row.options for row in self.rows], dtype=object)
        return pd.concat([figures, options.rename(columns={name: f"cfg.{name}" for name in figures})], axis=1)


def compare(paths: Sequence[str | Path] = (), resamples: int = RESAMPLES, top: int | None = None) -> Comparison:
    """Rank the experiments at or under `paths` (output/), and test the gaps of the `top` best (all) to the leader.

    Partial ones rank after whole ones. Those with another metric or other targets get a ranking of their own.
    """
    if (resamples and resamples < _FEWEST_RESAMPLES) or (top is not None and top < 1):
        raise UsageError(f"--resamples takes 0 or at least {_FEWEST_RESAMPLES}, and --top at least 1.")
    warnings: list[str] = []
    experiments = _load(paths, warnings)
    contests: dict[tuple[Any, ...], list[Row]] = {}
    for name, experiment in zip(short_names([each.path for each in experiments]), experiments, strict=True):
        row, cfg = _row(name, experiment), experiment.options
        contests.setdefault((row.metric, experiment.mode, cfg.id_col, *as_list(cfg.target_cols)), []).append(row)
    if len(contests) > 1:
        warnings.append("These experiments differ in metric or targets, so each kind is ranked apart.")
    for rows in contests.values():
        sign = 1 if rows[0].experiment.mode == "min" else -1
        rows.sort(key=lambda row: (row.score is None, row.partial, sign * (row.score or 0)))
        for rank, (row, options) in enumerate(zip(rows, differing_options([r.experiment for r in rows]), strict=True)):
            row.rank, row.options = rank + 1, options
        if (best := rows[0].score) is not None:
            rows[0].verdict = "leader"
            for row in rows[1:]:
                row.gap = None if row.score is None else row.score - best
            warnings += _unlike(rows)
            warnings += _test_gaps(rows[:top], resamples, sign) if resamples else []
    ranked = [row for rows in sorted(contests.values(), key=len, reverse=True) for row in rows]
    return Comparison(ranked, warnings, list(_blends(paths, warnings)))


def _blends(paths: Sequence[str | Path], warnings: list[str]) -> Iterator[Blend]:
    """Those that are named, or lie directly in a folder that is."""
    folders = (folder for path in map(Path, paths or ["output"]) for folder in (path, *sorted(path.glob("*"))))
    for folder in dict.fromkeys(filter(is_blend, folders)):
        try:
            yield Blend.load(folder)
        except UsageError as error:
            warnings.append(str(error))


def _load(paths: Sequence[str | Path], warnings: list[str]) -> list[Experiment]:
    found: dict[Path, Experiment] = {}
    for path in map(Path, paths or ["output"]):
        inside = find_experiments(path)
        for folder in inside or [path] * bool(paths and not is_blend(path)):
            try:
                found[folder.resolve()] = Experiment.load(folder)
            except UsageError as error:
                if folder == path:
                    raise
                warnings.append(str(error))
    if not found:
        raise UsageError(f"There is no finished experiment in {first_few(paths or ['output/'])}.")
    return list(found.values())


def _row(name: str, experiment: Experiment) -> Row:
    summary, cfg = summarise(experiment), experiment.options
    stock = find_metric(cfg.metric)
    return Row(
        name,
        experiment.path,
        experiment,
        summary,
        metric=next((name for name, metric in METRICS.items() if metric is stock), cfg.metric or "score"),
        folds=len(experiment.by_fold),
        seeds=max(map(len, experiment.by_fold.values())),
        leaderboard=_noted(experiment.path).get(experiment.identity),
        **{key: summary[key] for key in ("score", "fold_std", "seed_std", "partial")},
    )


def differing_options(experiments: Sequence[Experiment]) -> list[dict[str, Any]]:
    """Each one's values of the options, own keys, tables and source files that bear on the OOF and are not alike."""
    settings = [_settings(experiment) for experiment in experiments]
    differing: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for own in settings for key in own):
        default = describe(OPTIONS[key].default) if key in OPTIONS else None
        values = [own.get(key, default) for own in settings]
        # That another model has other files is no news.
        compared = [value for value in values if value is not None] if key.endswith(".py") else values
        if any(value != compared[0] for value in compared):
            differing[key] = values
    for key in differing.keys() & _TABLES:  # by name, and by checksum too where the name does not tell
        names = [", ".join(as_list(getattr(experiment.options, key))) or None for experiment in experiments]
        sums = [json.dumps(value) for value in differing[key]]
        if len(set(zip(names, sums, strict=True))) > len(set(names)):
            names = [n and f"{n} {' '.join(s[:7] for s in v)}" for n, v in zip(names, differing[key], strict=True)]
        differing[key] = names
    return [{key: values[place] for key, values in differing.items()} for place in range(len(experiments))]


def _settings(experiment: Experiment) -> dict[str, Any]:
    manifest = experiment.runs[0].manifest
    parts = manifest.parts.weights | manifest.predicted_with
    return {
        key: value[:7] if key.endswith(".py") else value
        for key, value in parts.items()
        if key == "final_weights" or key not in _NO_BEARING_ON_THE_OOF
    }


def _unlike(rows: list[Row]) -> Iterator[str]:
    leader, others = rows[0], [row for row in rows[1:] if row.score is not None]

    def differs(row: Row, key: str) -> bool:
        return key in row.summary and key in leader.summary and row.summary[key] != leader.summary[key]

    cases = {
        "The folds of {} differ from those of {}: their scores are on other rows, and gaps on the shared ones.": [
            row for row in others if differs(row, "ids")
        ],
        "The folds of {} differ from those of {}, so part of a gap may be due to the split.": [
            row for row in others if differs(row, "split") and not differs(row, "ids")
        ],
        "The metric's code in {} differs from that in {}, which scores the tested gaps.": [
            row for row in others if metric_code(row.experiment) != metric_code(leader.experiment)
        ],
    }
    for words, found in cases.items():
        if found:
            yield words.format(first_few(row.name for row in found), leader.name)


def _test_gaps(rows: list[Row], resamples: int, sign: int) -> Iterator[str]:
    leader, others = rows[0], [row for row in rows[1:] if row.score is not None]
    untested: dict[str, list[str]] = {}
    gaps = None
    for row in tqdm(others, "testing gaps", disable=None, leave=False, delay=2):
        try:
            if not (row.summary["pooled"] and leader.summary["pooled"]):
                raise UsageError("that takes a pooled OOF score on both sides.")
            gaps = gaps or Gaps(leader.experiment, leader.summary, resamples)
            gap, margin = gaps.of(row.experiment, row.summary)
            if not math.isfinite(gap + margin):
                raise UsageError("the metric has no value on most halves of the rows.")
        except Exception as error:  # a metric that needs all rows, for one. The ranking stands without the test.
            cause = str(error) if isinstance(error, FoldwiseError) else f"the metric failed with {error!r}."
            untested.setdefault(cause, []).append(row.name)
            continue
        row.gap, row.low, row.high = gap, gap - margin, gap + margin
        row.verdict = "noise" if abs(gap) <= margin else "worse" if sign * gap > 0 else "better"
    for cause, names in untested.items():
        yield f"The gap of {first_few(names)} is not tested: {cause}"


def _noted(path: Path) -> dict[str, float]:
    return read_stored(path / LEADERBOARD).get("scores", {}) if (path / LEADERBOARD).exists() else {}


def note_leaderboard(scores: dict[Any, float]) -> None:
    """Note leaderboard scores, by experiment's path. A score is shown for as long as the same settings are in it."""
    experiments = [(Experiment.load(path), finite(score)) for path, score in scores.items()]
    if any(score is None for _, score in experiments):
        raise UsageError("A leaderboard score must be a finite number.")
    for experiment, score in experiments:
        with FileLock(experiment.path / ".lock_summary"):
            noted = _noted(experiment.path) | {experiment.identity: score}
            write_json(experiment.path / LEADERBOARD, {"format": FORMAT, "scores": noted})
