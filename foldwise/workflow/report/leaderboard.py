"""The report's experiments, ranked as `compare` ranks them, with the unfinished ones last."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldwise.config.options import as_list
from foldwise.core.errors import UsageError
from foldwise.store.runs import StoredRun, runs_in
from foldwise.workflow.compare import Row, compare, ranking_key
from foldwise.workflow.compare.differences import differing_options
from foldwise.workflow.experiments import Experiment, latest, short_names
from foldwise.workflow.report.values import number, text

_GAPS_TESTED = 10
_DIGITS_OF_AN_OPTION = 8  # a sweep draws 17


@dataclass
class Entry:
    name: str
    runs: list[StoredRun]  # all that were started
    experiment: Experiment  # of the latest run alone while none has finished
    row: Row | None = None  # once it is ranked

    @property
    def finished(self) -> bool:
        return self.experiment.runs[0].result is not None


def read_entries(folders: list[Path], table_encoding: str | None, notes: list[str]) -> list[Entry]:
    entries = []
    for name, folder in zip(short_names(folders), folders, strict=True):
        try:
            entries.append(_read_entry(name, folder, table_encoding))
        except UsageError as error:
            notes.append(f"{folder} is left out: {error}")
        except (OSError, KeyError, ValueError) as error:  # damaged, or just being started or replaced
            notes.append(f"{folder} is left out: {error!r}")
    return entries


def _read_entry(name: str, folder: Path, table_encoding: str | None) -> Entry:
    runs = runs_in(folder)
    if any(run.result for run in runs):
        experiment = Experiment.load(folder, table_encoding=table_encoding)
    else:
        experiment = Experiment(folder, [latest(runs)], left_out=[])
    _ = experiment.options  # read now, so that a damaged config file leaves out just this experiment
    return Entry(name, runs, experiment)


def rank(entries: list[Entry], resamples: int, table_encoding: str | None, notes: list[str]) -> list[list[Entry]]:
    """Give each finished entry its row. Returns a ranking for each metric and targets, the longest first."""
    finished = {entry.experiment.path: entry for entry in entries if entry.finished}
    if finished:
        comparison = compare(list(finished), resamples, _GAPS_TESTED, table_encoding=table_encoding)
        notes += comparison.warnings
        for row in comparison.rows:
            finished[row.path].row = row

    rankings: dict[Any, list[Entry]] = {}
    for entry in sorted(entries, key=_place):
        rankings.setdefault(ranking_key(entry.experiment), []).append(entry)
    return sorted(rankings.values(), key=len, reverse=True)


def _place(entry: Entry) -> float:
    if entry.row is None:
        return math.inf
    return entry.row.rank


def describe_ranking(entries: list[Entry]) -> dict[str, Any]:
    first = entries[0].experiment
    options = differing_options([entry.experiment for entry in entries])
    rows = []
    for entry, own in zip(entries, options, strict=True):
        settings = [_option_text(value) for value in own.values()]
        rows.append({"name": entry.name, "options": settings} | _scores(entry.row))
    return {
        "metric": first.options.metric or "score",
        "mode": first.mode,
        "targets": as_list(first.options.target_cols),
        "options": list(options[0]),
        "rows": rows,
    }


def _option_text(value: Any) -> str:
    if isinstance(value, float):
        return text(number(value, _DIGITS_OF_AN_OPTION))
    return text(value)


def _scores(row: Row | None) -> dict[str, Any]:
    if row is None:
        return {"state": "unfinished", "by_fold": []}
    states = []
    if row.verdict:
        states.append(row.verdict)
    if row.partial:
        states.append("partial")
    if row.summary.no_score:
        states.append("stale: see the notes")
    return {
        "score": number(row.score),
        "fold_std": number(row.fold_std),
        "seed_std": number(row.seed_std),
        "gap": number(row.gap),
        "low": number(row.low),
        "high": number(row.high),
        "leaderboard": number(row.leaderboard),
        "leak": row.leak,
        "rank": row.rank,
        "folds": row.folds,
        "seeds": row.seeds,
        "state": ", ".join(states),
        "by_fold": [[int(fold), number(score)] for fold, score in row.summary.folds.items() if int(fold) >= 0],
    }
