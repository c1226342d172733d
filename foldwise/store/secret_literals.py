"""Find the secrets among the strings of a syntax tree, by what each string is given to, and cut them out."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from foldwise.core.secret_names import Suspicion, suspicion_of, suspicion_of_key
from foldwise.core.secret_spans import Span, replaced
from foldwise.core.secrets import is_pin

Finder = Callable[[str, Suspicion], list[Span]]

_HOLE = "\0"  # stands for a part of a string that is only known at run time
_LOGIN = re.compile(r"(\w+_)?login|authenticate|HTTP\w+Auth|(set|save)_\w*(key|token|password)")
_NAME_THEN_VALUE = ("get", "getenv", "setdefault", "putenv", "setattr", "getattr")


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
            self._holders[value] = name_of(target)
            if isinstance(target, ast.Name):
                self._variables[target.id].append(value)
        for target, value in assigned:
            self._mark_assigned(target, value)
        for node in ast.walk(tree):  # from the outside in
            if isinstance(node, ast.Call):
                self._mark_arguments(node)
            elif isinstance(node, ast.Dict):
                self._mark_items(node)
            elif isinstance(node, ast.List | ast.Tuple):
                self._mark_after_flags(node.elts)

    def blank(self, find: Finder) -> set[ast.AST]:
        """Cut what `find` finds out of the tree's strings. Returns those that changed."""
        changed: set[ast.AST] = set(self._pins)
        for pin in self._pins:
            pin.value = ""
        seen: set[ast.AST] = set()
        for node in ast.walk(self._tree):
            if node not in seen:
                parts = _parts(node, seen)
                changed.update(_cut(parts, self._suspicions.get(node, Suspicion.NONE), find))
        return changed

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
            case ast.Name(id=variable):
                for value in self._variables.get(variable, []):  # it may have other uses, so a word is left alone
                    self._mark(value, min(suspicion, Suspicion.IF_NO_WORD))
        for value in inner:
            self._mark(value, suspicion)

    def _mark_items(self, node: ast.Dict) -> None:
        inherited = self._suspicions.get(node, Suspicion.NONE)
        for key, value in zip(node.keys, node.values, strict=True):
            name = name_of(key) if isinstance(key, ast.Constant) else ""
            self._holders[value] = name
            self._mark(value, suspicion_of_key(name, self._holders.get(node, ""), inherited))

    def _mark_after_flags(self, items: list[ast.expr]) -> None:
        for flag, value in itertools.pairwise(items):
            if name_of(flag).startswith("--") and not name_of(value).startswith("--"):
                self._mark(value, suspicion_of(name_of(flag)))

    def _mark_arguments(self, call: ast.Call) -> None:
        function = name_of(call.func)
        is_login = _LOGIN.fullmatch(function)
        holder = function
        inherited = Suspicion.NONE
        if function in ("dict", "SimpleNamespace"):
            holder = self._holders.get(call, "")
            inherited = self._suspicions.get(call, Suspicion.NONE)

        for keyword in call.keywords:
            name = keyword.arg or ""
            self._holders[keyword.value] = name
            if is_login and name in ("key", "token"):
                self._mark(keyword.value, Suspicion.ALWAYS)
            elif function == "add_argument" and name == "default" and call.args:
                self._mark(keyword.value, suspicion_of(name_of(call.args[-1])))
            else:
                self._mark(keyword.value, suspicion_of_key(name, holder, inherited))

        for argument in call.args:
            self._holders[argument] = function
        if is_login and len(call.args) == 1:
            self._mark(call.args[0], Suspicion.IF_NO_WORD)
        elif is_login and len(call.args) == 2:  # a user and the password
            self._mark(call.args[1], Suspicion.ALWAYS)
        elif function in _NAME_THEN_VALUE and len(call.args) >= 2:
            owner = name_of(getattr(call.func, "value", None))
            self._mark(call.args[-1], suspicion_of_key(name_of(call.args[-2]), owner))


def _parts(node: ast.AST, seen: set[ast.AST]) -> list[ast.Constant | None]:
    """The literals that a string is put together from, in an f-string or with +. None is any other part."""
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
    return [None]


def _cut(parts: list[ast.Constant | None], suspicion: Suspicion, find: Finder) -> Iterator[ast.Constant]:
    if not any(parts):
        return
    texts = [_text(part) for part in parts]
    whole = "".join(texts)
    if None in parts:
        suspicion = Suspicion.NONE  # in `user + ":" + password` the literal is only glue
    spans = [(start, end) for start, end in find(whole, suspicion) if _HOLE not in whole[start:end]]

    offset = 0
    for part, text in zip(parts, texts, strict=True):
        inside = [(max(start - offset, 0), end - offset) for start, end in spans if end > offset]
        rest = replaced(text, inside, "")
        offset += len(text)
        if part and rest != text:
            part.value = rest.encode("latin-1") if isinstance(part.value, bytes) else rest
            yield part


def _text(part: ast.Constant | None) -> str:
    if part is None:
        return _HOLE
    if isinstance(part.value, bytes):
        return part.value.decode("latin-1")
    return str(part.value)
