"""One job at a time in a run directory.

On one host a file lock decides, which the kernel frees the moment its holder dies. Between hosts
a lease does: the holder keeps rewriting it, and a newcomer watches whether it changes. No two
clocks are ever compared.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from classifier.errors import RunError, StorageError, UserError
from classifier.runtime.files import Files, is_remote

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_BEATS_PER_LEASE = 6


class Lock:
    def __init__(self, files: Files, folder: str) -> None:
        self._files, self._folder = files, folder
        self._lease = f"{folder}/.lease"
        self._guard = f"{folder}/.lock"
        if is_remote(folder):
            name = hashlib.sha256(folder.encode()).hexdigest()[:16]
            self._guard = f"{tempfile.gettempdir()}/classifier-{os.getuid()}-{name}.lock"
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def __enter__(self) -> "Lock":
        with contextlib.ExitStack() as undo:
            self._me["machine"] = self._lock_guard(undo)
            holder = self._read()
            if holder and holder.get("machine") != self._me["machine"]:
                self._wait_out(holder)
            self._write(0)
            if is_remote(self._folder) or holder:  # of two that came at once, the later one wins
                time.sleep(LEASE_SECONDS / 100)
            if not self._is_mine(winner := self._read()):
                raise self._refusal(winner)
            self._undo = undo.pop_all()
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        with self._undo, contextlib.suppress(StorageError, OSError):
            if self._is_mine(self._read()):
                self._files.delete(self._lease)

    def verify(self) -> None:
        """A job that was suspended for longer than its lease must not write over its successor."""
        if not self._is_mine(holder := self._read()):
            where = f"a job on {holder.get('host')} has it" if holder else "it was moved or taken"
            raise RunError(f"{self._folder}: is no longer this job's: {where}. Nothing was saved.")

    def _lock_guard(self, undo: contextlib.ExitStack) -> str:
        """Returns a name shared by just those processes that the file lock would have stopped."""
        os.makedirs(os.path.dirname(self._guard), exist_ok=True)
        guard = undo.enter_context(open(self._guard, "ab"))  # noqa: SIM115
        try:
            fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._refusal(self._read()) from None
        except OSError:  # a file system without locks
            return str(self._me["token"])
        inode = os.fstat(guard.fileno()).st_ino
        if not os.path.exists(self._guard) or os.stat(self._guard).st_ino != inode:
            return self._lock_guard(undo)  # its holder has just removed it
        boot = Path("/proc/sys/kernel/random/boot_id")
        machine = f"{self._me['host']} {boot.read_text().strip() if boot.exists() else ''}"
        if is_remote(self._folder):  # containers on one host may each have their own /tmp
            return f"{machine} {inode}"
        undo.callback(Path(self._guard).unlink, missing_ok=True)
        return machine

    def _wait_out(self, holder: dict[str, Any]) -> None:
        log.info(
            f"{self._folder} was last held on {holder.get('host')}. Waiting up to "
            f"{LEASE_SECONDS:g} s to see whether that job is alive."
        )
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 30)
            if not (now := self._read()):
                return
            if now != holder:
                raise self._refusal(now)

    def _beat(self) -> None:
        for beat in itertools.count(1):
            if self._released.wait(LEASE_SECONDS / _BEATS_PER_LEASE):
                return
            with contextlib.suppress(StorageError, OSError):  # the next save will say why
                if self._is_mine(self._read()):
                    self._write(beat)

    def _is_mine(self, holder: dict[str, Any]) -> bool:
        return holder.get("token") == self._me["token"]

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._files.read(self._lease)))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _write(self, beat: int) -> None:
        self._files.write(self._lease, json.dumps(self._me | {"beat": beat}).encode())

    def _refusal(self, holder: dict[str, Any]) -> UserError:
        who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
        return UserError(
            f"{self._folder}: another job is running in it{who}. Stop that job, or choose another "
            "model_dir."
        )
