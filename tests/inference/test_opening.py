"""A run, its export and a published model open alike, and on a CPU without TensorFlow."""

import json
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import published
import pytest

import classifier
import support
from classifier import cli
from classifier.errors import UserError
from classifier.inference import network_cache
from classifier.inference.encoder import Encoder
from classifier.inference.opening import open_model
from classifier.models import keras_engine
from classifier.planning import pretrained
from classifier.workflows.backbone import backbone_for

WITHOUT_TENSORFLOW = """
import json, sys
sys.modules.update(tensorflow=None, tf_keras=None, keras=None)
from classifier import cli
for arguments in json.loads(sys.argv[1]):
    assert cli.execute(cli.parse(arguments)) == 0, arguments
"""
RUN = (
    *support.PHOTOS,
    "train_dataset.validation_fraction=0.4",
    "decision={calibrate: true, unfamiliar: 0.3}",
    "train.checkpoint.at_steps=1",
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    support.write_photos(folder / "photos")
    support.write_photos(folder / "new", count=4, seed=1)
    keys = (f"train_dataset.data_dir={folder}/photos", f"model_dir={folder}/run")
    support.train(*RUN, *keys, exports=True)
    return folder


def probabilities(model, images):
    results = classifier.Predictor(model).predict(images, top_k=3)
    return [[each["probability"] for each in result["top_k"]] for result in results]


@pytest.mark.slow
def test_five_commands_work_on_a_run_and_its_export_without_tensorflow(finished):
    published.write_vit()
    run, export, new = (str(finished / name) for name in ("run", "run/export", "new"))
    audit = ["audit", str(finished / "photos"), "--set", "model.pretrained=vit"]
    assert cli.execute(cli.parse(audit)) == 0  # which converts the backbone
    findings = Path("audit/findings.csv").read_text()
    shutil.rmtree(".cache/classifier/features"), shutil.rmtree("audit")
    commands = [audit]
    for name, model in (("run", run), ("export", export)):
        commands += [["evaluate", model, "--data_dir", new], ["evaluate", model]]
        commands += [["predict", model, new, "--output_format", "jsonl"]]
        commands += [["embed", model, new, "--destination", f"{name}.npz"]]
    commands += [["serve", run, "--port", "0"]]
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, json.dumps(commands)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            printed = []
            while (line := job.stdout.readline()) and not line.startswith("http://"):
                printed += [json.loads(line)] if line.startswith("{") else []
            photo = next(Path(new).glob("blue/0.*"))
            address = f"{line.strip()}/predict?explain=true"
            (served,) = json.load(urllib.request.urlopen(address, photo.read_bytes()))
        finally:
            job.terminate()
    assert job.returncode == 0 and Path("audit/findings.csv").read_text() == findings
    of_run, of_export = (
        [x | {"checkpoint": None} for x in printed[at : at + 14]] for at in (0, 14)
    )
    assert len(of_run) == 14 and of_run == of_export
    on_new, on_validation, *answers = of_run
    is_right = [Path(answer["path"]).parent.name == answer["class_name"] for answer in answers]
    assert on_new["accuracy"] == np.mean(is_right)
    assert on_validation["loss"] == pytest.approx(support.summary(run)["best"]["loss"], rel=1e-4)
    assert (served["probability"], served["heatmap"]) == (answers[0]["probability"], None)
    np.testing.assert_array_equal(
        np.load("run.npz")["embeddings"], np.load("export.npz")["embeddings"]
    )


@pytest.mark.slow
def test_a_run_is_not_opened_through_an_export_of_other_weights(finished):
    run, images = shutil.copytree(finished / "run", "run"), finished / "new"
    expected = probabilities(run, images)
    classifier.export(run, "step-00000001")
    assert probabilities(run, images) == expected != probabilities("run/export", images)


@pytest.mark.slow
def test_an_export_elsewhere_is_scored_on_named_data_which_keys_describe(finished):
    export = shutil.copytree(finished / "run/export", "export")
    photos = sorted((finished / "new").glob("*/*"))
    rows = "".join(f"{photo},{photo.parent.name},red\n" for photo in photos)
    Path("table.csv").write_text(f"path,colour,guess\n{rows}")
    expected = classifier.evaluate(finished / "run", data_dir=finished / "new")["loss"]
    keys = ["train_dataset.label_column=colour"]
    scores = classifier.evaluate(export, data_dir="table.csv", overrides=keys)
    assert scores["loss"] == pytest.approx(expected)
    for arguments, words in (
        ({}, "has no data of its own. Name the data to score"),
        ({"checkpoint": "best"}, "^checkpoint: only a run"),
        ({"overrides": "train_dataset.image_size=9"}, "image_size: is not for `evaluate`"),
        ({"overrides": "train.epochs=9"}, "^train: is not for `evaluate`"),
        ({"overrides": "seed=9"}, "seed: is not for `evaluate`"),
    ):
        with pytest.raises(UserError, match=words):
            classifier.evaluate(export, **arguments)


@pytest.mark.slow
def test_an_export_without_its_graph_is_scored_through_its_signature(finished):
    export = shutil.copytree(finished / "run/export", "export")
    Path(export, "assets.extra/direct.npz").unlink()
    found, expected = (
        classifier.evaluate(model, data_dir=finished / "new")
        for model in (export, finished / "run")
    )
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert (found["accuracy"], found["decision"]) == (expected["accuracy"], expected["decision"])


@pytest.mark.slow
def test_the_keras_engine_gives_the_answers_of_onnx_runtime(finished):
    files = [path.read_bytes() for path in sorted((finished / "new").glob("*/*"))]
    usual, in_keras = open_model(finished / "run"), open_model(finished / "run")
    in_keras.engine = keras_engine.KerasEngine(usual.network.keras, usual.spec.config, "float32")
    expected, found = usual.answer(files), in_keras.answer(files)
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)
    np.testing.assert_array_equal(found["decision"], expected["decision"])


