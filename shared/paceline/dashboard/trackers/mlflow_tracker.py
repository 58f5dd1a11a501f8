"""MLflow, at MLFLOW_TRACKING_URI. The server knows how far it has got, by the figure `step`."""

import os
import re
from itertools import islice

from paceline.base.values import Json
from paceline.checkpoint.launch_record import State
from paceline.dashboard.trackers.base import TrackedRun

_TAG = "paceline.run"
_STATUS = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_MOST_METRICS, _MOST_PARAMETERS, _LONGEST_PARAMETER = 1000, 100, 500


class MlflowTracker:
    def __init__(self, project: str, run: TrackedRun) -> None:
        # Its own retries would last for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project)
        found = client.search_runs([experiment], f"tags.`{_TAG}` = '{run.id}'")
        own = found[0] if found else client.create_run(experiment, tags={_TAG: run.id}, run_name=run.name)
        self._id, self._began = own.info.run_id, own.info.start_time
        self.last_step = int(own.data.metrics.get("step", 0))
        settings = {_key(key): str(value)[:_LONGEST_PARAMETER] for key, value in run.settings.items()}
        new = (Param(key, value) for key, value in settings.items() if key not in own.data.params)
        while some := list(islice(new, _MOST_PARAMETERS)):
            client.log_batch(self._id, params=some)
        client.update_run(self._id, "RUNNING")

    def send(self, lines: list[Json]) -> None:
        """A request holds whole lines. One that arrives twice has the same times, and the server drops it."""
        from mlflow.entities import Metric

        together = max(_MOST_METRICS // max(map(len, lines)), 1)
        for start in range(0, len(lines), together):
            metrics = [
                Metric(_key(name), value, self._began + round(1000 * line["seconds"]), line["step"])
                for line in lines[start : start + together]
                for name, value in line.items()
                if value is not None
            ]
            self._client.log_batch(self._id, metrics)

    def close(self, state: State) -> None:
        if state in _STATUS:
            self._client.set_terminated(self._id, _STATUS[state])


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
