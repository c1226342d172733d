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

from foldwise.core.console import say
from foldwise.sync.trackers.base import Point, Tracker, is_picture


class Client(Tracker):
    def open(self) -> None:
        mode = self.config["neptune_connection_mode"]
        if mode in ("async", "sync") and not server_is_named():
            mode = "offline"
        os.environ["NEPTUNE_DATA_DIRECTORY"] = str(self.folder / ".neptune")
        self._client = neptune.init_run(
            project=self.config["neptune_project"],
            custom_run_id=self.run.id,
            mode=mode,
            name=self.run_name,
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
            self._client[f"cfg/{key}"] = _allowed_value(value)
        self._steps: dict[str, float] = {}
        if mode == "offline":
            say(f"Neptune logs offline, to {self.folder}.")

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
            self._client[key].add(_tags(str(value)))
        elif isinstance(value, str) or point.is_result:
            self._client[key] = value
        elif isinstance(value, Path) and not is_picture(value):
            self._client[key].upload(str(value))
        elif step > self._steps.get(key, -math.inf):  # its steps must rise
            if isinstance(value, Path):
                self._client[key].append(File(str(value)), step=step)
            else:
                self._client[key].append(value, step=step)
            self._steps[key] = step

    def close(self, finished: bool) -> None:
        self._client["sys/failed"] = not finished
        self._client.stop()


def _allowed_value(value: object) -> str | float:
    """Neptune takes text, floats and integers of 32 bits."""
    if isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**31):
        return value
    return json.dumps(value)


def _tags(text: str) -> list[str] | str:
    """A logged list arrives as JSON."""
    if text.startswith('["'):
        return json.loads(text)
    return text


def server_is_named() -> bool:
    try:
        token = json.loads(base64.b64decode(os.environ["NEPTUNE_API_TOKEN"]))
        host = urlsplit(token.get("api_url") or token["api_address"]).hostname
    except (KeyError, ValueError, AttributeError):
        return False
    return bool(host) and not f".{host}".endswith(".neptune.ai")
