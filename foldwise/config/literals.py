"""The value that a flag's text spells: Python's literals, in which words need no quotes."""

import ast
import itertools
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_WORDS = {"none": None, "null": None, "true": True, "false": False}
_QUOTED = r"""'[^']*'|"[^"]*\""""
_IN_BRACKETS = r"\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}"
_ITEM = re.compile(rf"\s*((?:{_QUOTED})?(?:{_IN_BRACKETS}|[^,])*)")
_DEPTH_CHANGE = dict.fromkeys("[({", 1) | dict.fromkeys("])}", -1)


def read_value(text: str) -> Any:
    """The number, list or dict that the text spells, or else the text. A ValueError says what a list must be."""
    stripped = text.strip()
    if is_bracketed(stripped) and stripped.startswith("["):
        return read_list(stripped)
    if is_bracketed(stripped):
        return tuple(read_list(stripped))
    if stripped.startswith(("{", "'", '"')):
        return _json_or_python(stripped, otherwise=text)
    numbers = [_scalar(item) for item in _items(stripped)]
    if len(numbers) > 1 and all(map(is_number, numbers)):
        return numbers
    return _scalar(text)


def read_list(text: str) -> list[Any]:
    """From `1,2`, `[1, 2]` or `(1, 2)`."""
    try:
        values = list(_literal(f"[{text}]"))
    except ValueError:  # an item is no Python, as 007 and a/b.csv are not
        if nesting(text) > 2:
            raise ValueError("a list this deep only with its words in quotes") from None
        return [_read_item(item) for item in _items(text)]
    if len(values) == 1 and isinstance(values[0], list | tuple):  # the text had brackets of its own
        return list(values[0])
    return values


def read_names(text: str) -> list[str]:
    """As `read_list`, but each item stays as it is spelled."""
    return [_unquoted(item) for item in _items(text)]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()")


def nesting(text: str) -> int:
    """How deep its brackets go, those in quotes aside."""
    return max(_depths(text), default=0)


def _depths(text: str) -> list[int]:
    """After each character."""
    changes = (_DEPTH_CHANGE.get(character, 0) for character in re.sub(_QUOTED, "", text))
    return list(itertools.accumulate(changes, lambda depth, change: max(0, depth + change)))


def _scalar(text: str) -> Any:
    word = text.strip()
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if re.match(r"0\d", word) or "_" in word:  # 007 and 2024_01 are names
        return text
    for number_type in (int, float):
        try:
            number = number_type(word)
            float(number)  # refuses an integer that no float holds
        except (ValueError, OverflowError):
            continue
        return number
    return text


def _json_or_python(source: str, otherwise: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(source)
    return otherwise


class _ItemsAsSpelled(ast.NodeTransformer):
    """A list's item means what it would mean alone: words need no quotes, and a backslash is a backslash."""

    def __init__(self, source: str) -> None:
        self._source = source.encode()  # the offsets count bytes
        lengths = map(len, self._source.splitlines(keepends=True))
        self._line_starts = list(itertools.accumulate(lengths, initial=0))

    def visit_Constant(self, node: ast.expr) -> ast.Constant:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        end = self._line_starts[(node.end_lineno or node.lineno) - 1] + (node.end_col_offset or 0)
        return ast.Constant(_read_item(self._source[start:end].decode()))

    visit_Name = visit_Dict = visit_Set = visit_Constant


def _literal(source: str) -> Any:
    if "#" in re.sub(_QUOTED, "", source):  # it would start a comment
        raise ValueError(source)
    try:
        with warnings.catch_warnings(action="ignore"):  # of backslashes in a path
            tree = ast.parse(source, mode="eval")
        return ast.literal_eval(_ItemsAsSpelled(source).visit(tree))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(source) from error


def _items(text: str) -> list[str]:
    """The parts between the commas. One in quotes or brackets may hold commas."""
    text = text.strip()
    if is_bracketed(text) and 0 not in _depths(text)[:-1]:  # unlike [CLS],[SEP]
        text = text[1:-1]
    return [item.strip() for item in _ITEM.findall(text) if item.strip()]


def _read_item(item: str) -> Any:
    if re.fullmatch(_QUOTED, item):
        return item[1:-1]
    if item.startswith("{") or re.fullmatch(_IN_BRACKETS, item):
        return read_value(item)
    return _scalar(item)


def _unquoted(item: str) -> str:
    if re.fullmatch(_QUOTED, item):
        return item[1:-1]
    return item
