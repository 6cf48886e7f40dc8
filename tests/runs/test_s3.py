"""Tests data and runs on `s3://` against a real server, and data on other schemes of fsspec."""

import functools
import http.server
import shutil
import signal
import threading
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorflow as tf

import classifier
import support
from classifier import cli
from classifier.data import manifest, samples
from classifier.data.images.rasters import PixelOptions
from classifier.data.stored import Stored
from classifier.errors import AccessDenied, StorageError, UserError
from classifier.runtime.files import files_at
from classifier.runtime.stores import fsspec_files
from classifier.serving import inputs
from datasets import example, write_shards
from processes import Forked
from s3_server import DROP, KEY, SECRET
from support import finish, load, outcome, write_photos

JOB = (*support.EVERYTHING, *support.PHOTOS, "test_dataset=null")


def fingerprint(data_dir, **keys):
    return manifest.fingerprint(load(data_dir=data_dir, validation_fraction=0, **keys)["train"])


@pytest.mark.thorough
@pytest.mark.slow
def test_a_run_that_is_killed_five_times_and_cut_off_ends_like_a_local_one(bucket):
    photos = bucket.upload(write_photos("photos", count=18), "photos")
    support.train(*JOB, "model_dir=local", exports=True)
    run = f"{bucket.url}/run"
    command = support.command(
        *JOB,
        f"model_dir={run}",
        f"train_dataset={{data_dir: '{photos}', cache: false}}",
        "train={checkpoint: {every_steps: 4}, callbacks: {custom: 'user_code:Interrupt'}}",
    )
    printed = []

    def run_job(refuse=lambda method, key: None, kill_at=None):
        """`kill_at` is the method and a part of the key of the request at which the job dies."""

        def on_request(method, key):
            if kill_at and method == kill_at[0] and kill_at[1] in key:
                job.kill()
                return DROP
            return refuse(method, key)

        job = Forked(command)
        bucket.server.refuse = on_request
        status, out, err = finish(job)
        printed.append(out + err)
        return status, err

    def is_saved(step):
        return bool(bucket.listed(f"run/checkpoints/step-{step:08d}/metadata.json"))

    assert run_job(kill_at=("PUT", "step-00000004/metadata.json"))[0] == -signal.SIGKILL
    assert bucket.listed("run/checkpoints/step-00000004") and not is_saved(4)

    first = Forked(command, SIGNAL="SIGCONT", STEP="5", HANG="hanging")
    bucket.server.refuse = lambda method, key: None
    while not Path("hanging").exists():
        assert first.poll() is None
        time.sleep(0.05)
    status, err = run_job()
    assert status == 2 and "another job is running in it" in err
    first.kill()
    first.communicate(60)

    status, err = run_job(lambda method, key: method == "PUT" and "step-00000008" in key and 403)
    assert status == 2 and "access is denied" in err.splitlines()[-1]
    status, err = run_job(lambda method, key: (method, key[-6:]) == ("GET", "/1.png") and DROP)
    assert status == 1 and "1.png: the connection failed" in err.splitlines()[-1]
    assert is_saved(4)

    assert run_job(kill_at=("PUT", "step-00000012/state.index"))[0] == -signal.SIGKILL
    assert run_job(kill_at=("DELETE", "/state.index"))[0] == -signal.SIGKILL
    assert run_job(kill_at=("PUT", "run/export/saved_model.pb"))[0] == -signal.SIGKILL
    assert run_job()[0] == 0

    copy = bucket.download("run", "copy")
    assert outcome(copy) == outcome("local") and support.exported(copy) == support.exported("local")
    assert not [key for key in bucket.listed() if "partial" in key or "lease" in key]
    everything = "".join(printed).encode() + b"".join(support.snapshot(copy).values())
    assert not any(word.encode() in everything for word in (KEY, SECRET, "Traceback"))

    bucket.client.delete_object(Bucket=bucket.name, Key="run/export/assets.extra/direct.npz")
    expected = classifier.evaluate("local/export", data_dir="photos")["accuracy"]
    assert classifier.evaluate(f"{run}/export", data_dir=photos)["accuracy"] == expected


