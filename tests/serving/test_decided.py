"""One run with every decision, and all the ways out of it."""

import csv
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from scipy.special import softmax
from sklearn.datasets import load_sample_image

import classifier
import support
from classifier import cli
from classifier.data.images.tf_preprocessing import TfPreprocessing
from classifier.errors import UserError
from classifier.serving import card

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(decided):
    """Of the test photos, and of a stranger."""
    stranger = np.indices((20, 30)).sum(0) // 5 % 2 * 255
    Image.fromarray(stranger.astype(np.uint8)).convert("RGB").save(
        path := decided[1] / "stripes.png"
    )
    return classifier.Predictor(decided[1] / "run").predict([decided[1] / "photos/test", path], 3)


def verdicts(results):
    return [(each["class_name"], each["decision"]) for each in results]


def test_python_the_export_evaluate_and_the_runs_own_files_agree(decided, expected):
    run, (*tests, stranger) = decided[1] / "run", expected
    assert stranger["decision"] == "unfamiliar" and "accepted" in [x["decision"] for x in tests]
    files = [Path(each["path"]).read_bytes() for each in expected]
    found = tf.saved_model.load(str(run / "export")).signatures["serving_default"](
        tf.constant(files)
    )
    pairs = zip(found["class_name"].numpy(), found["decision"].numpy(), strict=True)
    assert [(a.decode(), b.decode()) for a, b in pairs] == verdicts(expected)
    rows = csv.DictReader(io.StringIO((run / "answers.csv").read_text()))
    assert verdicts(row for row in rows if row["split"] == "test") == verdicts(tests)
    right = [
        Path(x["path"]).parent.name == x["class_name"] for x in tests if x["decision"] == "accepted"
    ]
    scores = classifier.evaluate(run, data_dir=decided[1] / "photos/test")["decision"]
    assert scores == support.summary(run)["test"]["decision"]
    assert (scores["answered"], scores["accuracy"]) == (len(right) / 36, np.mean(right))
    assert 'class="heat"' in (run / "report.html").read_text()


def test_other_decisions_train_nothing_and_outlive_the_data(decided):
    shutil.copytree(decided[1], "copy")
    keys = (
        *decided[0],
        "model_dir=copy/run",
        "train_dataset.data_dir=copy/photos",
        "decision=null",
    )
    before, checkpoints = support.snapshot("copy/run"), support.snapshot("copy/run/checkpoints")
    for unreachable in ("precision: 0.999", "recall: {blue: 0.8, <b>: 0.8}"):
        with pytest.raises(UserError, match="Nothing is exported"):
            support.train(*keys, f"decision={{{unreachable}}}", exports=True)
        assert support.snapshot("copy/run") == before
    support.train(*keys, "decision.recall={blue|<b>: 0.9}", exports=True)
    assert support.snapshot("copy/run/checkpoints") == checkpoints
    shutil.rmtree("copy/photos")
    for model in ("copy/run", "copy/run/export"):
        results = classifier.Predictor(model).predict(decided[1] / "photos/val/blue")
        assert {each["decision"] for each in results} == {"accepted"}
        assert "red" not in {each["class_name"] for each in results}


def test_features_are_what_the_head_reads_and_the_nearest_image_of_one_is_itself(decided, capsys):
    run, folder = decided[1] / "run", decided[1] / "photos/train/red"
    assert (
        cli.execute(cli.parse(["embed", f"{run}/export", str(folder), "--destination=x.npz"])) == 0
    )
    stored, predictor = np.load("x.npz"), classifier.Predictor(run)
    np.testing.assert_allclose(
        predictor.embed(stored["paths"].tolist()), stored["embeddings"], atol=1e-6
    )
    summary = support.summary(run)
    weights = support.tensors(run, summary["export"]["step"])
    logits = stored["embeddings"] @ weights["model/logits/kernel"] + weights["model/logits/bias"]
    (result,) = predictor.explain(stored["paths"][0], 3)
    answers = softmax(logits[0] / summary["decision"]["temperature"])
    assert sorted(x["probability"] for x in result["top_k"]) == pytest.approx(
        sorted(answers), abs=1e-5
    )
    assert result["nearest"][0] == {
        "path": result["path"],
        "label": "red",
        "distance": pytest.approx(0, abs=1e-5),
    }
    assert result["heatmap"].shape == Image.open(result["path"]).size[::-1]
    Path("why").mkdir(), Path("why/0-heatmap.png").write_text("mine")
    assert (
        cli.execute(cli.parse(["predict", f"{run}/export", result["path"], "--explain=why"])) == 0
    )
    assert np.array_equal(Image.open("why/0-heatmap-2.png"), result["picture"])
    assert Path("why/0-heatmap.png").read_text() == "mine"


