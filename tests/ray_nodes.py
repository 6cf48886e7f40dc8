"""A real Ray cluster of one-CPU nodes, in a network namespace that has only loopback.

Ray may report usage and ask a cloud for metadata, so nothing of it runs outside the namespace.
The nodes cannot import TensorFlow.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
_BIN = Path(sys.executable).parent
_BRING_LOOPBACK_UP = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS
print("up", flush=True)
sys.stdin.read()
"""


def can_isolate():
    return subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0


class Nodes(contextlib.AbstractContextManager):
    """Starts a head node. `add` starts another node, and `start` a command beside them."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        Path(self._folder, "tensorflow.py").write_text("raise ImportError('no TensorFlow here')")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(
            ["unshare", "-n", sys.executable, "-c", _BRING_LOOPBACK_UP], **pipes
        )
        self._stack.enter_context(holder).stdout.readline()
        self.network = f"/proc/{holder.pid}/ns/net"
        self.environment = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self.nodes = []
        try:
            self._start_node(
                "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self._folder}"
            )
        except BaseException:
            self._stack.close()
            raise

    def __exit__(self, *_):
        self._stack.close()

    def add(self):
        self._start_node(f"--address={ADDRESS}")

    def kill(self, node):
        """Kills a node's processes at once, as a lost machine would."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        node.wait()

    def start(self, command, **options):
        environment = os.environ | self.environment | options.pop("env", {})
        command = ["nsenter", f"--net={self.network}", *map(str, command)]
        return subprocess.Popen(command, env=environment, text=True, **options)

    def _start_node(self, *flags):
        log = Path(self._folder, f"node{len(self.nodes)}.log")
        common = ["--num-cpus=1", "--node-ip-address=127.0.0.1", "--object-store-memory=300000000"]
        with log.open("w") as file:
            node = self.start(
                [_BIN / "ray", "start", "--block", "--disable-usage-stats", *common, *flags],
                env={"PYTHONPATH": self._folder, "PYTHONUNBUFFERED": "1"},
                cwd=self._folder,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.nodes.append(node)
        self._stack.callback(self.kill, node)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
