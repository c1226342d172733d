"""Find the secrets among the strings of a syntax tree, by what each string is given to, and cut them out."""

import ast
import functools
import re
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from foldwise.core.secret_names import Suspicion, is_a_table, suspicion_of, suspicion_of_key, suspicions_in_command
from foldwise.core.secret_spans import Span, replaced, secret_spans, spans_in_remark
from foldwise.core.secrets import is_pin, remember_found

Finder = Callable[[str, Suspicion], list[Span]]

_HOLE = "\0"  # stands for a part of a string that is only known at run time
_LOGIN = re.compile(r"(\w+_)?login|authenticate|HTTP\w+Auth|(set|save)_\w*(key|token|password)")
_NAME_THEN_VALUE = ("get", "getenv", "setdefault", "putenv", "setattr", "getattr")
_ADD_TO = ("append", "extend", "add")


def remember_secrets_in(files: Iterable[Path]) -> None:
    """Note the strings that these files use as secrets. They are read as one, since one may set what another uses."""
    sources = []
    for file in sorted(files):
        with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as source:  # importing it will tell
            sources.append(source.read())
    for secret in _secrets_in(tuple(sources)):
        remember_found(secret)


@functools.lru_cache(maxsize=64)
def _secrets_in(sources: tuple[str, ...]) -> list[str]:
    tree = ast.Module(body=[], type_ignores=[])
    for source in sources:
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            tree.body += ast.parse(source).body
    return list(Literals(tree).secrets())


