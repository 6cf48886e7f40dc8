import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import classifier
import support
from classifier import cli
from classifier.data.sources import embedded
from classifier.data.sources.labels import READERS
from classifier.errors import RunError, UserError
from classifier.planning.plan import make_plan, network_of
from classifier.serving.exporters import int8_weights
from classifier.serving.exporters.verification import Converted, Verifier
from classifier.serving.served import ServedModel


def test_an_export_says_what_it_is(trained):
    about = json.loads((trained / "export/assets.extra/classifier.json").read_text())
    summary = support.summary(trained)
    assert about["metrics"]["validation"] == {"split": "validation", **summary["best"]}
    assert about["versions"]["tensorflow"] == tf.__version__
    assert about["preprocessing"]["shape"] == [8, 6, 3] and about["check"]["is_real_data"]


def test_an_export_that_differs_from_the_model_replaces_nothing(copy, monkeypatch):
    before, serve = support.snapshot("run/export"), ServedModel._serve_bytes
    monkeypatch.setattr(
        ServedModel, "_serve_bytes", lambda self, image_bytes: serve(self, image_bytes[::-1])
    )
    with pytest.raises(RunError, match="differ from the model's"):
        classifier.export("run", "latest")
    assert support.snapshot("run/export") == before


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("float16", 0.01), ("int8", 0.1)]
)
@pytest.mark.slow
def test_litert_gives_the_probabilities_of_the_saved_model(copy, precision, tolerance, capsys):
    folder = Path(classifier.export("run", format="tflite", precision=precision))
    photo = Image.open(support.write_photos("new", ["red"], count=1) / "red/0.jpg")
    pixels = np.asarray(photo.resize((1, 1)).resize((6, 8)))  # one colour, which no crop changes
    interpreter = Interpreter(str(folder / "model.tflite"))
    found = interpreter.get_signature_runner()(image=pixels[None])["probabilities"][0]
    (result,) = classifier.Predictor("run/export").predict(pixels, top_k=4)
    labels = (folder / "labels.txt").read_text().splitlines()
    assert dict(zip(labels, found, strict=True)) == pytest.approx(
        {each["class_name"]: each["probability"] for each in result["top_k"]}, abs=tolerance
    )
    assert np.dtype(precision) in [tensor["dtype"] for tensor in interpreter.get_tensor_details()]
    check = json.loads((folder / "classifier.json").read_text())["check"]
    assert check["trained_accuracy"] == support.summary()["best"]["accuracy"]
    assert f"accuracy {check['accuracy']:.2%}" in capsys.readouterr().err


def test_a_saved_model_has_no_other_precision():
    with pytest.raises(UserError, match=r'^precision: .* use format="tflite"'):
        classifier.export("run", precision="int8")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"format": "zip"}, "format"),
        ({"format": "onnx", "precision": "float16"}, "precision"),
        ({"format": "onnx", "destination": "model.onnx"}, "destination"),
    ],
)
def test_a_wrong_argument_is_named_as_the_caller_spells_it(trained, arguments, name, capsys):
    with pytest.raises(UserError, match=f"^{name}: "):
        classifier.export(trained, **arguments)
    flags = [f"--{key}={value}" for key, value in arguments.items()]
    if name != "format":  # the parser itself refuses an unknown format
        assert cli.execute(cli.parse(["export", str(trained), *flags])) == 2
        assert f"--{name}: " in capsys.readouterr().err


def test_a_signature_that_is_wrong_for_every_batch_is_caught_too(copy, monkeypatch):
    signature = ServedModel._all_outputs
    monkeypatch.setattr(ServedModel, "_all_outputs", lambda self, x: signature(self, 255 - x))
    with pytest.raises(RunError, match="differ from the model's"):
        classifier.export("run", "latest")


@pytest.mark.parametrize(
    ("task", "output", "change"),
    [
        ("multiclass", "class_id", lambda x: (x + 1) % 3),
        ("multilabel", "is_present", np.logical_not),
        ("regression", "value", lambda x: x + 1),
    ],
)
def test_a_conversion_is_judged_by_its_answers_on_the_training_images_too(task, output, change):
    config = support.config(f"task={task}")
    examples = READERS[config.datasets.labels].of_classes(embedded.synthetic("", 100, 3, 3))
    plan = make_plan(config, {"train": examples}, 1, None)
    weights = {name: x.numpy() for name, x in network_of(plan.spec).weights.items()}
    model = support.model_of(plan.spec, weights)
    served = ServedModel(model)

    def conversion(changed):
        """Gets its last answers wrong, which are those of the extra images."""
        count = itertools.count(1)

        def run(file):
            found = model.answer([file])
            return found | {output: change(found[output])} if next(count) > 100 - changed else found

        return Converted({}, lambda file: file, run, quantization=str(changed))

    held, extra = examples.subset(np.arange(14)), examples.subset(np.arange(14, 100))
    verifier = Verifier(served, held, "validation", 5000, extra)
    kept, figures = verifier.best_of("int8", map(conversion, (8, 2, 0)))
    assert (kept.quantization, figures["changed_answers"], figures["compared"]) == ("2", 0.02, 100)
    with pytest.raises(UserError, match=r"8\.0% of 100 images"):
        verifier.best_of("int8", map(conversion, (20, 8)))


@pytest.mark.slow
def test_a_grey_model_takes_rgb_in_litert_as_mediapipe_requires():
    support.train("train_dataset.num_channels=1", "train.epochs=1")
    folder = classifier.export("run", format="tflite")
    photo = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    found = Interpreter(f"{folder}/model.tflite").get_signature_runner()(image=photo[None])
    (expected,) = classifier.Predictor("run").predict(photo)
    assert found["probabilities"].max() == pytest.approx(expected["probability"], abs=0.01)


@pytest.mark.slow
def test_int8_kernels_in_litert_are_the_large_ones_and_compute_in_float32():
    model = tf_keras.Sequential(
        [tf_keras.layers.Conv2D(64, 3, input_shape=(6, 6, 3)), tf_keras.layers.Conv2D(32, 3)]
    )
    plain = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    interpreter = Interpreter(model_content=(small := int8_weights.quantize_litert(plain, 2**12)))
    image = np.random.default_rng(0).normal(size=(1, 6, 6, 3)).astype("f4")
    (found,) = interpreter.get_signature_runner()(**{model.input_names[0]: image}).values()
    kernel = model.layers[1].kernel
    step = np.abs(kernel).max((0, 1, 2)) / 127
    kernel.assign(np.round(kernel / step) * step)
    np.testing.assert_allclose(found, model(image), atol=1e-5)
    assert len(plain) - len(small) == pytest.approx(3 * 9 * 64 * 32, rel=0.03)