def test_a_conversion_is_cached_by_its_weights_and_survives_damage(monkeypatch):
    def embedded():
        return classifier.Predictor("vit").embed(np.full((8, 8, 3), 99, np.uint8))

    published.write_vit()
    expected = embedded()
    (graph,) = Path(".cache/classifier/networks").glob("*.npz")
    with monkeypatch.context() as patch:
        patch.delattr(keras_engine, "load_network")
        np.testing.assert_array_equal(embedded(), expected)
    graph.write_bytes(graph.read_bytes()[:-500])
    np.testing.assert_array_equal(embedded(), expected)
    published.write_vit(**{"classifier.weight": None, "classifier.bias": None})
    monkeypatch.setattr(network_cache, "MOST_BYTES", graph.stat().st_size + 1000)
    assert not np.allclose(embedded(), expected) and not graph.exists()
    assert cli.execute(cli.parse(["cache", "--clear"])) == 0
    assert not list(Path(".cache/classifier/networks").iterdir())


def test_missing_features_are_counted_under_the_key_that_reads_them(monkeypatch):
    def encoder(*overrides):
        config = support.config(*support.PHOTOS, "model=null", "model.pretrained=vit", *overrides)
        return Encoder(backbone_for(config, pretrained.fetch("vit").origin, train))

    published.write_vit(), support.write_photos("photos", count=4)
    train = support.load(data_dir="photos", validation_fraction=0)["train"]
    assert encoder().count_missing(train) == 12
    encoder().encode(train.subset(np.arange(5)), None)
    assert encoder().count_missing(train) == 7
    assert encoder("train_dataset.mean=0.1").count_missing(train) == 12
    monkeypatch.setattr("onnxruntime.__version__", "another")
    assert encoder().count_missing(train) == 12


def test_a_file_that_changes_after_indexing_is_never_encoded():
    published.write_vit(), support.write_photos("photos", count=2)
    train = support.load(data_dir="photos", validation_fraction=0)["train"]
    shutil.copy("photos/red/0.jpg", "photos/blue/0.jpg")
    with pytest.raises(UserError, match=r"blue/0\.jpg: has changed"):
        Encoder(open_model("vit").network).encode(train, None)
