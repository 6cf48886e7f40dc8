"""A real Ray cluster of one-CPU nodes, which cannot import TensorFlow or leave their namespace."""

import secrets
import sys
import tempfile
import time
from pathlib import Path

from isolation import Namespace

ADDRESS = "127.0.0.1:6379"


class Nodes(Namespace):
    """`add` starts a node, of which the first is the head. `start` runs a command beside them."""

    def __init__(self):
        token = secrets.token_hex(32)
        super().__init__(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        Path(self._folder, "tensorflow.py").write_text("raise ImportError('no TensorFlow here')")
        self.nodes = []

    def add(self):
        flags = ["--num-cpus=1", "--node-ip-address=127.0.0.1", "--object-store-memory=300000000"]
        if self.nodes:
            flags.append(f"--address={ADDRESS}")
        else:
            flags += ["--head", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        ray = Path(sys.executable).with_name("ray")
        log = Path(self._folder, f"node{len(self.nodes)}.log")
        with log.open("w") as file:
            node = self.start(
                [ray, "start", "--block", "--disable-usage-stats", *flags],
                env={"PYTHONPATH": self._folder, "PYTHONUNBUFFERED": "1"},
                cwd=self._folder,
                stdout=file,
                stderr=file,
            )
        self.nodes.append(node)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
