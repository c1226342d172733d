"""Keep keys, tokens and passwords out of everything that is shown or saved."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TextIO

from foldwise.core.secret_names import (
    Suspicion,
    is_ordinary,
    is_secret_name as is_secret_name,
    suspicion_of,
    suspicion_of_key,
    suspicions_in_command,
)
from foldwise.core.secret_spans import Span, is_in_a_path, replaced, secret_spans, spans_in_sentences

MASK = "***"
# A shorter secret, such as "test", is hidden only beside its name: elsewhere it is likely an ordinary word.
SHORTEST_HIDDEN_ANYWHERE = 6

_DEEPEST_NESTING_SEARCHED = 5
_MOST_ITEMS_SEARCHED = 100

_known: set[str] = set()


def remember(value: object, name: str = "") -> None:
    """Note the secrets in a value and in its dicts and lists, so that they are hidden wherever they turn up."""
    _remember(value, name, suspicion_of(name), depth=0)


def _remember(value: object, name: str, suspicion: Suspicion, depth: int) -> None:
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    if is_pin(name, value):
        value = str(value)
    if isinstance(value, str):
        for start, end in secret_spans(value, suspicion):
            if end - start >= SHORTEST_HIDDEN_ANYWHERE:
                _known.add(value[start:end])
    elif depth >= _DEEPEST_NESTING_SEARCHED:
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            _remember(item, str(key), suspicion_of_key(str(key), name, suspicion), depth + 1)
    elif isinstance(value, list | tuple):
        for item, of_item in _items(value[:_MOST_ITEMS_SEARCHED], suspicion):
            _remember(item, name, of_item, depth + 1)


def remember_found(secret: str) -> None:
    """Note what is known to be a secret from the way that code uses it."""
    if len(secret) >= SHORTEST_HIDDEN_ANYWHERE and not is_ordinary(secret):
        _known.add(secret)


def remember_environment() -> None:
    remember(dict(os.environ))


def known_spans(text: str) -> list[Span]:
    """Where remembered secrets stand. A password that is a word is passed over, since it may be there as that word."""
    return list(_spans_of({secret for secret in _known.copy() if secret in text and not is_ordinary(secret)}, text))


def scrub(text: str) -> str:
    """Text for people to read, with its secrets hidden."""
    spans = secret_spans(text) + spans_in_sentences(text)
    secrets = _known | {text[start:end] for start, end in spans if end - start >= SHORTEST_HIDDEN_ANYWHERE}
    return replaced(text, [*spans, *_spans_of(secrets, text)], MASK)


def _spans_of(secrets: set[str], text: str) -> Iterator[Span]:
    for secret in secrets:
        if secret not in text:
            continue
        pattern = re.escape(secret)
        if is_ordinary(secret):
            pattern = rf"(?<![\w-]){pattern}(?![\w-])"
        for found in re.finditer(pattern, text):
            if not is_in_a_path(text, found.span()):
                yield found.span()


def masked(value: Any, name: str = "") -> Any:
    """A copy of plain data with its secrets hidden. Settings are read back from it, so paths and words stay whole."""

    def mask(text: str, suspicion: Suspicion) -> str:
        return replaced(text, [*secret_spans(text, suspicion), *known_spans(text)], MASK)

    if is_pin(name, value):
        return MASK
    if isinstance(value, Mapping) and not name:  # a config's keys, or overrides
        value = {key: MASK if is_pin(str(key), item) else item for key, item in value.items()}
    return _with_texts(mask, value, name, suspicion_of(name))


def blanked(value: Any, name: str = "") -> Any:
    """Plain data as it counts for a run's identity: the same whatever its secrets are, and whether they are set.

    It depends on nothing that was remembered, and so not on the environment.
    """

    def blank(text: str, suspicion: Suspicion) -> str:
        return replaced(text, secret_spans(text, suspicion), "")

    gives_access = suspicion_of(name) >= Suspicion.ALWAYS and not name.lower().endswith(("secret", "secrets"))
    if is_pin(name, value) or (gives_access and isinstance(value, str)):  # also a placeholder, or the key's file
        return ""
    return _without_unset(_with_texts(blank, value, name, suspicion_of(name)), is_secret_name(name))


def holds_a_secret(value: Any, name: str) -> bool:
    """Whether some of this plain data is taken for a secret, and so does not count for a run's identity."""
    is_left_out = isinstance(value, str) and value != "" and blanked(value, name) == ""
    return is_left_out or masked(value, name) != value


def without_remembered(value: Any) -> Any:
    """Plain data less the secrets that were copied into it from elsewhere, as by `f"-p{cfg.db_password}"`."""
    return _with_texts(lambda text, _: replaced(text, known_spans(text), ""), value, "", Suspicion.NONE)


def is_pin(name: str, value: object) -> bool:
    """Whether it is a password of digits that was typed, or parsed from a flag, as a number."""
    return type(value) is int and value >= 1000 and name.lower().endswith(("password", "passwd"))


def _with_texts(change: Callable[[str, Suspicion], str], value: Any, name: str, suspicion: Suspicion) -> Any:
    if isinstance(value, str):
        return change(value, suspicion)
    if isinstance(value, list | tuple):
        return [_with_texts(change, item, name, of_item) for item, of_item in _items(value, suspicion)]
    if not isinstance(value, Mapping):
        return value
    copy = {}
    for key, item in value.items():
        of_item = suspicion_of_key(str(key), name, suspicion)
        new_key = change(key, Suspicion.NONE) if isinstance(key, str) else key
        copy[new_key] = _with_texts(change, item, str(key), of_item)
    return copy


def _items(values: list | tuple, suspicion: Suspicion) -> Iterator[tuple[Any, Suspicion]]:
    """Each with its suspicion: in a command's arguments, a flag names the item after it."""
    words = [item if isinstance(item, str) else "" for item in values]
    for item, as_an_argument in zip(values, suspicions_in_command(words), strict=True):
        yield item, max(suspicion, as_an_argument)


def _without_unset(value: Any, under_a_secret_name: bool) -> Any:
    """A secret that is None or blank is "", and so is a collection of nothing else."""
    if isinstance(value, dict):
        value = {
            key: _without_unset(item, under_a_secret_name or is_secret_name(str(key))) for key, item in value.items()
        }
        if under_a_secret_name:
            value = {key: item for key, item in value.items() if item != ""}
    elif isinstance(value, list):
        value = [_without_unset(item, under_a_secret_name) for item in value]
        if under_a_secret_name:
            value = [item for item in value if item != ""]
    if under_a_secret_name and value in (None, [], {}):
        return ""
    return value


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
