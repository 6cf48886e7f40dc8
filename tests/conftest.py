import gc
import os
import sys
import tempfile

import hypothesis
import pytest

from classifier.runtime.startup import import_tensorflow

os.environ |= {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"GCS_RETRY_CONFIG_MAX_RETRIES": "0", "ORT_DISABLE_TELEMETRY": "1"}
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # the tests themselves run side by side
for name in ("TF_CONFIG", "TPU_NAME", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(name, None)

# Many tests start a process, and each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")
pytest.register_assert_rewrite("support")
import_tensorflow()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")


def pytest_collection_modifyitems(config, items):
    """Leaves out the thorough tests, except for the cases whose ids have one of `usual_cases`."""

    def is_usual(item):
        mark = item.get_closest_marker("thorough")
        case = item.name.removeprefix(item.originalname)
        return not mark or any(word in case for word in mark.kwargs.get("usual_cases", ()))

    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
        items[:] = filter(is_usual, items)


def pytest_sessionstart():
    """Devices can be made only once in a process, before its first tensor."""
    from classifier.config.runtime import Runtime
    from classifier.runtime.devices.strategy import make_strategy

    make_strategy(Runtime(num_cpu_devices=4))


def pytest_collection_finish():
    """Each run collects garbage, which would go through all of TensorFlow's modules again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_logfinish():
    """Nor should it go through what TensorFlow keeps of earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_cache(tmp_path_factory):
    """Fixtures that several tests share are made before `_in_empty_folder` applies."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def store(monkeypatch, tmp_path_factory):
    """Serves gs://bucket, to this process and to those that it starts."""
    from classifier.runs import lock
    from fake_store import FakeStore

    with FakeStore(folder := tmp_path_factory.mktemp("store")) as fake:
        for name, value in fake.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(tempfile, "tempdir", str(folder))  # where a host locks a bucket
        monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
        yield fake
        fake.shutdown()


@pytest.fixture(scope="session")
def _s3_server():
    from s3_server import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """Serves a new, empty S3 bucket, to this process and to those that it starts."""
    for name, value in _s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return _s3_server.new_bucket()
