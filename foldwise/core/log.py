"""The run's own log: a JSON object a line, each with its step. Everything else that shows a run is a view of it."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from foldwise.core.console import warn
from foldwise.core.describe import describe
from foldwise.core.files import atomic, disk_errors
from foldwise.core.run_folder import RunFolder
from foldwise.core.secrets import masked


class RunLog:
    """`cfg.neptune_run`. It takes Neptune's calls (`run[key].log(value)`, `run[key] = value`) and opens no connection.

    What is logged during one step makes one line. Without a folder, as on ranks other than 0, it keeps nothing.
    """

    def __init__(self, run: RunFolder | None) -> None:
        self.run = run
        self.step = 0
        self._line: dict[str, Any] = {}
        self._owner = os.getpid()

    def write(self, values: Mapping[str, Any], step: float | None = None) -> None:
        if self.run is None:
            return
        plain = {key: _plain(key, value) for key, value in values.items()}
        if step is not None and step != self.step:
            self._append({"step": describe(step)} | plain)
        elif os.getpid() != self._owner:  # a loader worker
            self._append({"step": self.step} | plain)
        else:
            if any(self._line.get(key, value) != value for key, value in plain.items()):
                self.flush()
            self._line |= plain

    def start_step(self, step: int) -> None:
        self.flush()
        self.step = step

    def flush(self) -> None:
        line, self._line = self._line, {}
        if line:
            self._append({"step": self.step} | line)

    def _append(self, line: dict[str, Any]) -> None:
        assert self.run
        with disk_errors(self.run.log), open(self.run.log, "ab") as file:
            file.write(json.dumps(line).encode() + b"\n")

    def state_dict(self) -> dict[str, Any]:
        size = self.run.log.stat().st_size if self.run and self.run.log.exists() else 0
        return {"size": size, "step": self.step, "line": dict(self._line)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to where the state was taken, so that no step is logged twice."""
        self.step, self._line = state["step"], dict(state["line"]) if self.run else {}
        if self.run and self.run.log.exists():
            with open(self.run.log, "rb+") as file:
                file.truncate(_last_line_end(file, state["size"]))

    def __getitem__(self, key: str) -> "Field":
        return Field(self, key.strip("/"))

    def __setitem__(self, key: str, value: Any) -> None:
        self[key].log(value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_line": {}, "_owner": None}  # a copy writes each call through

    def __repr__(self) -> str:
        return "RunLog()"

    def stop(self, *_: Any, **__: Any) -> None:
        self.flush()

    wait = sync = stop


class Field:
    def __init__(self, log: RunLog, key: str) -> None:
        self._log, self._key = log, key

    def log(self, value: Any, step: float | None = None, **_: Any) -> None:
        values = dict(_flatten(self._key, value))
        self._log.write({"step_" if key == "step" else key: item for key, item in values.items()}, step)

    append = assign = add = log

    def extend(self, values: Any, steps: Any = None, **_: Any) -> None:
        for position, value in enumerate(values):
            self.log(value, None if steps is None else steps[position])

    def upload(self, file: Any, **_: Any) -> None:
        """Copy a file, or save a matplotlib figure, into the run's folder."""
        run = self._log.run
        if run is None:
            return
        name = "".join(c if c.isalnum() or c in "-_" else "_" for c in self._key) + f"_step{self._log.step}"
        try:
            is_figure = hasattr(file, "savefig")
            target = run.file("files") / (name + (".png" if is_figure else Path(file).suffix))
            with atomic(target) as partial:
                if is_figure:
                    file.savefig(partial, format="png")
                else:
                    shutil.copyfile(file, partial)
        except Exception as error:  # a picture never costs the weights
            warn(f"{self._key} was not saved: {error}")
        else:
            self._log.write({self._key: {"file": target.relative_to(run.path).as_posix()}})

    def __getitem__(self, key: str) -> "Field":
        return self._log[f"{self._key}/{key.strip('/')}"]

    def __setitem__(self, key: str, value: Any) -> None:
        self[key].log(value)


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten(f"{key}/{name}".strip("/"), item)
    else:
        yield key, value


def _plain(key: str, value: Any) -> Any:
    if type(value) in (int, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return _plain(key, value.item())
    return masked(describe(value), key.rpartition("/")[2])


def _last_line_end(file: Any, size: int) -> int:
    position = min(size, file.seek(0, os.SEEK_END))
    while position > 0:
        start = file.seek(max(0, position - 4096))
        if (found := file.read(position - start).rfind(b"\n")) >= 0:
            return start + found + 1
        position = start
    return 0


def read_log(path: str | Path) -> Iterator[dict[str, Any]]:
    """The log's lines, less a last one that is still being written."""
    with open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)
