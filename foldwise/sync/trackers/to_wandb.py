"""Weights & Biases: online for those who are logged in, else offline. WANDB_MODE and its other variables win."""

import itertools
import netrc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import wandb

from foldwise.core.console import say
from foldwise.sync.trackers.base import Point, Tracker, is_picture


class Client(Tracker):
    def open(self) -> None:
        self._client = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or Path.cwd().name,
            id=self.run.id,
            resume="allow",
            mode=_mode(),
            dir=self.folder,
            name=self.run_name,
            group=self.config["name"],
            tags=self.config["tags"],
            config=self.config,
            # Sources, diffs and console output could hold secrets.
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, symlink=False),
        )
        # Its own steps may never go back, so they only count rows, and curves are drawn over ours.
        self._client.define_metric("step", hidden=True)
        self._client.define_metric("*", step_metric="step")
        self.memory.rows = max(self.memory.rows, self._client.step)
        if self._client.offline:
            say(f"wandb logs offline, to {self.folder}.")
        else:
            say(f"wandb: {self._client.url}")

    def send(self, points: list[Point]) -> None:
        for step, of_step in itertools.groupby(points, lambda point: point.step):
            row: dict[str, Any] = {}
            for point in of_step:
                _, key, value = point
                if isinstance(value, str) or point.is_result:
                    self._client.summary[key] = value
                elif not isinstance(value, Path):
                    row[key] = value
                elif is_picture(value):
                    row[key] = wandb.Image(str(value))
                else:
                    self._client.save(value, base_path=value.parent, policy="now")
            if row:
                self._client.log(row | {"step": step}, step=self.memory.rows, commit=True)
                self.memory.rows += 1

    def close(self, finished: bool) -> None:
        self._client.finish(exit_code=int(not finished))
        wandb.teardown()


def _mode() -> Any:
    if os.environ.get("WANDB_MODE"):
        return os.environ["WANDB_MODE"]
    if is_logged_in():
        return "online"
    return "offline"


def is_logged_in() -> bool:
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        if host in netrc.netrc(os.environ.get("NETRC")).hosts:
            return True
    return bool(os.environ.get("WANDB_API_KEY"))
