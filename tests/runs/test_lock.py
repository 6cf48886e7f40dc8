import fcntl
import json
import socket
import time
from pathlib import Path

import pytest

from classifier.errors import RunError, UserError
from classifier.runs import lock
from classifier.runs.directory import RunDirectory

ELSEWHERE = json.dumps({"host": "node7", "machine": "node7", "token": "theirs", "pid": 1})


@pytest.mark.parametrize("place", ["run", "fake://bucket/run"])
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


def test_a_dead_job_on_another_host_is_waited_out(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    Path("run").mkdir()
    Path("run/.lease").write_text(ELSEWHERE)
    began = time.monotonic()
    with RunDirectory("run").held() as run:
        run.lock.verify()
        assert time.monotonic() - began >= 0.3


def test_a_job_that_has_lost_its_lease_writes_nothing_more():
    with RunDirectory("run").held() as run:
        Path("run/.lease").write_text(ELSEWHERE)
        with pytest.raises(RunError, match="node7 has it"):
            run.write_summary({})
    assert Path("run/.lease").read_text() == ELSEWHERE
    assert not Path("run/summary.json").exists()
