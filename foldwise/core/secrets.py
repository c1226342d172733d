"""Recognise keys, tokens and passwords, and keep them out of everything that is shown or saved."""

import ast
import os
import re
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TextIO

MASK = "***"
# A shorter secret, such as "test", is hidden only beside its name: elsewhere it is likely an ordinary word.
SHORTEST_HIDDEN_ANYWHERE = 6

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|pwd|passphrase|credentials?|apikey|authorization|access_key_id"
    r"|(api|access|secret|private|account|license|auth|aws|s3|kaggle|wandb|openai|anthropic|hf|comet)_?key"
    r"|(api|access|secret|auth|session|refresh|bearer|hf|hub|huggingface|github|gh|gitlab|kaggle|wandb|neptune|slack"
    r"|telegram|bot)_token)$"
)
# Any other "token" is more likely a piece of text, unless it looks like a credential.
_CREDENTIAL = re.compile(r"(?=.*\d)[\w.:/+=-]{8,}|[\w.:/+=-]{20,}", re.ASCII)
_URL_PASSWORD = re.compile(r"(://[^/\s:@'\"]*:)([^/\s'\"{}]+)(?=@)")
_QUOTED_BESIDE_NAME = re.compile(r"""\b([\w-]+)(["']?\]?\s*[:=]\s*)(["'])((?:(?!\3).)+)\3""")
_BESIDE_FLAG = re.compile(r"(--[\w-]+)([ =])([^\s-]\S*)")
_STRING_OR_COMMENT = re.compile(r"#[^\n]*|(\"\"\"|'''|\"|')(?:\\.|(?!\1)[^\\])*\1", re.DOTALL)

_known: set[str] = set()


def is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str) or not value or re.fullmatch(r"<.*>|\[.*\]", value):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_SECRET_NAME.search(name) or (name.rpartition("_")[2] == "token" and _CREDENTIAL.fullmatch(value)))


def remember(value: object, name: str = "", depth: int = 0) -> None:
    """Note the secrets in a value and in its dicts and lists, so that `scrub` hides them wherever they turn up."""
    if isinstance(value, str):
        found = [value] if is_secret(name, value) else [match[2] for match in _URL_PASSWORD.finditer(value)]
        _known.update(secret for secret in found if len(secret) >= SHORTEST_HIDDEN_ANYWHERE and secret != MASK)
    elif depth < 5 and isinstance(value, Mapping | SimpleNamespace):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            remember(item, str(key), depth + 1)
    elif depth < 5 and isinstance(value, list | tuple):
        for item in value[:100]:
            remember(item, name, depth + 1)


def remember_environment() -> None:
    remember({name: value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")})


def scrub(text: str) -> str:
    """Hide known secrets, passwords in URLs, and whatever stands as the value of a secret's name."""
    text = _scrub_values(text)
    text = _QUOTED_BESIDE_NAME.sub(lambda m: f"{m[1]}{m[2]}{m[3]}{MASK}{m[3]}" if is_secret(m[1], m[4]) else m[0], text)
    return _BESIDE_FLAG.sub(lambda m: f"{m[1]}{m[2]}{MASK}" if is_secret(m[1], m[3]) else m[0], text)


def _scrub_values(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _URL_PASSWORD.sub(rf"\1{MASK}", text) if "://" in text else text


def masked(value: Any, name: str = "") -> Any:
    """A copy of plain data with its secrets hidden."""
    if isinstance(value, str):
        return MASK if is_secret(name, value) else scrub(value)
    if isinstance(value, Mapping):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, name) for item in value]
    return value


def scrub_source(source: str) -> str:
    """Python source that still runs, with no secret in its strings or comments."""

    def hide(found: re.Match[str]) -> str:
        return scrub(found[0]) if found[0].startswith("#") else _scrub_values(found[0])

    return _STRING_OR_COMMENT.sub(hide, blank_secrets(source))


def blank_secrets(source: str) -> str:
    """Empty the strings that are given to a secret's name. A blank key means "use the environment's"."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return scrub(source)
    lines = source.encode().splitlines(keepends=True)
    spans = {
        (literal.lineno - 1, literal.col_offset, (literal.end_lineno or 0) - 1, literal.end_col_offset)
        for name, value in _named_values(tree)
        for literal in _literals(value)
        if is_secret(name, literal.value)
    }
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


class _Scrubbed:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(scrub(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def scrub_console() -> None:
    """From here on, hide secrets in all that Python prints: a plug-in's `print(cfg)` and tracebacks too."""
    remember_environment()
    for name in ("stdout", "stderr"):
        if not isinstance(getattr(sys, name), _Scrubbed):
            setattr(sys, name, _Scrubbed(getattr(sys, name)))
