"""A network namespace that has only loopback, for servers that may call their makers or a cloud."""

import contextlib
import os
import signal
import subprocess
import sys

_BRING_LOOPBACK_UP = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS
print("up", flush=True)
sys.stdin.read()
"""


def can_isolate():
    command = ["sh", "-c", "unshare -n true"]
    return subprocess.run(command, capture_output=True).returncode == 0


class Namespace(contextlib.ExitStack):
    """Starts commands in the namespace, and kills them when it is left."""

    def __init__(self, **environment):
        super().__init__()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = ["unshare", "-n", sys.executable, "-c", _BRING_LOOPBACK_UP]
        holder = self.enter_context(subprocess.Popen(command, **pipes))
        holder.stdout.readline()
        self.network, self.environment = f"/proc/{holder.pid}/ns/net", environment

    def start(self, command, env=None, **options):
        process = subprocess.Popen(
            ["nsenter", f"--net={self.network}", *map(str, command)],
            env=os.environ | self.environment | (env or {}),
            text=True,
            start_new_session=True,
            **options,
        )
        self.callback(self.kill, process)
        return process

    def kill(self, process):
        """Kills a command and its children at once, as a lost machine would."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
