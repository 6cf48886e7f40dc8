import concurrent.futures
import contextlib
import fcntl
import json
import socket
import threading
import time
from pathlib import Path

import pytest

from classifier.errors import RunError, UserError
from classifier.runs import lock
from classifier.runs.directory import RunDirectory

ELSEWHERE = json.dumps({"host": "node7", "machine": "node7", "token": "theirs", "pid": 1})


@pytest.mark.parametrize("place", ["run", "gs://bucket/run"])
def test_a_second_job_is_refused_until_the_first_ends(place, store):
    with RunDirectory(place).held() as first:
        with pytest.raises(UserError, match="another job is running"), RunDirectory(place).held():
            pass
        first.lock.verify()
    with RunDirectory(place).held() as second:
        second.lock.verify()


def test_a_live_job_on_another_host_is_seen_by_its_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # file locks don't cross hosts
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")
    with RunDirectory("run").held():
        monkeypatch.setattr(socket, "gethostname", lambda: "node8")
        with pytest.raises(UserError, match="on node7"), RunDirectory("run").held():
            pass


@pytest.mark.parametrize("lease", [ELSEWHERE, ELSEWHERE[:20], ""], ids=["whole", "half", "empty"])
def test_a_dead_job_on_another_host_is_waited_out(lease, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    Path("run").mkdir()
    Path("run/.lease").write_text(lease)
    began = time.monotonic()
    with RunDirectory("run").held() as run:
        run.lock.verify()
        assert time.monotonic() - began >= 0.3


def test_a_job_that_has_lost_its_lease_writes_nothing_more():
    with RunDirectory("run").held() as run:
        next(Path("run").glob(".lease-*")).unlink()
        Path("run/.lease").write_text(ELSEWHERE)
        with pytest.raises(RunError, match="node7 has taken it over"):
            run.write_summary({})
    assert Path("run/.lease").read_text() == ELSEWHERE
    assert not Path("run/summary.json").exists()


@pytest.mark.parametrize("late", [0, 0.4])
def test_of_jobs_on_several_hosts_that_come_at_once_just_one_gets_in(late, store, monkeypatch):
    """Every job finds no lease before any job writes its own, and one job's write is slow."""
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(lock.Lock, "_acquire_file_lock", lambda self, undo: self._lease_name)
    have_looked, have_tried, written = threading.Barrier(3), threading.Barrier(3), set()

    def hold_first_writes(method, key):
        if method == "PUT" and key not in written:
            written.add(key)
            time.sleep(late * (have_looked.wait(30) == 0))

    def job(_):
        with contextlib.ExitStack() as stack:
            try:
                held = stack.enter_context(RunDirectory("gs://bucket/run").lock)
            except lock.Busy:
                have_tried.wait(30)
                return False
            have_tried.wait(30)
            held.verify()
            return True

    store.refuse = hold_first_writes
    with concurrent.futures.ThreadPoolExecutor(3) as hosts:
        assert sorted(hosts.map(job, range(3))) == [False, False, True]
