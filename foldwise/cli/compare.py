"""Rank experiments by OOF score, with the options that differ and whether each gap is more than noise."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldwise.core.errors import UsageError, first_few

if TYPE_CHECKING:
    from foldwise.workflow.compare import Row

_LONGEST_VALUE = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="an experiment's output_dir, or a folder of them (output)")
    add("--lb", nargs=2, action="append", default=[], metavar=("RUN", "SCORE"), help="note a leaderboard score")
    add("--resamples", type=int, default=200, metavar="N", help="of the bootstrap (200); 0 tests no gap")
    add("--top", type=int, metavar="N", help="test the gaps of only the N best, for a slow metric")
    add("-o", "--out", help="also write the ranking as a table")


def run(args: argparse.Namespace) -> None:
    from foldwise.core.tables.write import writable_format, write_table
    from foldwise.workflow.compare import compare, note_leaderboard

    if args.out:
        writable_format(Path(args.out))
    note_leaderboard({path: _number(text) for path, text in args.lb})
    ranking = compare(args.runs, args.resamples, args.top)
    starts = [place for place, row in enumerate(ranking.rows) if row.rank == 1]
    ends = [*starts[1:], len(ranking.rows)]
    print("\n\n".join(_table(ranking.rows[start:end]) for start, end in zip(starts, ends, strict=True)))
    for place, blend in enumerate(ranking.blends):
        score, held_out = (_figure(figure) or "none" for figure in (blend.score, blend.held_out_score))
        about = f"{blend.metric or 'score'} {score}{' (partial)' * blend.partial}, held out {held_out}"
        print("\n" * (place == 0) + f"blend {blend.path}: {about}, of {first_few(blend.used)}")
    sys.stdout.flush()
    for warning in ranking.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if args.out:
        write_table(ranking.table(), args.out, for_spreadsheet=True)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"--lb takes a RUN and then a number such as 0.812, not {text!r}.") from None


def _figure(value: float | None, layout: str = ".5g") -> str:
    return "" if value is None else format(value, layout)


def _spelled(value: Any) -> str:
    if isinstance(value, float):  # a sweep draws 17 digits
        value = float(f"{value:.6g}")
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, separators=(",", ":"))
    half = _LONGEST_VALUE // 2
    return "None" if value is None else text if len(text) <= _LONGEST_VALUE else f"{text[: half - 3]}...{text[-half:]}"


def _table(rows: list["Row"]) -> str:
    """The leader's line has all options that differ, and each other line those that differ from the leader's."""
    leader = rows[0]

    def options(row: "Row") -> str:
        own = {key: value for key, value in row.options.items() if row is leader or value != leader.options[key]}
        return " ".join(f"{key}={_spelled(value)}" for key, value in own.items() if value or not key.endswith(".py"))

    columns = {
        "#": [str(row.rank) for row in rows],
        "experiment": [row.name for row in rows],
        leader.metric: [_figure(row.score) or "none" for row in rows],
        "fold std": [_figure(row.fold_std, ".2g") for row in rows],
        "seed std": [_figure(row.seed_std, ".2g") for row in rows],
        "folds x seeds": [f"{row.folds} x {row.seeds}{' partial' * row.partial}" for row in rows],
        "gap": [_figure(row.gap, "+.3g") for row in rows],
        "95% interval": ["" if row.low is None else f"{row.low:+.3g} to {row.high:+.3g}" for row in rows],
        "verdict": [row.verdict for row in rows],
        "LB": [_figure(row.leaderboard, "g") for row in rows],
        "options": [options(row) for row in rows],
    }
    shown = [[title, *cells] for title, cells in columns.items() if any(cells)]
    padded = [[cell.ljust(width) for cell in cells] for cells in shown for width in [max(map(len, cells))]]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
