"""Ensures that only one job at a time writes to a folder.

On one host a file lock decides, and the kernel releases it as soon as its holder dies. Between
hosts, lease files decide. Each job writes its own lease and only then looks for other leases, so if
two jobs start together, at least one sees the other. A job keeps rewriting its lease, and a new job
watches whether that lease changes. The clocks of two hosts are therefore never compared.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import socket
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from classifier.errors import RunError, StorageError, UserError
from classifier.runtime import file_locks
from classifier.runtime.files import Files, is_remote

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_LEASE_BYTES = 512  # Leases have a fixed size, since a store's client may cache a file's size.


class Busy(UserError):
    """Reports that another job holds the lock."""


class Lock:
    """Locks a folder while entered, with the files `{prefix}.lock` and `{prefix}.lease-*`."""

    def __init__(self, files: Files, folder: str, prefix: str = "") -> None:
        self._files = files
        self._folder = folder
        self._lease_pattern = re.compile(rf"{re.escape(prefix)}\.lease(-[0-9a-f]{{32}})?")
        self._lease_name = f"{prefix}.lease-{uuid.uuid4().hex}"
        self._lock_path = f"{folder}/{prefix}.lock"
        if is_remote(folder):
            name = hashlib.sha256(f"{folder}{prefix}".encode()).hexdigest()[:16]
            user = os.getuid() if hasattr(os, "getuid") else 0  # Windows has a folder for each.
            self._lock_path = f"{tempfile.gettempdir()}/classifier-{user}-{name}.lock"
        self._lease = {"host": socket.gethostname(), "pid": os.getpid(), "beat": 0, "holds": False}
        self._evicted: set[str] = set()
        self._mutex = threading.RLock()

    def __enter__(self) -> "Lock":
        with contextlib.ExitStack() as undo:
            self._lease["machine"] = self._acquire_file_lock(undo)
            self._wait_for_expiry(self._other_leases())
            self._write_lease()
            undo.callback(self._release)
            released = threading.Event()
            heartbeat = threading.Thread(
                target=self._keep_renewing, args=(released,), name="lease", daemon=True
            )
            heartbeat.start()
            undo.callback(heartbeat.join)
            undo.callback(released.set)
            rivals = self._other_leases()
            # Of jobs that start together, the one whose lease name sorts first wins.
            if rivals and min(rivals) < self._lease_name:
                raise self._busy_error(rivals[min(rivals)])
            self._wait_for_expiry(rivals)
            self._renew(holds=True)
            self.verify()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def verify(self) -> None:
        """Raises an error if this job has lost the lock.

        A job that was suspended for longer than its lease must not overwrite its successor's files.
        """
        with self._mutex:
            if self._files.exists(f"{self._folder}/{self._lease_name}"):
                return
        holder = _parse_lease(next(iter(self._other_leases().values()), b""))
        if holder:
            reason = f"a job on {holder.get('host')} has taken it over"
        else:
            reason = "it was moved or taken over"
        raise RunError(
            f"{self._folder}: is no longer locked by this job, because {reason}. Nothing was saved."
        )

    def _acquire_file_lock(self, undo: contextlib.ExitStack) -> str:
        """Takes the file lock, and returns an id for the set of processes that the lock excludes.

        Another lease with the same id must belong to a dead job, since this job got the file lock.
        """
        os.makedirs(os.path.dirname(self._lock_path), exist_ok=True)
        lock_file = undo.enter_context(open(self._lock_path, "ab"))  # noqa: SIM115
        try:
            file_locks.lock(lock_file.fileno())
        except BlockingIOError:
            raise self._busy_error(next(iter(self._other_leases().values()), b"")) from None
        except OSError:  # The file system does not support locks.
            return self._lease_name
        opened = os.fstat(lock_file.fileno())
        try:
            is_current = os.stat(self._lock_path).st_ino == opened.st_ino
        except FileNotFoundError:
            is_current = False
        if not is_current:  # The previous holder has just removed the lock file.
            return self._acquire_file_lock(undo)
        boot_id = Path("/proc/sys/kernel/random/boot_id")
        machine = f"{self._lease['host']} {boot_id.read_text().strip() if boot_id.exists() else ''}"
        if is_remote(self._folder):  # Containers on one host may have separate temp folders.
            return f"{machine} {opened.st_ino}"
        if not opened.st_size:  # A non-empty file of this name is the user's, and is kept.
            undo.callback(Path(self._lock_path).unlink, missing_ok=True)
        return machine

    def _wait_for_expiry(self, leases: dict[str, bytes]) -> None:
        """Waits for these leases to expire and deletes them, or raises `Busy` if one is renewed.

        A lease from this machine needs no wait. A lease that cannot be parsed is watched like any
        other.
        """
        machine = self._lease["machine"]
        deadline = time.monotonic() + LEASE_SECONDS
        watched = {
            name: data
            for name, data in leases.items()
            if _parse_lease(data).get("machine") != machine
        }
        if watched:
            host = _parse_lease(next(iter(watched.values()))).get("host", "another host")
            log.info(
                f"{self._folder} was last held on {host}. Waiting up to {LEASE_SECONDS:g} s to see "
                "whether that job is alive."
            )
        while watched and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 30)
            current = {name: data for name, data in self._other_leases().items() if name in watched}
            renewed = [data for name, data in current.items() if data != watched[name]]
            if renewed:
                raise self._busy_error(renewed[0])
            watched = current
        for name in leases:
            self._evicted.add(name)
            self._files.delete(f"{self._folder}/{name}")

    def _keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            # If the storage is failing, the next save reports the error.
            with contextlib.suppress(StorageError, UserError, OSError):
                self._renew()

    def _renew(self, **changes: Any) -> None:
        """Rewrites this job's lease, and releases it if another job now holds the lock.

        A job that was suspended during this method may have recreated a lease that its successor
        had deleted. That is why the other leases are checked after the write.
        """
        with self._mutex:
            if not self._files.exists(f"{self._folder}/{self._lease_name}"):
                return
            self._lease |= {"beat": uuid.uuid4().hex, **changes}
            self._write_lease()
            if any(_parse_lease(data).get("holds") for data in self._other_leases().values()):
                self._release()

    def _release(self) -> None:
        with contextlib.suppress(StorageError, UserError, OSError):
            self._files.delete(f"{self._folder}/{self._lease_name}")

    def _other_leases(self) -> dict[str, bytes]:
        """Returns the contents of other jobs' lease files, by file name."""
        leases = {}
        for name in filter(self._lease_pattern.fullmatch, self._files.names(self._folder)):
            if name != self._lease_name and name not in self._evicted:
                with contextlib.suppress(FileNotFoundError):
                    leases[name] = self._files.read(f"{self._folder}/{name}")
        return leases

    def _write_lease(self) -> None:
        data = json.dumps(self._lease).encode().ljust(_LEASE_BYTES)
        self._files.write(f"{self._folder}/{self._lease_name}", data)

    def _busy_error(self, lease: bytes) -> Busy:
        holder = _parse_lease(lease)
        holder_note = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
        return Busy(
            f"{self._folder}: another job is running in it{holder_note}. Stop that job, or "
            "choose another model_dir."
        )


def _parse_lease(lease: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(lease))
    except (ValueError, TypeError):
        return {}
