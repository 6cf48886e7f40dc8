"""Copies a run to MLflow, from a thread that training never waits for.

Each attempt compares the run with what MLflow has, and sends the difference. So an attempt may fail
or be killed at any point, and a later attempt or a later job catches up.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.config.tracking import Tracking
from classifier.errors import UserError
from classifier.runs.directory import TRACKING_ID, RunDirectory
from classifier.runs.sink import Line, Sink
from classifier.runtime.files import is_remote
from classifier.runtime.threads import in_groups

log = logging.getLogger(__name__)

RETRY_SECONDS = 15
_SECONDS_AT_A_STOP = 2  # A preempted machine has little time, and the next job catches up.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The thread has its own retries.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}
_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_ID_TAG, _FILES_TAG = "classifier.id", "classifier.summary"
_RESULT_FILES = ("params.yaml", "summary.json", "report.html", "export")
_MAX_PARAMS_AT_ONCE, _MAX_METRICS_AT_ONCE, _MAX_PARAM_LENGTH = 100, 1000, 6000


def require_installed(tracking: Tracking) -> None:
    if tracking.mlflow and not importlib.util.find_spec("mlflow"):
        raise UserError(
            "tracking.mlflow: needs MLflow, which is not installed. Run `./run.sh install-mlflow`, "
            "or `pip install '.[mlflow]'` in the project's folder."
        )


def catch_up(run: RunDirectory, config: ExperimentConfig, saved_lines: Sequence[Line]) -> None:
    """Sends what MLflow lacks of a finished run. Only `metrics.jsonl` has the run's test line."""
    if config.tracking.mlflow:
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved_lines = list(map(json.loads, run.files.read(run / "metrics.jsonl").splitlines()))
        MlflowSink(run, config, saved_lines).close("finished")


class MlflowSink(Sink):
    """Sends committed lines, since MLflow cannot take back the points of repeated steps."""

    def __init__(self, run: RunDirectory, config: ExperimentConfig, lines: Sequence[Line]) -> None:
        """`lines` are those that earlier jobs have committed."""
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._tracked = _TrackedRun(run, config)
        self._wanted: tuple[Sequence[Line], str] = (list(lines), "running")
        self._has_news, self._is_abandoned = threading.Event(), False
        self._problem: str | None = None  # of the last attempt
        self._thread = threading.Thread(target=self._keep_sending, name="mlflow", daemon=True)
        self._thread.start()

    def commit(self, lines: Sequence[Line]) -> None:
        self._wanted = (list(lines), "running")
        self._has_news.set()

    def close(self, status: str) -> None:
        """Waits for one last attempt. After a stop or a failure, it waits only briefly."""
        self._wanted = (self._wanted[0], status)
        self._has_news.set()
        self._thread.join(None if status == "finished" else _SECONDS_AT_A_STOP)
        self._is_abandoned = True
        if self._problem and status == "finished":
            log.warning(
                f"the run is finished, but MLflow does not have all of it: {self._problem} Run the "
                "same command again to send the rest."
            )

    def _keep_sending(self) -> None:
        while not self._is_abandoned:
            self._has_news.clear()
            lines, status = self._wanted
            try:
                self._tracked.update(lines, status)
                self._problem = None
            except Exception as error:  # Each store and transport has errors of its own.
                if not self._problem and status == "running":
                    log.warning(f"{_describe(error)} Training goes on, and MLflow will catch up.")
                self._problem = _describe(error)
            if status != "running":
                return
            self._has_news.wait(RETRY_SECONDS if self._problem else None)