def by_the_card(folder, photo, monkeypatch):
    code = re.search(r"(?s)```python(.*)```", Path(folder, "model_card.md").read_text())[1]
    shutil.copy(photo, Path(folder, "photo.jpg"))
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names := {})
    return names["outputs"]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_onnx_gives_the_answers_of_predict(decided, expected, precision, monkeypatch):
    path = classifier.export(decided[1] / "run", None, "out", format="onnx", precision=precision)
    onnx.checker.check_model(path)
    found = [by_the_card("out", each["path"], monkeypatch) for each in expected]
    same = [
        (x["class_name"][0], x["decision"][0]) == y
        for x, y in zip(found, verdicts(expected), strict=True)
    ]
    assert np.mean(same) >= (0.97 if precision == "float32" else 0.8)
    gaps = [
        abs(x["probabilities"].max() - max(t["probability"] for t in y["top_k"]))
        for x, y in zip(found, expected, strict=True)
    ]
    assert np.mean(gaps) < (0.001 if precision == "float32" else 0.03)
    kinds = {weight.data_type for weight in onnx.load(path).graph.initializer}
    assert (onnx.TensorProto.INT8 in kinds) == (precision == "int8")
    (answers,) = onnxruntime.InferenceSession(path).run(
        ["probabilities"], {"images": np.zeros((5, 3, 99, 3), "u1")}
    )
    assert answers.shape == (5, 3)


def test_the_card_decodes_a_large_jpeg_as_training_did(decided, monkeypatch):
    classifier.export(decided[1] / "run", None, "out", format="onnx")
    Image.fromarray(load_sample_image("china.jpg")).save("large.jpg")
    (expected,) = classifier.Predictor(decided[1] / "run").predict("large.jpg", 3)
    found = by_the_card("out", "large.jpg", monkeypatch)["probabilities"][0]
    assert sorted(found) == pytest.approx(
        sorted(each["probability"] for each in expected["top_k"]), abs=1e-4
    )


@pytest.mark.parametrize(
    "framing", [{"crop_fraction": 0.875}, {"crop_fraction": 0.8, "is_squeezed": True}]
)
def test_the_cards_crop_is_that_of_training(framing):
    preprocessing = TfPreprocessing((48, 64, 3), (0,), (1,), **framing)
    noise = np.random.default_rng(0).integers(0, 256, (200, 150, 3), np.uint8)
    names = {"np": np, "Image": Image, "image": Image.fromarray(noise)}
    exec(card._resizing_code(preprocessing), names)
    expected = preprocessing.from_pixels(tf.constant(noise[None]))[0].numpy()
    assert np.abs(np.asarray(names["image"], int) - expected).max() <= 1


def test_litert_has_the_decisions_and_mediapipes_labels(decided, expected, monkeypatch):
    classifier.export(decided[1] / "run", None, "out", format="tflite")
    with zipfile.ZipFile("out/model.tflite") as files:
        names, kinds = (files.read(f"{x}.txt").decode().split() for x in ("answer", "decision"))
    found = [by_the_card("out", each["path"], monkeypatch) for each in expected]
    said = [(names[x["answer"].argmax()], kinds[x["decision"].argmax()]) for x in found]
    assert np.mean([a == b for a, b in zip(said, verdicts(expected), strict=True)]) >= 0.7
    assert json.loads(Path("out/classifier.json").read_text())["check"]["changed_decisions"] == 0
    interpreter = Interpreter("out/model.tflite")
    first = interpreter.get_signature_runner().get_output_details()["probabilities"]["index"]
    assert interpreter.get_output_details()[0]["index"] == first
    listed = re.findall(r"- Output `(\w+)`", Path("out/model_card.md").read_text())
    assert set(listed) == set(found[0])
    assert b"TFLITE_METADATA" in Path("out/model.tflite").read_bytes()
    assert (
        by_the_card(
            shutil.copytree(decided[1] / "run/export", "saved"), expected[0]["path"], monkeypatch
        )["decision"][0]
        == expected[0]["decision"]
    )
