"""MLflow: the store that MLFLOW_TRACKING_URI names, else output/mlflow.db in the working folder."""

import json
import os
import re
import time
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from foldwise.core.console import say
from foldwise.sync.trackers.base import Point, Tracker

_SQLITE = "sqlite:///"
_LONGEST_NAME = 250
_LONGEST_VALUE = 5000


class Client(Tracker):
    def open(self) -> None:
        experiment = self._connect()
        earlier = self._client.search_runs([experiment], f"tags.foldwise_run = '{self.run.id}'")
        if earlier:
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
        else:
            self.memory.sent.clear()  # this store has none of it
            self._create_run(experiment)

    def _connect(self) -> str:
        """Returns the experiment's id."""
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path('output/mlflow.db').absolute()}"
        if not uri.startswith(_SQLITE):
            self._client = MlflowClient(uri)
            return self._find_or_create_experiment(None)
        database = Path(uri.removeprefix(_SQLITE)).absolute()
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(database.with_name(f".{database.name}.lock")):  # processes that create one together crash
            self._client = MlflowClient(uri)
            experiment = self._find_or_create_experiment((database.parent / "mlartifacts").as_uri())
        say(f"MLflow logs to {database}.")
        return experiment

    def _find_or_create_experiment(self, artifacts: str | None) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or Path.cwd().name
        experiment = self._client.get_experiment_by_name(name)
        if experiment is not None:
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name, artifacts)
        except MlflowException:
            experiment = self._client.get_experiment_by_name(name)  # another run may have been quicker
            if experiment is None:
                raise
            return experiment.experiment_id

    def _create_run(self, experiment: str) -> None:
        tags = {"foldwise_run": self.run.id}
        for tag in self.config["tags"] or []:
            tags[_allowed_name(tag)] = ""
        self._id = self._client.create_run(experiment, tags=tags, run_name=self.run_name).info.run_id
        params = []
        for key, value in self.config.items():
            if not isinstance(value, str):
                value = json.dumps(value)
            params.append(Param(_allowed_name(key), value[:_LONGEST_VALUE]))
        self._client.log_batch(self._id, params=params)

    def send(self, points: list[Point]) -> None:
        now = int(time.time() * 1000)
        metrics = []
        texts = {}
        for step, key, value in points:
            if isinstance(value, Path):
                self._client.log_artifact(self._id, str(value))
            elif isinstance(value, str):
                texts[_allowed_name(key)] = value[:_LONGEST_VALUE]
            else:
                metrics.append(Metric(_allowed_name(key), value, now, int(step)))
        tags = [RunTag(name, text) for name, text in texts.items()]
        self._client.log_batch(self._id, metrics=metrics, tags=tags)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


def _allowed_name(key: str) -> str:
    """MLflow refuses a whole batch for one name such as map@3."""
    parts = [re.sub(r"[^\w .-]|^\.+", "_", part) for part in key.split("/") if part]
    return "/".join(parts)[:_LONGEST_NAME].rstrip("/") or "_"
