"""What source code means: its syntax tree, without comments, docstrings, formatting and secrets."""

import ast
import functools
import itertools
import linecache
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from foldwise.core.files import digest
from foldwise.store.secrets import blank_secrets
from foldwise.store.sources import read_source

_FIELDS_OF_SPELLING = ("kind", "type_comment", "ctx")


def file_meaning(file: Path) -> str:
    try:
        return source_meaning(read_source(file))
    except (SyntaxError, UnicodeError):  # importing it will tell
        return digest(file.read_bytes())


@functools.lru_cache(maxsize=1024)
def source_meaning(source: str) -> str:
    return digest(_canonical(ast.parse(blank_secrets(source))))


def function_meaning(code: CodeType) -> str | None:
    """None if its source is not to be had, as for one that `exec` or a dataclass made."""
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    try:
        as_written, blanked = _functions_in(source), _functions_in(blank_secrets(source))
    except SyntaxError:
        return None
    # Blanking may move lines, so the function is found in the source as it is written.
    matches = [place for place, node in enumerate(as_written) if _is_source_of(node, code)]
    if not matches:
        return None
    if len(as_written) != len(blanked):
        blanked = as_written
    return digest(_canonical(blanked[matches[-1]]))


def building_code(key: str, files: Iterable[Path]) -> str:
    """The meaning of what these configs assign to `key`, and of the statements that make the names in that."""
    statements: list[Any] = []
    for file in sorted(files, key=lambda file: file.name):
        tree = ast.parse(blank_secrets(read_source(file)))
        found = list(_nodes_that_set(key, tree))
        for node in found:  # the list grows meanwhile
            for name in _variables_in(node):
                found += [other for other in _nodes_that_set(name, tree) if other not in found]
        statements += map(_canonical, found)
    return digest(statements)


def _canonical(node: Any) -> Any:
    """Empty fields are left out, since each version of Python has others."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    content = {"node": type(node).__name__}
    for name, value in ast.iter_fields(node):
        value = _canonical(value)
        if name not in _FIELDS_OF_SPELLING and value not in (None, []):
            content[name] = value
    return content


def _does_nothing(node: Any) -> bool:
    """A docstring, or the `pass` that stands in for one."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> list[Any]:
    """Outer ones before those inside them."""
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]


def _is_source_of(node: Any, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first_line = min(part.lineno for part in [node, *node.decorator_list])
        return node.name == code.co_name and first_line == code.co_firstlineno
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # A line may hold several. This one's instructions all lie in its own body.
    body_start = (node.body.lineno, node.body.col_offset)
    body_end = (node.body.end_lineno, node.body.end_col_offset)
    spans = [((line, column), (end_line, end)) for line, end_line, column, end in code.co_positions() if end]
    return any(body_start <= start and end <= body_end for start, end in spans) and all(
        (node.lineno, node.col_offset) <= start and end <= body_end for start, end in spans
    )


def _nodes_that_set(name: str, tree: ast.AST) -> Iterator[ast.AST]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value) if _mention(targets, name):
                yield value
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target) if _mention([target], name):
                yield node
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver))) if _mention([receiver], name):
                yield node
            case ast.keyword(arg=keyword, value=value) if keyword == name:
                yield value
            case ast.FunctionDef(name=defined) | ast.ClassDef(name=defined) if defined == name:
                yield node


def _mention(nodes: Iterable[ast.AST], name: str) -> bool:
    for node in itertools.chain.from_iterable(map(ast.walk, nodes)):
        if name in (getattr(node, "id", None), getattr(node, "attr", None)):
            return True
    return False


def _variables_in(node: ast.AST) -> list[str]:
    """Less the config itself, whose keys count by their values."""
    names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
    return [name for name in names if not name.lower().endswith("cfg")]