class _TrackedRun:
    """Stands for the MLflow run of one run directory."""

    def __init__(self, run: RunDirectory, config: ExperimentConfig) -> None:
        self._run, self._config = run, config
        # MLflow chooses a run's id. A kill just after that would lose it, so the run is found by
        # a tag, which is stored first.
        if not run.files.exists(run / TRACKING_ID):
            run.files.write(run / TRACKING_ID, uuid.uuid4().hex.encode())
        self._id = re.sub(r"\W", "", run.files.read(run / TRACKING_ID).decode(errors="replace"))
        self._client: Any = None
        self._found: Any = None  # MLflow's run; None until it has been read, and after a failure
        self._points: set[tuple[str, int]] = set()  # the keys and steps that MLflow has
        self._sent_lines = 0

    def update(self, lines: Sequence[Line], status: str) -> None:
        """Sends whatever MLflow lacks of these lines, and of a finished run its files too."""
        try:
            if self._found is None:
                self._open()
            self._send_points(lines)
            if status == "finished":
                self._send_files()
            if status != "running":
                self._client.set_terminated(self._found.info.run_id, _STATUSES[status])
        except Exception:
            self._found = None  # A request that seemed to fail may have been carried out.
            raise

    def _open(self) -> None:
        from mlflow import MlflowClient

        tracking = self._config.tracking
        uri, artifacts = str(tracking.mlflow), None
        if not is_remote(uri) and not uri.startswith("databricks"):
            folder = Path(uri).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            uri, artifacts = f"sqlite:///{folder}/mlflow.db", (folder / "artifacts").as_uri()
        client = self._client = self._client or MlflowClient(uri)
        if experiment := client.get_experiment_by_name(tracking.experiment):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = client.create_experiment(tracking.experiment, artifacts)
        matches = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{self._id}'")
        found = next(iter(matches), None) or client.create_run(
            experiment_id, tags={_ID_TAG: self._id}, run_name=self._run.shown
        )
        run_id = found.info.run_id
        if found.info.status != "RUNNING":
            client.update_run(run_id, "RUNNING")
        self._send_config(found)
        self._points = {
            (key, point.step)
            for key in found.data.metrics
            for point in client.get_metric_history(run_id, key)
        }
        self._found, self._sent_lines = found, 0

    def _send_config(self, found: Any) -> None:
        """MLflow cannot change a parameter, so a key that a resume has changed becomes a tag."""
        from mlflow.entities import Param

        values = {
            _safe_key(key): (value if isinstance(value, str) else json.dumps(value))
            for key, value, _ in self._config.leaves()
            if value is not None
        }
        texts = {key: text[:_MAX_PARAM_LENGTH] for key, text in values.items()}
        stored, run_id = found.data.params, found.info.run_id
        new = (Param(key, text) for key, text in texts.items() if key not in stored)
        for params in in_groups(new, _MAX_PARAMS_AT_ONCE):
            self._client.log_batch(run_id, params=params)
        for key, text in texts.items():
            if found.data.tags.get(f"now.{key}", stored.get(key, text)) != text:
                self._client.set_tag(run_id, f"now.{key}", text)

    def _send_points(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        new = {
            (key, line["step"]): value
            for line in lines[self._sent_lines :]
            for key, value in _points_of(line)
            if (key, line["step"]) not in self._points
        }
        points = (Metric(key, value, now, step) for (key, step), value in new.items())
        for metrics in in_groups(points, _MAX_METRICS_AT_ONCE):
            self._client.log_batch(self._found.info.run_id, metrics=metrics)
        self._points.update(new)
        self._sent_lines = len(lines)

    def _send_files(self) -> None:
        run, run_id = self._run, self._found.info.run_id
        digest = hashlib.sha256(run.files.read(run / "summary.json")).hexdigest()
        if self._found.data.tags.get(_FILES_TAG) == digest:
            return
        for name in _files_under(run, _RESULT_FILES):
            with _as_local_file(run, name) as path:
                self._client.log_artifact(run_id, path, os.path.dirname(name) or None)
        self._client.set_tag(run_id, _FILES_TAG, digest)


def _points_of(line: Line) -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if name != "step" and isinstance(value, int | float) and not isinstance(value, bool):
            yield _safe_key(f"{line['split']}/{name}"), value


def _safe_key(key: str) -> str:
    """Replaces what MLflow refuses in a key, such as the characters of an environment's name."""
    return re.sub(r"[^\w./ -]|(?<![^/])\.", "_", key)[:250]


def _files_under(run: RunDirectory, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if run.files.is_folder(run / name):
            inner = run.files.names(run / name)
            yield from _files_under(run, [f"{name}/{x}" for x in inner if not x.startswith(".")])
        elif run.files.exists(run / name):
            yield name


@contextlib.contextmanager
def _as_local_file(run: RunDirectory, name: str) -> Iterator[str]:
    if not is_remote(run.path):
        yield run / name
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, os.path.basename(name))
        path.write_bytes(run.files.read(run / name))
        yield str(path)


def _describe(error: Exception) -> str:
    return f"cannot write to MLflow ({' '.join(str(error).split())[:200]})."
