"""What a prepared table was made from, in a hidden file beside it: the code, and the own keys that it read."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from foldwise.config.options import Config
from foldwise.config.plugins import plugin_file
from foldwise.core.files import write_json
from foldwise.store.identity import code_digests, own_values
from foldwise.store.identity.named_data import NamedData
from foldwise.store.identity.values import differences, holds_data
from foldwise.store.migrations import FORMAT, read_stored
from foldwise.store.sources import Source, reached_from, read_source

_COLUMN_OPTIONS = ("id_col", "target_cols", "group_col")


class PreparedFrom:
    def __init__(self, cfg: Config, tables: list[Path]) -> None:
        self._cfg = cfg
        self._file = tables[0].with_name(f".{tables[0].name}.prepared.json")
        self._started = tables[0].with_name(f".{tables[0].name}.unfinished")

    def changes(self) -> dict[str, str]:
        """A source that is no longer named is no change: the table may be all that came to this machine."""
        if not self._file.exists():
            return {}
        record = read_stored(self._file)
        now = self._values(NamedData(self._cfg), record["keys"].keys())
        if any(holds_data(value) and not holds_data(now.get(key)) for key, value in record["keys"].items()):
            return self._renamed(record["keys"], now)
        code = code_digests(self._cfg, self._code())
        return differences(record["keys"], now, now) | differences(record["code"], code, record["code"])

    @staticmethod
    def _renamed(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
        """With a source gone, only a path that leads elsewhere counts, so that `prepare` tells of a typo."""
        return differences(then, now, [key for key, value in now.items() if value and holds_data(then[key])])

    @contextmanager
    def watching(self) -> Iterator[Config]:
        """A config that notes which keys are read. What is written meanwhile is a product, and no source."""
        read: set[str] = set()

        class Watched(Config):
            def __getattribute__(self, name: str) -> Any:
                read.add(name)
                return super().__getattribute__(name)

        cfg = self._cfg
        watched = Watched(**vars(cfg))
        Watched.__reduce__ = lambda _: cfg.__reduce__()  # type: ignore[assignment]  # for a pool of processes
        started = self._started.stat().st_mtime_ns
        yield watched
        data = NamedData(cfg, keeps=lambda path: os.stat(path).st_mtime_ns <= started)
        self._write(self._values(data, set(read)), code_digests(cfg, self._code()))
        vars(cfg).update(vars(watched))

    def adopt(self) -> None:
        """A table with no record is taken to come from today's sources, so that their next change shows."""
        if self._file.exists():
            return
        words = _words_in(self._code())
        named = self._values(NamedData(self._cfg), words)
        with suppress(OSError):  # a folder that is only read
            self._write({key: value for key, value in named.items() if holds_data(value)}, code={})

    def _values(self, data: NamedData, keys: Collection[str]) -> dict[str, Any]:
        columns = {key: getattr(self._cfg, key) for key in _COLUMN_OPTIONS if key in keys}
        return columns | own_values(self._cfg, data, [key for key in vars(self._cfg) if key in keys])

    def _code(self) -> set[Source]:
        return reached_from(self._cfg, [plugin_file(self._cfg, "prepare")])

    def _write(self, keys: dict[str, Any], code: dict[str, str]) -> None:
        write_json(self._file, {"format": FORMAT, "keys": keys, "code": code})


def _words_in(code: Iterable[Source]) -> set[str]:
    return {word for source in code for word in re.findall(r"\w+", read_source(source.file))}
