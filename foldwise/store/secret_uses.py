"""Keep code loadable once its secrets are blank. Each change does nothing while the secret has a value.

With an empty key, `wandb.login` prompts, and Hugging Face's `login` asks the Hub and fails. Its other functions send
an empty token as it is, and take the environment's only for None.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from foldwise.core.secret_literals import assignments, name_of
from foldwise.core.secret_names import Suspicion, is_secret_name, suspicion_of

_CLIENTS = ("wandb", "huggingface_hub", "comet_ml", "swanlab", "kagglehub")
_KEY_ARGUMENTS = ("key", "token", "api_key")
_COMMANDS = ("os.system", "os.popen", "subprocess.")
_GIVE_AN_EXIT_STATUS = ("system", "call", "check_call")
_NONE_MEANS_ENVIRONMENT = {
    "token": (
        *("from_pretrained", "pipeline", "load_dataset", "snapshot_download", "hf_hub_download"),
        *("HfApi", "SentenceTransformer"),
    ),
    "use_auth_token": ("from_pretrained", "pipeline", "load_dataset"),
    "api_token": ("init_run", "init_project"),
}


class Guards(ast.NodeTransformer):
    """Rewrites a tree whose `blanked` strings have lost their secrets. The expressions that it made are in `added`."""

    def __init__(self, tree: ast.AST, blanked: set[ast.AST]) -> None:
        self.added: set[ast.AST] = set()
        self._blanked = blanked
        self._imported = _imported_names(tree)
        self._statements = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        self._guarded = set(_guarded_calls(tree))
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        self._sets_a_key_in_the_environment = False
        for target, value in assignments(tree):
            if isinstance(target, ast.Name | ast.Attribute):
                self._values[ast.unparse(target)].append(value)
            elif _is_in_environ(target) and suspicion_of(name_of(target)) >= Suspicion.ALWAYS:
                self._sets_a_key_in_the_environment = True

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        for target in node.targets:
            if isinstance(target, ast.Subscript) and _is_in_environ(target):
                node.value = self._or_the_environments(target.value, target.slice, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        function = name_of(node.func)
        if isinstance(node.func, ast.Attribute) and function == "update" and name_of(node.func.value) == "environ":
            self._keep_in_update(node.func.value, node)
        for keyword in node.keywords:
            if function in _NONE_MEANS_ENVIRONMENT.get(keyword.arg or "", ()) and self._may_be_blank(keyword.value):
                keyword.value = self._or(keyword.value, "None")

        if node in self._guarded:
            return node
        if self._full_name(node.func).rpartition(".")[2] == "login":
            return self._guard_login(node)
        if node.args and self._full_name(node.func).startswith(_COMMANDS):
            return self._guard_command(node)
        return node

    def _guard_login(self, call: ast.Call) -> ast.expr:
        keys = [keyword.value for keyword in call.keywords if keyword.arg in _KEY_ARGUMENTS] or call.args[:1]
        is_known_client = self._full_name(call.func).partition(".")[0] in _CLIENTS
        if not is_known_client:
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            if call in self._statements and any(self._held_a_secret(argument) for argument in arguments):
                return self._only_if([], call, True)
            return call
        if keys and _is_lookup(keys[0]):
            return self._only_if(keys[:1], call, True)
        if keys and (self._held_a_secret(keys[0]) or _is_blank(keys[0])):
            return self._only_if([], call, True)
        if not keys and (self._blanked or self._sets_a_key_in_the_environment):
            return self._only_if([], call, True)
        return call

    def _guard_command(self, call: ast.Call) -> ast.expr:
        if call not in self._statements and name_of(call.func) not in _GIVE_AN_EXIT_STATUS:
            return call
        command = call.args[0]
        if self._held_a_secret(command):
            return self._only_if([], call, 0)
        keys = [piece for piece in _pieces(command) if _names_a_secret(piece)]
        if keys:
            return self._only_if(keys, call, 0)
        return call

    def _keep_in_update(self, environ: ast.expr, call: ast.Call) -> None:
        for keyword in call.keywords:
            if keyword.arg:
                keyword.value = self._or_the_environments(environ, ast.Constant(keyword.arg), keyword.value)
        match call.args:
            case [ast.Dict(keys=keys, values=values)]:
                for place, key in enumerate(keys):
                    if key:
                        values[place] = self._or_the_environments(environ, key, values[place])
            case [items] if _is_lookup(items) and (self._blanked or _names_a_secret(items)):
                is_kept = f"value or name not in {ast.unparse(environ)}"
                code = f"{{name: value for name, value in dict({ast.unparse(items)}).items() if {is_kept}}}"
                call.args = [self._in_place_of(items, _parsed(code))]

    def _or_the_environments(self, environ: ast.expr, key: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(key, ast.Constant):
            is_a_key = suspicion_of(name_of(key)) >= Suspicion.ALWAYS and self._may_be_blank(value)
            is_at_risk = is_a_key or self._held_a_secret(value)
        else:  # a loop over a dict of keys
            is_at_risk = bool(self._blanked) and _is_lookup(key) and _is_lookup(value)
        if is_at_risk:
            return self._or(value, f"{ast.unparse(environ)}.get({ast.unparse(key)}, '')")
        return value

    def _may_be_blank(self, value: ast.expr) -> bool:
        return _is_blank(value) or _is_lookup(value)

    def _held_a_secret(self, value: ast.expr, followed: frozenset[str] = frozenset()) -> bool:
        """Whether a secret was cut out of this string or command, or out of a variable that goes into it."""
        for piece in _pieces(value):
            if piece in self._blanked:
                return True
            variable = ast.unparse(piece)
            if variable in followed:
                continue
            if any(self._held_a_secret(earlier, followed | {variable}) for earlier in self._values.get(variable, [])):
                return True
        return False

    def _full_name(self, function: ast.expr) -> str:
        first, dot, rest = ast.unparse(function).partition(".")
        return self._imported.get(first, first) + dot + rest

    def _or(self, value: ast.expr, fallback: str) -> ast.expr:
        other = _parsed(fallback)
        choices = [value]
        if isinstance(value, ast.BoolOp) and isinstance(value.op, ast.Or):
            choices = value.values
        if ast.dump(other) in map(ast.dump, choices):
            return value
        return self._in_place_of(value, ast.BoolOp(ast.Or(), [*choices, other]))

    def _only_if(self, keys: list[ast.expr], call: ast.Call, success: int) -> ast.expr:
        """The call where all `keys` have a value, and never if there are none."""
        condition = " and ".join(f"({ast.unparse(key)})" for key in keys) or "False"
        return self._in_place_of(call, ast.IfExp(_parsed(condition), call, ast.Constant(success)))

    def _in_place_of(self, old: ast.expr, new: ast.expr) -> ast.expr:
        self.added.add(new)
        return ast.copy_location(new, old)


def _parsed(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def _imported_names(tree: ast.AST) -> dict[str, str]:
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def _guarded_calls(tree: ast.AST) -> Iterator[ast.expr]:
    """Those that an earlier blanking has dealt with."""
    for node in ast.walk(tree):
        match node:
            case ast.IfExp(body=ast.Call() as call, orelse=ast.Constant(value=True | 0)):
                yield call


def _is_in_environ(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and name_of(node.value) == "environ"


def _is_blank(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == ""


def _is_lookup(node: ast.expr) -> bool:
    """Whether it only reads a variable, an attribute or an item, so that it can be evaluated twice."""
    match node:
        case ast.Name():
            return True
        case ast.Attribute(value=owner) | ast.Subscript(value=owner, slice=ast.Constant() | ast.Name()):
            return _is_lookup(owner)
        case ast.Call(func=function, args=[ast.Constant(), *_]) if name_of(function) in ("get", "getenv"):
            return _is_lookup(function)
        case ast.BoolOp(values=choices):
            return all(_is_lookup(choice) or _is_blank(choice) for choice in choices)
    return False


def _names_a_secret(node: ast.expr) -> bool:
    """Whether it reads `cfg.hf_token`, `secrets["hf"]` or the like."""
    names = [name_of(node)]
    if isinstance(node, ast.Subscript):
        names.append(name_of(node.value))
    return _is_lookup(node) and any(is_secret_name(name) for name in names)


def _pieces(node: ast.expr) -> Iterator[ast.expr]:
    """What a string or a list of arguments is put together from."""
    inner: list[ast.expr]
    match node:
        case ast.JoinedStr(values=parts) | ast.BoolOp(values=parts) | ast.List(elts=parts) | ast.Tuple(elts=parts):
            inner = parts
        case ast.FormattedValue(value=value):
            inner = [value]
        case ast.BinOp(left=one, right=other) | ast.IfExp(body=one, orelse=other):
            inner = [one, other]
        case ast.Call(func=ast.Attribute(value=text, attr="format" | "split" | "join" | "strip" | "get" | "getenv")):
            inner = [text, *node.args, *(keyword.value for keyword in node.keywords)]
        case _:
            yield node
            return
    for part in inner:
        yield from _pieces(part)
