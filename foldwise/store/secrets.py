"""Blank the secrets in Python source, before it is saved or goes into a fingerprint."""

import ast
import re
from typing import Any

from foldwise.core.secrets import is_secret, scrub, scrub_values

_STRING_OR_COMMENT = re.compile(r"#[^\n]*|(\"\"\"|'''|\"|')(?:\\.|(?!\1)[^\\])*\1", re.DOTALL)


def scrub_source(source: str) -> str:
    """Python source that still runs, with no secret in its strings or comments."""

    def hide(found: re.Match[str]) -> str:
        is_comment = found[0].startswith("#")
        if is_comment:
            return scrub(found[0])
        return scrub_values(found[0])

    return _STRING_OR_COMMENT.sub(hide, blank_secrets(source))


def blank_secrets(source: str) -> str:
    """Empty the strings that are given to a secret's name. A blank key means "use the environment's"."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return scrub(source)
    spans = set()
    for name, value in _named_values(tree):
        for literal in _literals(value):
            if is_secret(name, literal.value):
                last_line = literal.end_lineno or literal.lineno
                spans.add((literal.lineno - 1, literal.col_offset, last_line - 1, literal.end_col_offset))
    lines = source.encode().splitlines(keepends=True)  # the offsets count bytes
    for first, start, last, end in sorted(spans, reverse=True):
        lines[first : last + 1] = [lines[first][:start] + b'""' + lines[last][end:]]
    return b"".join(lines).decode()


def _named_values(tree: ast.AST) -> list[tuple[str, ast.expr]]:
    pairs: list[tuple[Any, Any]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                pairs += zip(names, values, strict=False)
            case ast.Assign(targets=targets, value=value):
                pairs += [(target, value) for target in targets]
            case ast.AnnAssign(target=target, value=value) | ast.keyword(arg=target, value=value):
                pairs.append((target, value))
            case ast.Dict(keys=keys, values=values):
                pairs += zip(keys, values, strict=True)
            case ast.arguments():
                pairs += zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
                pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
            case ast.Call(args=[*_, ast.Constant() as name, value]):  # setattr, environ.get, setdefault
                pairs.append((name, value))
    return [(_name(target), value) for target, value in pairs if value is not None]


def _name(target: Any) -> str:
    match target:
        case (
            ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name) | ast.Constant(value=str(name)) | str(name)
        ):
            return name
        case ast.Subscript(slice=key):
            return _name(key)
    return ""


def _literals(value: ast.expr) -> list[ast.Constant]:
    match value:
        case ast.Constant():
            return [value]
        case ast.BinOp(left=one, right=other) | ast.IfExp(body=one, orelse=other):
            return _literals(one) + _literals(other)
        case ast.Call(func=function, args=[_, fallback]) if _name(function) in ("get", "getenv"):
            return _literals(fallback)
        case ast.BoolOp(values=parts) | ast.List(elts=parts) | ast.Tuple(elts=parts):
            return [literal for part in parts for literal in _literals(part)]
    return []
