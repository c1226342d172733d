"""Neptune: offline, unless NEPTUNE_API_TOKEN names a server other than the hosted service, which has closed."""

import base64
import json
import math
import os
from pathlib import Path
from urllib.parse import urlsplit

import neptune
from neptune.exceptions import MetadataInconsistency, TypeDoesNotSupportAttributeException
from neptune.types import File

from foldwise.sync.trackers import Point, Tracker, is_last_word, is_picture


class Client(Tracker):
    def open(self) -> None:
        mode = self.config["neptune_connection_mode"]
        if mode in ("async", "sync") and not server_is_named():
            mode = "offline"
        os.environ["NEPTUNE_DATA_DIRECTORY"] = str(self.job.home / ".neptune")
        self._run = neptune.init_run(
            project=self.config["neptune_project"],
            custom_run_id=self.job.run_id,
            mode=mode,
            name=self.name,
            tags=self.config["tags"],
            # Sources, diffs and console output could hold secrets.
            source_files=[],
            git_ref=False,
            capture_stdout=False,
            capture_stderr=False,
            capture_traceback=False,
            capture_hardware_metrics=False,
        )
        for key, value in self.config.items():
            self._run[f"cfg/{key}"] = value if isinstance(value, str | bool | float) else _number_or_text(value)
        self._steps: dict[str, float] = {}
        if mode == "offline":
            self.note = f"Neptune logs offline, to {self.job.home}."

    def send(self, points: list[Point]) -> None:
        for point in points:
            try:
                self._put(point.key, point)
            except (MetadataInconsistency, TypeDoesNotSupportAttributeException):
                # A name has one type there, and cannot be a curve and a folder at once.
                self._put(f"other/{type(point.value).__name__}/{point.key.replace('/', '_')}", point)

    def _put(self, key: str, point: Point) -> None:
        step, _, value = point
        if key == "sys/tags":
            self._run[key].add(json.loads(value) if str(value).startswith('["') else str(value))  # type: ignore[arg-type]
        elif isinstance(value, str) or is_last_word(point):
            self._run[key] = value
        elif isinstance(value, Path) and not is_picture(value):
            self._run[key].upload(str(value))
        elif step > self._steps.get(key, -math.inf):  # its steps must rise
            self._run[key].append(File(str(value)) if isinstance(value, Path) else value, step=step)
            self._steps[key] = step

    def close(self, finished: bool) -> None:
        self._run["sys/failed"] = not finished
        self._run.stop()


def _number_or_text(value: object) -> int | str:
    return value if isinstance(value, int) and abs(value) < 2**31 else json.dumps(value)


def server_is_named() -> bool:
    try:
        token = json.loads(base64.b64decode(os.environ["NEPTUNE_API_TOKEN"]))
        host = urlsplit(token.get("api_url") or token["api_address"]).hostname
    except (KeyError, ValueError, AttributeError):
        return False
    return bool(host) and not f".{host}".endswith(".neptune.ai")
