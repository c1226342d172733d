"""Weights & Biases: online for those who are logged in, else offline. WANDB_MODE and its other variables win."""

import itertools
import netrc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import wandb

from foldwise.sync.trackers import Point, Tracker, is_last_word, is_picture


class Client(Tracker):
    def open(self) -> None:
        mode: Any = os.environ.get("WANDB_MODE") or ("online" if is_logged_in() else "offline")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or Path.cwd().name,
            id=self.job.run_id,
            resume="allow",
            mode=mode,
            dir=self.job.home,
            name=self.name,
            group=self.config["name"],
            tags=self.config["tags"],
            config=self.config,
            # Sources, diffs and console output could hold secrets.
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, symlink=False),
        )
        # Its own steps may never go back, so they only count rows, and curves are drawn over ours.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self.memory["rows"] = max(self.memory.get("rows", 0), self._run.step)
        self.note = f"wandb logs offline, to {self.job.home}." if self._run.offline else f"wandb: {self._run.url}"

    def send(self, points: list[Point]) -> None:
        for step, of_step in itertools.groupby(points, lambda point: point.step):
            row: dict[str, Any] = {}
            for point in of_step:
                _, key, value = point
                if isinstance(value, str) or is_last_word(point):
                    self._run.summary[key] = value
                elif isinstance(value, Path) and not is_picture(value):
                    self._run.save(value, base_path=value.parent, policy="now")
                else:
                    row[key] = wandb.Image(str(value)) if isinstance(value, Path) else value
            if row:
                self._run.log(row | {"step": step}, step=self.memory["rows"], commit=True)
                self.memory["rows"] += 1

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))
        wandb.teardown()


def is_logged_in() -> bool:
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        if host in netrc.netrc(os.environ.get("NETRC")).hosts:
            return True
    return bool(os.environ.get("WANDB_API_KEY"))
