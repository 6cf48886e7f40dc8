"""Waits for the other workers with a timeout. TensorFlow's chief alone would wait forever."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator

from classifier.errors import RunError, UserError, listing
from classifier.runtime.devices.cluster import Cluster

log = logging.getLogger(__name__)
_MIN_CONNECT_SECONDS = 30


@contextlib.contextmanager
def rendezvous(cluster: Cluster, seconds: float) -> Iterator[None]:
    """Waits until all workers are listening, then lets TensorFlow connect them in the context.

    If connecting takes too long, a watchdog ends the process.
    """
    _wait_for_peers(cluster, seconds)
    stderr = os.dup(2)  # The body of the context may redirect stderr.

    def give_up() -> None:  # Only exiting the process ends TensorFlow's wait.
        os.write(
            stderr, b"error: another worker has died while starting. Start all workers again.\n"
        )
        os._exit(RunError.exit_status)

    watchdog = threading.Timer(max(seconds, _MIN_CONNECT_SECONDS), give_up)
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()
        os.close(stderr)


def _wait_for_peers(cluster: Cluster, seconds: float) -> None:
    """Listens on this worker's port until every other worker's port accepts a connection.

    The port is then released for TensorFlow to use.
    """
    is_dual_stack = socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            ("", _host_and_port(cluster.address)[1]),
            family=socket.AF_INET6 if is_dual_stack else socket.AF_INET,
            dualstack_ipv6=is_dual_stack,
            backlog=len(cluster.addresses),
        )
    except OSError as error:
        raise UserError(
            f"runtime.worker_hosts: cannot listen as {cluster.address}: "
            f"{os.strerror(error.errno or 0)}. If this job is not running, use another port."
        ) from None
    missing = [address for address in cluster.addresses if address != cluster.address]
    log.info(f"Waiting for {listing(missing, 4)}.")
    deadline = time.monotonic() + seconds
    with listener:
        while missing := [address for address in missing if not _is_listening(address)]:
            if time.monotonic() > deadline:
                raise RunError(
                    f"no worker came within {seconds:g} s at {listing(missing)}. Check that each "
                    "worker was started and can be reached, or raise runtime.worker_wait_seconds."
                )
            time.sleep(0.2)


def _is_listening(address: str) -> bool:
    try:
        socket.create_connection(_host_and_port(address), timeout=2).close()
    except OSError:
        return False
    return True


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
