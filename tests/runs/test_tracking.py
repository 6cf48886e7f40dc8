"""Tests `tracking.mlflow`. MLflow runs only where it has no network but loopback."""

import importlib.util
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import isolation
import support
from processes import Forked

URI = "http://127.0.0.1:5000"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
READ_RUNS = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
runs = []
for run in client.search_runs([client.get_experiment_by_name(sys.argv[2]).experiment_id]):
    id = run.info.run_id
    history = [point for key in run.data.metrics for point in client.get_metric_history(id, key)]
    files = [file.path for folder in (None, "export") for file in client.list_artifacts(id, folder)]
    points = sorted([point.key, point.step, point.value] for point in history)
    runs.append(dict(status=run.info.status, params=run.data.params, points=points, files=files))
print(json.dumps(runs))
"""
needs_mlflow = pytest.mark.skipif(
    not (importlib.util.find_spec("mlflow") and isolation.can_isolate()),
    reason="MLflow is an extra, and is run only without a network",
)


def start_server(namespace):
    log = Path("server.log")
    flags = ["--backend-store-uri=sqlite:///server.db", "--artifacts-destination=files"]
    command = [Path(sys.executable).with_name("mlflow"), "server", "--workers=1", *flags]
    with log.open("w") as file:
        server = namespace.start(command, stdout=file, stderr=file)
    deadline = time.monotonic() + 120
    while "Application startup complete" not in log.read_text():
        assert server.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)
    return server


def runs_at(namespace, uri, experiment="classifier"):
    status, out, err = support.finish(
        namespace.start([sys.executable, "-c", READ_RUNS, uri, experiment], **PIPES)
    )
    assert status == 0, err
    return json.loads(out)


def logged_points(run="run"):
    return sorted(
        [f"{line['split']}/{name}", line["step"], value]
        for line in support.lines(run)
        for name, value in line.items()
        if name != "step" and type(value) in (int, float)
    )


@pytest.mark.thorough
@pytest.mark.slow
@needs_mlflow
def test_killed_twice_and_with_the_server_down_it_has_exactly_the_logged_points():
    keys = ["train.checkpoint.every_steps=4", "train.time_history.log_steps=1"]
    keys += ["train.callbacks={enable_report: true, custom: [{name: 'user_code:Interrupt'}]}"]
    command = support.command(*support.EVERYTHING, *keys, f"tracking.mlflow={URI}")
    environment = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with isolation.Namespace(**environment) as namespace:

        def job(**variables):
            return support.finish(Forked(command, namespace.network, **variables))

        assert job(SIGNAL="SIGKILL", STEP="6")[0] == -signal.SIGKILL  # There is no server yet.
        server = start_server(namespace)
        hanging = Forked(command, namespace.network, SIGNAL="SIGCONT", STEP="11", HANG="hanging")
        while not Path("hanging").exists() or "log-batch" not in Path("server.log").read_text():
            assert hanging.poll() is None
            time.sleep(0.05)
        time.sleep(1)
        hanging.kill()
        hanging.communicate(60)
        (partial,) = runs_at(namespace, URI)
        assert all(step <= 8 < support.lines()[-1]["step"] for _, step, _ in partial["points"])

        namespace.kill(server)
        status, _, err = job()
        assert status == 0 and "Run the same command again to send the rest" in err
        start_server(namespace)
        status, _, err = job()
        assert status == 0 and "MLflow" not in err
        (run,) = runs_at(namespace, URI)
    assert run["points"] == logged_points() and run["status"] == "FINISHED"
    assert run["params"]["model.optimizer.name"] == "adamw"
    assert {"report.html", "params.yaml", "export/saved_model.pb"} <= set(run["files"])


@pytest.mark.slow
@needs_mlflow
def test_a_folder_gets_each_run_of_a_sweep():
    config = support.command(
        "train.epochs=1", support.UNSAVED, "tracking={mlflow: tracked, experiment: seeds}"
    )[-1]
    script = Path(sys.executable).with_name("classifier")
    command = [sys.executable, script, "sweep", f"--config={config}", "--vary=seed=1,2"]
    with isolation.Namespace(MLFLOW_DISABLE_TELEMETRY="true") as namespace:
        status, _, err = support.finish(Forked(command, namespace.network))
        assert status == 0 and "mlflow" not in err.lower(), err
        runs = runs_at(namespace, "sqlite:///tracked/mlflow.db", "seeds")
    assert {run["params"]["seed"]: run["points"] for run in runs} == {
        seed: logged_points(next(Path("run-sweep").glob(f"seed-{seed}*"))) for seed in "12"
    }


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("{mlflow: 'https://me:secret@localhost'}", "has a password"),
        ("{experiment: mine}", "needs tracking.mlflow"),
    ],
)
def test_a_mistake_is_refused_without_repeating_a_password(keys, words):
    with pytest.raises(ValueError, match=words) as refusal:
        support.config(f"tracking={keys}")
    assert "secret" not in str(refusal.value)
