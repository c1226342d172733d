"""Whether runs were scored by the same metric."""

import ast
from pathlib import Path

from foldwise.predictions.metrics import find_metric
from foldwise.store.runs import StoredRun


def metric_name(name: str | None) -> str:
    """The same for every alias of a stock metric."""
    stock = find_metric(name)
    if stock:
        return stock.name
    return name or "score"


def metric_code(run: StoredRun) -> dict[str, str]:
    """A digest of each file of the metric."""
    made_with = run.manifest.predicted_with
    return {file: code for file, code in made_with.items() if file == "metrics.py" or file.startswith("metrics/")}


def same_metric(one: StoredRun, other: StoredRun) -> bool:
    names = {metric_name(run.manifest.predicted_with.get("metric")) for run in (one, other)}
    if len(names) > 1 or metric_code(one).keys() != metric_code(other).keys():
        return False
    if metric_code(one) == metric_code(other):
        return True
    # Each stored format takes its digests in another way, so the saved files decide.
    return has_metric_of(other.folder.source, one)


def has_metric_of(source: Path, run: StoredRun) -> bool:
    """Whether a saved source holds the code that scored the run."""
    return all(_same_code(run.folder.source / file, source / file) for file in metric_code(run))


def _same_code(one: Path, other: Path) -> bool:
    try:
        return ast.dump(ast.parse(one.read_bytes())) == ast.dump(ast.parse(other.read_bytes()))
    except (OSError, SyntaxError):
        return False
