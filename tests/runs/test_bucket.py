"""Tests data and runs in a bucket, through TensorFlow's own client."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import classifier
import support
from classifier import cli
from classifier.data import manifest
from classifier.data.batching.order import Order
from classifier.data.sources.shards import BLOCK
from classifier.data.stored import Stored
from classifier.errors import AccessDenied, StorageError
from datasets import example, write_shards
from fake_store import BUCKET
from support import load, outcome, train, train_until, write_photos

RUN = f"{BUCKET}/run"


@pytest.mark.slow
def test_indexing_and_a_pass_each_read_the_shards_about_once(store):
    random, records = np.random.default_rng(0), []
    for index in range(1280):
        pixels = random.integers(0, 256, (*random.integers(20, 70, 2), 3), np.uint8)
        png = tf.io.encode_png(pixels).numpy()
        records.append(example(**{"image/encoded": png, "image/class/label": index % 2}))
    write_shards("data/train", records, shards=3)
    folder, size = store.upload("data", "data"), sum(map(len, store.objects.values()))
    examples = load(data_dir=folder, validation_fraction=0)["train"]
    indexing, store.bytes_served = store.bytes_served / size, 0
    ids = next(Order(0, examples.labels, 64, BLOCK).windows(0).as_numpy_iterator())[1]
    read = examples.shards.images(
        *examples.shards.read(tf.constant(examples.images), tf.constant(ids))
    )
    assert sorted(ids.ravel()) == list(range(1280)) and len(set(read.numpy().ravel())) == 1280
    print(f"indexing read {indexing:.3f} times the shards, a pass {store.bytes_served / size:.3f}")
    assert 1 <= indexing <= 1.2 and 1 <= store.bytes_served / size <= 1.2


def test_images_are_looked_up_many_at_a_time_and_read_once(store):
    folder = store.upload(write_photos("photos", count=12), "photos")
    first = load(data_dir=folder, validation_fraction=0)["train"]
    assert manifest.fingerprint(first) == manifest.fingerprint(
        load(data_dir="photos", validation_fraction=0)["train"]
    )
    together = threading.Barrier(12, timeout=30)

    def wait_for_the_class(method, key):
        if method == "STAT" and key.endswith((".jpg", ".png")):
            together.wait()

    store.refuse, store.requests = wait_for_the_class, []
    load(known=[manifest.encode(first)], stored=Stored(()), data_dir=folder, validation_fraction=0)
    on_images = [method for method, key in store.requests if key.endswith((".jpg", ".png"))]
    assert on_images == ["STAT"] * 36 and not together.broken


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [(403, AccessDenied, "access is denied"), (503, StorageError, "503")],
)
@pytest.mark.parametrize(
    ("method", "key"), [("STAT", "photos"), ("LIST", "photos/red/"), ("READ", "photos/red/1.png")]
)
def test_a_failing_store_is_never_taken_for_missing_data(store, method, key, status, kind, words):
    folder = store.upload(write_photos("photos", count=2), "photos")
    store.refuse = lambda *request: status if request == (method, key) else None
    with pytest.raises(kind, match=words):
        load(data_dir=folder, on_bad_image="skip")


def test_a_denied_run_directory_gets_a_message(store, capsys):
    store.refuse = lambda method, key: 403
    for command in (["train", f"--model_dir={RUN}"], ["evaluate", RUN], ["predict", RUN, "x"]):
        assert cli.execute(cli.parse(command)) == 2
        assert "access is denied" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.slow
def test_a_whole_run_and_its_data_live_in_a_bucket(store):
    folder = store.upload(write_photos("photos", count=18), "photos")
    job = (*support.EVERYTHING, *support.PHOTOS, "test_dataset=null")
    train(*job, "model_dir=unbroken")
    job = (*job, f"model_dir={RUN}", f"train_dataset={{data_dir: '{folder}', cache: false}}")
    train_until(8, *job)
    store.objects["run/checkpoints/step-00000008/state.index"] = b"damaged"
    train(*job, exports=True)
    assert outcome(store.download("run", "copy")) == outcome("unbroken")
    assert classifier.evaluate(RUN)["loss"] == pytest.approx(
        support.summary("unbroken")["best"]["loss"], rel=1e-6
    )
    store.objects["run/export/README"] = b"mine"
    classifier.export(RUN, "latest")
    assert classifier.Predictor(store.download("run/export", "model")).class_names == [
        "blue",
        "green",
        "red",
    ]
    assert store.objects["run/export/README"] == b"mine" and not Path("gs:").exists()
    assert not [key for key in store.objects if "partial" in key or "lease" in key]


@pytest.mark.slow
def test_a_config_in_a_bucket_is_read_without_importing_tensorflow(store):
    store.objects["c.yaml"] = b"runtime: {tpu: pod}"
    code = (
        "import sys; from classifier import cli; from classifier.cli.flags import config_from;"
        f"flags = cli.parse_script(['--model_type=resnet', '--config_file={BUCKET}/c.yaml']);"
        "print(config_from(flags).runtime.tpu, 'tensorflow' in sys.modules)"
    )
    assert support.finish(support.start([sys.executable, "-c", code]))[1] == "pod False\n"
