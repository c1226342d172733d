"""The run's end of a tracker: it starts the process, passes on what that says, and waits for it a bounded time."""

import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import foldwise
from foldwise.config.options import Config, as_list
from foldwise.core.console import say, warn
from foldwise.store.run_folder import RunFolder
from foldwise.sync.trackers import Job


def installed_trackers(cfg: Config, run: RunFolder) -> list[str]:
    """The trackers that the config asks for, less the missing ones, which get a line each."""
    named, found = as_list(cfg.trackers), []
    for name in dict.fromkeys([*named, *(["neptune"] if cfg.neptune_project else [])]):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:  # a folder named wandb has a spec too
            found.append(name)
        else:
            package = "mlflow-skinny sqlalchemy alembic" if name == "mlflow" else name
            tell = warn if name in named else say
            tell(f"{name} is not installed (pip install {package}), so its logs go to {run.log}.")
    return found


class TrackerProcess:
    def __init__(self, job: Job) -> None:
        self._job, self._warned = job, False
        paths = [os.environ.get("PYTHONPATH"), str(Path(foldwise.__file__).parents[1])]  # a standalone folder's too
        self._process = subprocess.Popen(
            [sys.executable, "-m", "foldwise.sync.trackers"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            start_new_session=True,  # out of Ctrl-C's reach
        )
        self.tell(json.dumps(asdict(job)))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(line.encode() + b"\n")

    def wait(self, deadline: float) -> None:
        self._listener.join(max(0, deadline - time.monotonic()))
        if self._listener.is_alive():
            self._warn("was still behind when the run ended (tracker_wait_seconds)")
        self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            with suppress(ValueError, TypeError):  # not ours, but a start-up script's
                kind, text = json.loads(line)
                if kind == "done":
                    return
                say(text) if kind == "say" else self._warn(text)
        self._warn(f"ended early (status {self._process.wait()})")

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"The tracker {self._job.tracker} {what}. Training is not affected, and {self._job.run.log} is whole.")
