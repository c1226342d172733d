"""MLflow: the store that MLFLOW_TRACKING_URI names, else output/mlflow.db in the working folder."""

import json
import os
import re
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from foldwise.sync.trackers import Point, Tracker

_LONGEST_VALUE = 5000


class Client(Tracker):
    def open(self) -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('output/mlflow.db').absolute()}"
        database = Path(uri.removeprefix("sqlite:///")).absolute() if uri.startswith("sqlite:///") else None
        if database:
            database.parent.mkdir(parents=True, exist_ok=True)
            self.note = f"MLflow logs to {database}."
        # Processes that create one database together crash.
        with FileLock(database.with_name(f".{database.name}.lock")) if database else nullcontext():
            self._client = MlflowClient(uri)
            experiment = self._experiment((database.parent / "mlartifacts").as_uri() if database else None)
        if earlier := self._client.search_runs([experiment], f"tags.foldwise_run = '{self.job.run_id}'"):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
            return
        self.memory["sent"] = {}  # this store has none of it
        tags = {"foldwise_run": self.job.run_id} | {_name(tag): "" for tag in self.config["tags"] or []}
        self._id = self._client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in self.config.items()}
        self._client.log_batch(self._id, params=[Param(_name(k), text[:_LONGEST_VALUE]) for k, text in texts.items()])

    def _experiment(self, artifacts: str | None) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or Path.cwd().name
        if not self._client.get_experiment_by_name(name):
            with suppress(MlflowException):  # another run was quicker
                self._client.create_experiment(name, artifacts)
        if not (experiment := self._client.get_experiment_by_name(name)):
            return self._client.create_experiment(name, artifacts)  # to hear why not
        return experiment.experiment_id

    def send(self, points: list[Point]) -> None:
        now = int(time.time() * 1000)
        for _, _, value in points:
            if isinstance(value, Path):
                self._client.log_artifact(self._id, str(value))
        texts = {_name(key): value[:_LONGEST_VALUE] for _, key, value in points if isinstance(value, str)}
        metrics = [Metric(_name(key), value, now, int(step)) for step, key, value in points if isinstance(value, float)]
        self._client.log_batch(self._id, metrics=metrics, tags=[RunTag(*pair) for pair in texts.items()])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


def _name(key: str) -> str:
    """MLflow refuses a whole batch for one name such as map@3."""
    parts = (re.sub(r"[^\w .-]|^\.+", "_", part) for part in key.split("/") if part)
    return "/".join(parts)[:250].rstrip("/") or "_"