def docstrings(tree: ast.AST) -> set[ast.AST]:
    """With all other strings that stand as statements."""
    statements = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    return {node for node in statements if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def name_of(node: ast.AST | None) -> str:
    """The last name in `cfg.hf_token`, `os.environ["HF_TOKEN"]` or `wandb.login`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=key):
            return name_of(key)
    return ""


def assignments(tree: ast.AST) -> Iterator[tuple[ast.AST, ast.expr]]:
    """Each target with its value, the defaults of parameters included."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                yield from zip(names, values, strict=False)
            case ast.Assign(targets=targets, value=value):
                yield from ((target, value) for target in targets)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
                yield target, value
            case ast.arguments():
                yield from zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
                for parameter, default in zip(node.kwonlyargs, node.kw_defaults, strict=True):
                    if default:
                        yield parameter, default


class Literals:
    """The strings of one tree, each with the suspicion that its place gives it."""

    def __init__(self, tree: ast.AST) -> None:
        self._tree = tree
        self._suspicions: dict[ast.AST, Suspicion] = {}
        self._holders: dict[ast.AST, str] = {}
        self._variables: dict[str, list[ast.expr]] = defaultdict(list)
        self._pins: list[ast.Constant] = []

        assigned = list(assignments(tree))
        for target, value in assigned:
            self._note_holder(value, name_of(target))
            self._note_variable(_spelling(target), value)
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                for target, value in assignments(node):
                    self._note_variable(f"{node.name}.{_spelling(target)}", value)
        for target, value in assigned:
            self._mark_assigned(target, value)
        for node in ast.walk(tree):  # from the outside in
            if isinstance(node, ast.Call):
                self._mark_arguments(node)
            elif isinstance(node, ast.Dict):
                self._mark_items(node)
            elif isinstance(node, ast.List | ast.Tuple):
                self._mark_command(node.elts)
            elif isinstance(node, ast.JoinedStr | ast.BinOp):
                self._mark_holes(_parts(node, set()))
            elif isinstance(node, ast.AugAssign):
                self._mark_added(node.target, node.value)

    def secrets(self) -> Iterator[str]:
        """The secrets in the strings that are under suspicion."""
        for node, suspicion in self._suspicions.items():
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield from (node.value[start:end] for start, end in secret_spans(node.value, suspicion))

    def blank(self, find: Finder) -> set[ast.AST]:
        """Cut what `find` finds out of the tree's strings. Returns those that changed."""
        changed: set[ast.AST] = set(self._pins)
        for pin in self._pins:
            pin.value = ""

        def find_in_docstring(text: str, suspicion: Suspicion) -> list[Span]:
            return find(text, suspicion) + spans_in_remark(text, nearby=text)

        remarks = docstrings(self._tree)
        seen: set[ast.AST] = set()
        for node in ast.walk(self._tree):
            if node not in seen:
                finder = find_in_docstring if node in remarks else find
                changed.update(_cut(_parts(node, seen), self._suspicions.get(node, Suspicion.NONE), finder))
        return changed

    def _note_holder(self, value: ast.expr, name: str) -> None:
        self._holders[value] = name
        if isinstance(value, ast.List | ast.Tuple):
            for item in value.elts:
                self._note_holder(item, name)

    def _note_variable(self, variable: str, value: ast.expr) -> None:
        if not variable:
            return
        self._variables[variable].append(value)
        if isinstance(value, ast.Call):  # cfg = Config(wb="...")
            for keyword in value.keywords:
                self._variables[f"{variable}.{keyword.arg}"].append(keyword.value)
        elif isinstance(value, ast.Dict):
            for key, item in zip(value.keys, value.values, strict=True):
                if isinstance(key, ast.Constant):
                    self._variables[f"{variable}.{key.value!s}"].append(item)

    def _mark_added(self, collection: ast.expr, value: ast.expr) -> None:
        self._mark(value, min(suspicion_of(name_of(collection)), Suspicion.IF_NO_WORD))  # password += "!" is glue

    def _mark_holes(self, parts: list[ast.AST]) -> None:
        """Put each variable's text in its hole, and see whether it is a secret there."""
        texts = [_text(part) for part in parts]
        for place, part in enumerate(parts):
            hole = part.value if isinstance(part, ast.FormattedValue) else part
            for value in self._variables.get(_spelling(hole), []):
                before, text, after = "".join(texts[:place]), _text(value), "".join(texts[place + 1 :])
                if (len(before), len(before + text)) in secret_spans(before + text + after):
                    self._mark(value, Suspicion.IF_NO_WORD)

    def _mark_assigned(self, target: ast.AST, value: ast.expr) -> None:
        name = name_of(target)
        if not isinstance(target, ast.Subscript):
            self._mark(value, suspicion_of(name))
            if isinstance(value, ast.Constant) and is_pin(name, value.value):
                self._pins.append(value)
            return
        holder = name_of(target.value)
        self._mark(value, suspicion_of_key(name, holder, suspicion_of(holder)))

    def _mark(self, node: ast.expr, suspicion: Suspicion) -> None:
        """Put a value under suspicion, and with it whatever it may turn out to be."""
        if suspicion <= self._suspicions.get(node, Suspicion.NONE):
            return
        self._suspicions[node] = suspicion
        inner: list[ast.expr] = []
        match node:
            case ast.BoolOp(values=parts) | ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Set(elts=parts):
                inner = parts
            case ast.IfExp(body=one, orelse=other):
                inner = [one, other]
            case ast.Dict():
                self._mark_items(node)
            case ast.Call(func=function, args=[_, fallback]) if name_of(function) in ("get", "getenv"):
                inner = [fallback]
            case ast.Call(func=ast.Attribute(value=text, attr="strip" | "encode")):
                inner = [text]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                if suspicion is Suspicion.IF_RANDOM and not isinstance(node, ast.Name):  # key=cfg.revision
                    return
                for value in self._variables.get(_spelling(node), []):  # it may have other uses, so a word stays
                    self._mark(value, min(suspicion, Suspicion.IF_NO_WORD))
        for value in inner:
            self._mark(value, suspicion)

    def _mark_items(self, node: ast.Dict) -> None:
        inherited = self._suspicions.get(node, Suspicion.NONE)
        for key, value in zip(node.keys, node.values, strict=True):
            name = name_of(key) if isinstance(key, ast.Constant) else ""
            self._note_holder(value, name)
            self._mark(value, suspicion_of_key(name, self._holders.get(node, "dict"), inherited))

    def _mark_command(self, items: list[ast.expr]) -> None:
        words = [name_of(item) if isinstance(item, ast.Constant) else "" for item in items]
        for item, suspicion in zip(items, suspicions_in_command(words), strict=True):
            self._mark(item, suspicion)
            if suspicion:
                for value in self._variables.get(_spelling(item), []):
                    self._mark(value, Suspicion.IF_RANDOM)

    def _mark_arguments(self, call: ast.Call) -> None:
        function = name_of(call.func)
        is_login = _LOGIN.fullmatch(function)
        holder = function if is_a_table(function) else ""
        inherited = Suspicion.NONE
        if function in ("dict", "SimpleNamespace"):
            holder = self._holders.get(call, "")
            inherited = self._suspicions.get(call, Suspicion.NONE)

        for keyword in call.keywords:
            name = keyword.arg or ""
            self._note_holder(keyword.value, name)
            if is_login and name in ("key", "token"):
                self._mark(keyword.value, Suspicion.ALWAYS)
            elif function == "add_argument" and name == "default" and call.args:
                self._mark(keyword.value, suspicion_of(name_of(call.args[-1]).lstrip("-")))
            else:
                self._mark(keyword.value, suspicion_of_key(name, holder, inherited))

        for argument in call.args:
            self._holders[argument] = function
        if is_login and len(call.args) == 1:
            self._mark(call.args[0], Suspicion.IF_NO_WORD)
        elif is_login and len(call.args) == 2:  # a user and the password
            self._mark(call.args[1], Suspicion.PASSWORD)
        elif isinstance(call.func, ast.Attribute) and function in _ADD_TO and call.args:
            self._mark_added(call.func.value, call.args[0])
        elif function in _NAME_THEN_VALUE and len(call.args) >= 2:
            owner = name_of(getattr(call.func, "value", None))
            self._mark(call.args[-1], suspicion_of_key(name_of(call.args[-2]), owner))


def _spelling(node: ast.AST) -> str:
    """`cfg.wb` for both that and `cfg["wb"]`. Empty for what is no variable."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name) | ast.Subscript(value=owner, slice=ast.Constant(value=str(name))):
            if _spelling(owner):
                return f"{_spelling(owner)}.{name}"
    return ""


def _parts(node: ast.AST, seen: set[ast.AST]) -> list[ast.AST]:
    """What a string is put together from, in an f-string or with +."""
    match node:
        case ast.Constant(value=str() | bytes()):
            seen.add(node)
            return [node]
        case ast.JoinedStr(values=values):
            seen.add(node)
            return [part for value in values for part in _parts(value, seen)]
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            seen.add(node)
            return _parts(left, seen) + _parts(right, seen)
    return [node]


def _cut(parts: list[ast.AST], suspicion: Suspicion, find: Finder) -> Iterator[ast.Constant]:
    texts = [_text(part) for part in parts]
    if set(texts) <= {_HOLE}:
        return
    whole = "".join(texts)
    if _HOLE in texts:
        suspicion = Suspicion.NONE  # in `user + ":" + password` the literal is only glue
    spans = [(start, end) for start, end in find(whole, suspicion) if _HOLE not in whole[start:end]]

    offset = 0
    for part, text in zip(parts, texts, strict=True):
        inside = [(max(start - offset, 0), end - offset) for start, end in spans if end > offset]
        rest = replaced(text, inside, "")
        offset += len(text)
        if isinstance(part, ast.Constant) and rest != text:
            part.value = rest.encode("latin-1") if isinstance(part.value, bytes) else rest
            yield part


def _text(part: ast.AST) -> str:
    match part:
        case ast.Constant(value=str(text)):
            return text
        case ast.Constant(value=bytes(data)):
            return data.decode("latin-1")
    return _HOLE
