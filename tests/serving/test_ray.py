"""Tests `--ray` on a real cluster of two nodes, whose workers have no TensorFlow."""

import importlib.util
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import published
import pytest
from PIL import Image

import isolation
import ray_nodes
import support
from classifier import cli
from classifier.data.prepared import PreparedData
from classifier.workflows.auto.request import Request
from classifier.workflows.backbone import feature_config, features_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is an extra")
# This runs beside the nodes. It joins the cluster only once, since that takes seconds.
DRIVER = """
import sys
import numpy as np
from classifier import cli
from classifier.runtime.console import show_logs
from classifier.data.prepared import PreparedData
from classifier.runtime import ray_cluster
from classifier.serving.bulk import parts
from classifier.workflows.auto.request import Request
from classifier.workflows.backbone import feature_config, features_of

show_logs()
model, address = sys.argv[1:]
parts._MAX_ROWS, ray_cluster.SECONDS_PER_TASK = 16, 0
with ray_cluster.connected(address):
    request = Request("photos", 1, None, ["model.pretrained=vit"], calibrates=False)
    splits = request.read(PreparedData())
    np.save("features.npy", features_of(feature_config(request, splits["train"]), splits))
    print(cli.execute(cli.parse(["predict", model, "new", "--destination=ray.jsonl"])))
"""


def test_an_address_at_which_nothing_listens_is_refused_at_once(trained, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for command in (["predict", str(trained), "."], ["audit", "."], ["label", ".", "--port=0"]):
            assert cli.execute(cli.parse([*command, "--ray", address])) == 2
            assert f"--ray: cannot reach {address}" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.skipif(not isolation.can_isolate(), reason="Ray is run only without a network")
def test_a_cluster_that_loses_a_node_gives_the_local_results(decided, monkeypatch):
    model = str(decided[1] / "run")
    published.write_vit()
    support.write_photos("photos", count=50)
    support.write_photos("new", count=300)
    Image.open("new/red/1.png").save("new/red/needs_tensorflow.webp")
    Path("new/red/cut.jpg").write_bytes(b"\xff\xd8")
    with ray_nodes.Nodes() as cluster:
        cluster.add()
        cluster.add()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        job = cluster.start([sys.executable, "-c", DRIVER, model, ray_nodes.ADDRESS], **pipes)
        while not list(Path().glob("ray.jsonl.parts/*.part")) and job.poll() is None:
            time.sleep(0.01)
        cluster.kill(cluster.nodes[1])
        status, out, err = support.finish(job)
    assert (status, out.splitlines()[-1:]) == (0, ["2"]), err
    assert "has 2 CPUs" in err and err.count("workers cannot score") == 1
    cli.execute(cli.parse(["predict", model, "new", "--destination=local.jsonl"]))
    assert Path("ray.jsonl").read_bytes() == Path("local.jsonl").read_bytes()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("other cache").absolute()))
    request = Request("photos", 1, None, ["model.pretrained=vit"], calibrates=False)
    splits = request.read(PreparedData())
    local = features_of(feature_config(request, splits["train"]), splits)
    np.testing.assert_array_equal(np.load("features.npy"), local)
