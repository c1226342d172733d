"""The report's experiments, ranked as `compare` ranks them, with the unfinished ones last."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldwise.config.options import as_list
from foldwise.core.errors import UsageError
from foldwise.store.runs import StoredRun, runs_in
from foldwise.workflow.compare import Row, compare, ranking_key
from foldwise.workflow.compare.differences import differing_options
from foldwise.workflow.experiments import Experiment, short_names
from foldwise.workflow.report.values import number, text

_GAPS_TESTED = 10


@dataclass
class Entry:
    name: str
    runs: list[StoredRun]  # all that were started
    experiment: Experiment  # of the latest run alone while none has finished
    row: Row | None = None

    @property
    def finished(self) -> bool:
        return bool(self.experiment.runs[0].result)


def read_entries(folders: list[Path], notes: list[str]) -> list[Entry]:
    entries = []
    for name, folder in zip(short_names(folders), folders, strict=True):
        try:
            runs = runs_in(folder)
            experiment = Experiment(folder, [max(runs, key=lambda run: run.manifest.started)], [])
            with suppress(UsageError):
                experiment = Experiment.load(folder)
            assert experiment.options  # reads the saved config
            entries.append(Entry(name, runs, experiment))
        except (UsageError, OSError, KeyError, ValueError) as error:  # damaged, or just being started or replaced
            notes.append(f"{folder} is left out: {error if isinstance(error, UsageError) else repr(error)}")
    return entries


def describe_leaderboards(
    entries: list[Entry], resamples: int, notes: list[str]
) -> list[tuple[list[Entry], dict[str, Any]]]:
    """One for each metric and targets, with its entries in their order."""
    if finished := {entry.experiment.path: entry for entry in entries if entry.finished}:
        comparison = compare(list(finished), resamples, _GAPS_TESTED)
        notes += comparison.warnings
        for row in comparison.rows:
            finished[row.path].row = row
    contests: dict[Any, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.row is None, entry.row.rank if entry.row else 0)):
        contests.setdefault(ranking_key(entry.experiment), []).append(entry)
    return [(contest, _board(contest)) for contest in sorted(contests.values(), key=len, reverse=True)]


def _board(entries: list[Entry]) -> dict[str, Any]:
    first = entries[0].experiment
    options = differing_options([entry.experiment for entry in entries])
    return {
        "metric": first.options.metric or "score",
        "mode": first.mode,
        "targets": as_list(first.options.target_cols),
        "options": list(options[0]),
        "rows": [
            {"name": entry.name, "options": [*map(_setting, own.values())]} | _figures(entry)
            for entry, own in zip(entries, options, strict=True)
        ],
    }


def _setting(value: Any) -> str:
    return text(number(value, 8) if isinstance(value, float) else value)  # a sweep draws 17 digits


def _figures(entry: Entry) -> dict[str, Any]:
    if not (row := entry.row):
        return {"state": "unfinished", "by_fold": []}
    figures = ("score", "fold_std", "seed_std", "gap", "low", "high", "leaderboard")
    return {key: number(getattr(row, key)) for key in figures} | {
        "rank": row.rank,
        "folds": row.folds,
        "seeds": row.seeds,
        "state": ", ".join(filter(None, [row.verdict, "partial" * row.partial])),
        "by_fold": [[int(fold), number(score)] for fold, score in row.summary.folds.items() if int(fold) >= 0],
    }
