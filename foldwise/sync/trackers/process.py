"""The run's side of a tracker: it starts the process, warns once of its trouble, and waits for it a bounded time."""

import importlib.util
import threading
import time
from functools import partial

from foldwise.config.options import Config, as_list
from foldwise.core.console import say, warn
from foldwise.store.run_folder import RunFolder
from foldwise.sync.follower import Exited, Follower
from foldwise.sync.trackers import worker
from foldwise.sync.trackers.base import TrackedRun

_SECONDS_TO_CLOSE_AFTER_A_KILL = 30
_PACKAGES = {"mlflow": "mlflow-skinny sqlalchemy alembic"}


def choose_trackers(cfg: Config, run: RunFolder) -> list[str]:
    """The trackers that the config asks for, less the missing ones, which get a line each."""
    named = list(dict.fromkeys(as_list(cfg.trackers)))
    wanted = list(named)
    if cfg.neptune_project and "neptune" not in named:
        wanted.append("neptune")
    installed = []
    for name in wanted:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:  # a folder named wandb has a spec too
            installed.append(name)
            continue
        message = f"{name} is not installed (pip install {_PACKAGES.get(name, name)}), so its logs go to {run.log}."
        if name in named:
            warn(message)
        else:
            say(message)
    return installed


class TrackerProcess:
    """It imports its library at once, and reads the log from `begin` on."""

    def __init__(self, name: str, run: RunFolder) -> None:
        self._name = name
        self._run = RunFolder(run.path.absolute(), run.seed)
        self._warned = False
        self._done = threading.Event()
        self._process = Follower(name, partial(worker.main, name), self._on_message, _SECONDS_TO_CLOSE_AFTER_A_KILL)

    def begin(self, run_id: str, step: int) -> None:
        self._process.send(TrackedRun(self._run, run_id, step))

    def end(self, finished: bool) -> None:
        self._process.send(worker.RunEnded(finished))

    def wait(self, deadline: float) -> None:
        if not self._done.wait(max(0, deadline - time.monotonic())):
            self._warn("was still behind when the run ended (tracker_wait_seconds)")

    def kill(self) -> None:
        self._process.kill()

    def _on_message(self, message: object) -> None:
        match message:
            case worker.Trouble(what):
                self._warn(what)
            case worker.Done():
                self._done.set()
            case Exited(status) if not self._done.is_set():
                self._warn(f"ended early (status {status})")
                self._done.set()

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"The tracker {self._name} {what}. Training is not affected, and {self._run.log} is whole.")
