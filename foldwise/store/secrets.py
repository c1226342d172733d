"""Blank the secrets in Python source, before it is saved or goes into a fingerprint."""

import ast
import functools
import io
import tokenize
import warnings
from collections.abc import Iterator

from foldwise.core.secret_literals import Finder, Literals, docstrings
from foldwise.core.secret_names import Suspicion
from foldwise.core.secret_spans import Span, replaced, secret_spans, spans_in_remark
from foldwise.core.secrets import MASK, known_spans
from foldwise.store.secret_uses import Guards


@functools.lru_cache(maxsize=256)
def blank_secrets(source: str) -> str:
    """Source that still loads, with the secrets cut out of its strings and comments. It depends on the text alone."""
    return _without_secrets(source, secret_spans)


def scrub_source(source: str) -> str:
    """As `blank_secrets`, and also without the secrets that are only known from the config or the environment."""

    def find(text: str, suspicion: Suspicion) -> list[Span]:
        return [*secret_spans(text, suspicion), *known_spans(text)]

    return _without_secrets(source, find)


def _without_secrets(source: str, find: Finder) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # importing the file tells of its invalid escapes
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return replaced(source, find(source, Suspicion.NONE) + spans_in_remark(source, nearby=""), MASK)

    blanked = Literals(tree).blank(find)
    guards = Guards(tree, blanked - docstrings(tree))
    guards.visit(tree)
    source = _rewritten(source, list(_outermost(tree, blanked | guards.added)))
    return _with_masked_comments(source, find)


def _outermost(tree: ast.AST, changed: set[ast.AST]) -> Iterator[tuple[ast.expr, str]]:
    """The expressions to write anew, with their code. An f-string goes whole: in 3.11 its parts have no position."""
    waiting = [tree]
    while waiting:
        parent = waiting.pop()
        for node in ast.iter_child_nodes(parent):
            in_f_string = isinstance(node, ast.JoinedStr) and not changed.isdisjoint(ast.walk(node))
            if isinstance(node, ast.expr) and (node in changed or in_f_string):
                yield node, _code(node, parent)
            else:
                waiting.append(node)


def _code(node: ast.expr, parent: ast.AST) -> str:
    code = ast.unparse(node)
    if code == "''":
        return '""'
    stands_alone = isinstance(parent, ast.Expr | ast.Assign | ast.keyword)
    if isinstance(node, ast.IfExp | ast.BoolOp) and not stands_alone:
        return f"({code})"
    return code


def _rewritten(source: str, edits: list[tuple[ast.expr, str]]) -> str:
    lines = source.encode().splitlines(keepends=True)  # the offsets count bytes
    edits.sort(key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True)
    for node, code in edits:
        first = node.lineno - 1
        last = (node.end_lineno or node.lineno) - 1
        lines[first : last + 1] = [lines[first][: node.col_offset] + code.encode() + lines[last][node.end_col_offset :]]
    return b"".join(lines).decode()


def _with_masked_comments(source: str, find: Finder) -> str:
    lines = io.StringIO(source, newline="").readlines()
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        if token.type != tokenize.COMMENT:
            continue
        row, start = token.start
        line = lines[row - 1]
        nearby = "".join(lines[max(row - 2, 0) : row])
        spans = find(token.string, Suspicion.NONE) + spans_in_remark(token.string, nearby)
        lines[row - 1] = line[:start] + replaced(token.string, spans, MASK) + line[token.end[1] :]
    return "".join(lines)