@pytest.mark.slow
def test_shards_a_cache_and_a_profile_live_in_a_bucket(bucket):
    random, records = np.random.default_rng(0), []
    for index in range(80):
        png = tf.io.encode_png(random.integers(0, 256, (9, 9, 3), np.uint8)).numpy()
        records.append(example(**{"image/encoded": png, "image/class/label": index % 2}))
    write_shards("data/train", records, shards=2)
    keys = "builder: auto, num_examples: null, num_classes: null, cache: false"
    job = ("validation_dataset=null", f"train_dataset={{{keys}}}", "train.epochs=1")
    support.train(*job, "train_dataset.data_dir=data", "model_dir=local")
    support.train(
        *job,
        f"train_dataset.data_dir={bucket.upload('data', 'data')}",
        f"train_dataset.cache_dir={bucket.url}/cache",
        f"model_dir={bucket.url}/run",
        "train.tensorboard.profile_steps=[2, 3]",
    )
    assert outcome(bucket.download("run", "copy")) == outcome("local")
    assert any(key.endswith(".xplane.pb") for key in bucket.listed("run/tensorboard"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusal", "kind", "words"),
    [(403, AccessDenied, "access is denied"), (500, StorageError, "the store answered")],
)
def test_a_failing_store_is_never_taken_for_missing_data(bucket, refusal, kind, words):
    write_photos("photos", count=2)
    rows = [f"{path.relative_to('photos')},{path.parent.name}" for path in Path().glob("*/*/*.*g")]
    Path("photos/labels.csv").write_text("\n".join(["path,label", *rows]))
    folder = bucket.upload("photos", "photos")
    for data in (folder, f"{folder}/labels.csv"):
        bucket.server.refuse, bucket.server.requests = lambda method, key: None, []
        assert fingerprint(data) == fingerprint(data.removeprefix(f"{bucket.url}/"))
        needed = [("LIST", "photos/red/"), ("HEAD", "photos/red/1.png")]
        for failing in (*needed, ("GET", "photos/red/1.png"), ("GET", "photos/labels.csv")):
            bucket.server.refuse = lambda *request, at=failing: request == at and refusal
            with pytest.raises(kind, match=words) as raised:
                load(data_dir=data, on_bad_image="skip")
            assert KEY not in str(raised.value)


@pytest.mark.slow
def test_a_large_folder_is_looked_up_by_its_listing(bucket, monkeypatch):
    folder = bucket.upload(write_photos("photos", count=4), "photos")
    bucket.put("photos/red/", b"")  # as the console's "Create folder" does
    first = load(data_dir=folder, validation_fraction=0)["train"]
    monkeypatch.setattr(fsspec_files, "_MIN_FILES_TO_LIST", 4)
    bucket.put("photos/red/0.jpg", Path("photos/blue/0.jpg").read_bytes() + b"\0")
    bucket.server.requests = []
    load(known=[manifest.encode(first)], stored=Stored(()), data_dir=folder, validation_fraction=0)
    assert {key for _, key in bucket.server.requests if "." in key[-4:]} == {"photos/red/0.jpg"}


@pytest.mark.slow
def test_objects_behave_as_files_do(bucket):
    files, folder = files_at(bucket.url), f"{bucket.url}/f"
    for name in ("a[1]*.txt", "ü ñ#%20+.txt", "empty"):
        files.write(f"{folder}/{name}", b"" if name == "empty" else b"0123456789")
        assert bucket.get(f"f/{name}") == files.read(f"{folder}/{name}")
    assert files.read_range(f"{folder}/a[1]*.txt", 8, 5) == b"89"
    assert files.read_range(f"{folder}/empty", 0, 5) == b""
    assert files.names(f"{folder}/empty") == files.names(f"{folder}/none") == []
    assert files.entry(f"{folder}/a") is None
    files.move(folder, f"{bucket.url}/g")
    bucket.put("g/sub/", b"")
    assert files.folders(f"{bucket.url}/g") == ["sub"] and len(bucket.listed("g/")) == 4
    files.delete(f"{bucket.url}/g")
    assert bucket.listed() == []
    with pytest.raises(AccessDenied, match="no such bucket"):
        files_at("s3://absent").write("s3://absent/x", b"")


def test_data_is_read_from_any_scheme_but_a_run_is_not_written_there():
    memory = fsspec.filesystem("memory")
    memory.put(str(write_photos("photos", count=2)), "/set/photos", recursive=True)
    assert fingerprint("memory://set/photos") == fingerprint("photos")
    examples = load(data_dir="memory://set/photos", validation_fraction=0)["train"]
    assert samples.files_of(examples, np.array([0])) == [Path("photos/blue/0.jpg").read_bytes()]
    for pattern in ("photos/*/1.png", "photos/[rg]*", "photos/**/*.jpg", "photos/x*"):
        local, stored = (
            [item.path for item in inputs.expand(start + pattern, None, PixelOptions())]
            for start in ("", "memory://set/")
        )
        assert [f"memory://set/{path}" for path in local] == stored
    with pytest.raises(UserError, match="only for reading data"):
        support.train("model_dir=memory://set/run")


def test_an_archive_is_read_from_a_plain_web_server():
    shutil.make_archive("photos", "zip", write_photos("photos", count=2))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        assert fingerprint(f"{site}/photos.zip") == fingerprint("photos")
        assert files_at(site).entry(f"{site}/other@2x.zip") is None
        server.shutdown()
    with pytest.raises(StorageError, match="the connection failed"):
        load(data_dir=f"{site}/photos.zip")


@pytest.mark.parametrize(
    "url", ["s3://me:hidden/x@bucket/photos", "https://localhost/a.zip?X-Amz-Signature=hidden"]
)
@pytest.mark.parametrize("flag", ["--data_dir", "--model_dir"])
def test_credentials_in_a_path_are_refused_and_not_repeated(url, flag, capsys):
    assert cli.execute(cli.parse(["train", "--data_dir=.", f"{flag}={url}"])) == 2
    message = capsys.readouterr().err
    assert "has credentials in it" in message and "hidden" not in message
    assert not any(b"hidden" in data for data in support.snapshot(".").values())


def test_a_config_is_read_from_a_store():
    fsspec.filesystem("memory").pipe("/set/mine.yaml", b"base: digits\ntrain: {epochs: 3}")
    config = classifier.load_config("memory://set/mine.yaml")
    found = (config.train.epochs, config.train_dataset.builder, config.model_dir)
    assert found == (3, "digits", "runs/mine")
