"""Recognise keys, tokens and passwords, and keep them out of everything that is shown or saved."""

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
_DEEPEST_NESTING_SEARCHED = 5
_MOST_ITEMS_SEARCHED = 100

_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Whether a value under this name may be a secret."""
    name = _snake_case(name)
    return bool(_SECRET_NAME.search(name)) or name.rpartition("_")[2] == "token"


def is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str) or not value or not is_secret_name(name):
        return False
    if re.fullmatch(r"<.*>|\[.*\]", value):  # a placeholder, or a tokenizer's special token
        return False
    return bool(_SECRET_NAME.search(_snake_case(name)) or _CREDENTIAL.fullmatch(value))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def remember(value: object, name: str = "", depth: int = 0) -> None:
    """Note the secrets in a value and in its dicts and lists, so that `scrub` hides them wherever they turn up."""
    if isinstance(value, str):
        _remember_text(value, name)
    elif depth >= _DEEPEST_NESTING_SEARCHED:
        return
    elif isinstance(value, SimpleNamespace):
        remember(vars(value), name, depth)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            remember(item, str(key), depth + 1)
    elif isinstance(value, list | tuple):
        for item in value[:_MOST_ITEMS_SEARCHED]:
            remember(item, name, depth + 1)


def _remember_text(text: str, name: str) -> None:
    found = [match[2] for match in _URL_PASSWORD.finditer(text)]
    if is_secret(name, text):
        found = [text]
    _known.update(secret for secret in found if len(secret) >= SHORTEST_HIDDEN_ANYWHERE)


def remember_environment() -> None:
    remember({name: value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")})


def scrub(text: str) -> str:
    """Hide known secrets, passwords in URLs, and whatever stands as the value of a secret's name."""
    text = scrub_values(text)
    text = _QUOTED_BESIDE_NAME.sub(_hide_quoted, text)
    return _BESIDE_FLAG.sub(_hide_after_flag, text)


def scrub_values(text: str) -> str:
    """Hide only known secrets and passwords in URLs."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return text


def _hide_quoted(found: re.Match[str]) -> str:
    name, between, quote, value = found.groups()
    if is_secret(name, value):
        return f"{name}{between}{quote}{MASK}{quote}"
    return found[0]


def _hide_after_flag(found: re.Match[str]) -> str:
    flag, between, value = found.groups()
    if is_secret(flag, value):
        return f"{flag}{between}{MASK}"
    return found[0]


def masked(value: Any, name: str = "") -> Any:
    """A copy of plain data with its secrets hidden."""
    if is_secret(name, value):
        return MASK
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, Mapping):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, name) for item in value]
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
