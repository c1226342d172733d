"""Whether runs were scored by the same metric."""

import ast
import functools
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import IMPORT_ROOTS, metric_file, module_file, search_path
from foldwise.core.files import read_json
from foldwise.predictions.metrics import find_metric
from foldwise.store.identity.code import file_meaning
from foldwise.store.runs import StoredRun


def metric_name(name: str | None) -> str:
    """The same for every alias of a stock metric."""
    stock = find_metric(name)
    if stock:
        return stock.name
    return name or "score"


def scores_otherwise_than_format_1(cfg: Config) -> bool:
    """Whether its stock metric has been corrected since, so that a score of 0.1.0 does not compare with today's."""
    stock = find_metric(cfg.metric)
    if stock is None:
        return False
    if stock.name == "log_loss":
        return len(as_list(cfg.target_cols)) > 1
    return stock.graded or stock.wants == "ranking"


@functools.lru_cache(maxsize=4096)
def metric_code(run: StoredRun) -> dict[str, str]:
    """The meaning of the metric's file and of the user's files that it imports, by their place in the saved source.

    The manifest's digests do not tell the metric's helpers from the postprocess's, and differ between formats.
    """
    return _code_in(run.folder.source, run.manifest.predicted_with.get("metric"))


def same_metric(one: StoredRun, other: StoredRun) -> bool:
    names = {metric_name(run.manifest.predicted_with.get("metric")) for run in (one, other)}
    if len(names) > 1:
        return False
    if not metric_code(one) or not metric_code(other):  # a saved source was removed
        return _stored_digests(one) == _stored_digests(other)
    return metric_code(one) == metric_code(other)


def has_metric_of(source: Path, run: StoredRun) -> bool:
    """Whether a saved source holds the code that scored the run."""
    return not metric_code(run) or _code_in(source, run.manifest.predicted_with.get("metric")) == metric_code(run)


def _stored_digests(run: StoredRun) -> dict[str, str]:
    made_with = run.manifest.predicted_with
    return {file: code for file, code in made_with.items() if file == "metrics.py" or file.startswith("metrics/")}


def _code_in(source: Path, metric: str | None) -> dict[str, str]:
    folders = search_path(source)
    if (source / IMPORT_ROOTS).is_file():
        folders += [source / folder for folder in read_json(source / IMPORT_ROOTS).values()]
    folders.remove(source / "configs")  # they count by their values
    code = {}
    waiting = [metric_file(Config(project_dir=source, metric=metric))]
    while waiting:
        file = waiting.pop()
        place = file.relative_to(source).as_posix()
        if place not in code and file.is_file():
            code[place] = file_meaning(file)
            waiting += [found for found in _imported_by(file, folders) if found.is_relative_to(source)]
    return code


def _imported_by(file: Path, folders: list[Path]) -> Iterator[Path]:
    for level, name in _imports_in(file.read_bytes()):
        places = folders
        if level:
            places = list(file.parents[level - 1 : level])
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            found = [module_file(place, ".".join(parts[:length])) for place in places]
            yield from islice(filter(None, found), 1)


@functools.lru_cache(maxsize=256)
def _imports_in(code: bytes) -> list[tuple[int, str]]:
    """Each one's number of leading dots, and its name. Less those of the standard library and of foldwise."""
    try:
        tree = ast.parse(code)
    except SyntaxError:
        return []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
    not_the_users = {"foldwise", *sys.stdlib_module_names}
    return [(level, name) for level, name in imports if level or name.partition(".")[0] not in not_the_users]
