import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import classifier
import support
from classifier.errors import UserError
from classifier.workflows.modes import export_only

TENSORFLOW_ALONE = """
import json, pathlib, sys
sys.modules["classifier"] = sys.modules["official"] = None
import tensorflow as tf
paths = sorted(pathlib.Path(sys.argv[2]).glob("*/*"))
model = tf.saved_model.load(sys.argv[1])
out = model.signatures["serving_default"](image_bytes=tf.constant([p.read_bytes() for p in paths]))
print(json.dumps({
    "truth": [p.parent.name for p in paths],
    "class_name": [name.decode() for name in out["class_name"].numpy()],
    "probabilities": out["probabilities"].numpy().tolist(),
}))
"""


@pytest.fixture
def run(trained, copy):
    """The run directory alone has to be enough."""
    hidden = (trained.parent / "photos").rename(trained.parent / "hidden")
    yield Path(copy)
    hidden.rename(trained.parent / "photos")


@pytest.mark.slow
def test_tensorflow_alone_gets_the_scores_of_evaluate_from_file_bytes(run):
    support.write_photos("new", ["green", "red", "é 猫"], seed=1)
    command = [sys.executable, "-c", TENSORFLOW_ALONE, run / "export", "new"]
    served = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    scores = classifier.evaluate(run, data_dir="new")
    labels = [(None, "green", "red", "é 猫").index(name) for name in served["truth"]]
    own = np.array(served["probabilities"])[range(24), labels]
    assert scores["examples"] == 24
    assert scores["accuracy"] == np.mean(np.array(served["class_name"]) == served["truth"])
    assert scores["loss"] == pytest.approx(-np.log(own).mean(), rel=1e-5)


def test_pixels_and_bytes_give_the_same_answer(run):
    model = tf.saved_model.load(classifier.export(run, "latest", "new/place"))
    photo = support.write_photos("photos", ["red"], count=2) / "red/1.png"
    from_bytes = model.signatures["serving_default"](image_bytes=tf.constant([photo.read_bytes()]))
    from_pixels = model.signatures["serve_pixels"](
        images=tf.constant(np.array(Image.open(photo))[None])
    )
    assert set(from_bytes) == {"probabilities", "class_id", "class_name"}
    assert from_bytes["probabilities"].dtype == tf.float32
    # The two graphs are optimised apart, and may round differently.
    np.testing.assert_allclose(from_bytes["probabilities"], from_pixels["probabilities"], atol=1e-6)
    for name in ("class_id", "class_name"):
        np.testing.assert_array_equal(from_bytes[name], from_pixels[name])
    np.testing.assert_array_equal(
        model.weights["logits/kernel"], support.tensors(run)["average/logits/kernel"]
    )


def test_an_export_never_replaces_other_files(run):
    Path("mine").mkdir()
    Path("mine/thesis.tex").write_text("mine")
    classifier.export(run, destination="mine")
    assert support.snapshot("mine")["thesis.tex"] == b"mine"


def test_a_missing_run_or_checkpoint_is_named(run):
    with pytest.raises(UserError, match="nowhere: does not exist"):
        classifier.evaluate("nowhere")
    with pytest.raises(UserError, match="step-7: does not exist"):
        classifier.export(run, "step-7")


@pytest.mark.thorough
@pytest.mark.slow
def test_averaged_flips_are_scored_and_exported():
    for path in sorted(support.write_photos("photos").glob("*/*")):
        Image.open(path).resize((8, 8)).save(path, "PNG")
    support.train(*support.PHOTOS, "test_dataset=null", "model.average_flips=true")
    support.train(
        *support.PHOTOS,
        "test_dataset=null",
        "model_dir=plain",
        "export.checkpoint=latest",
        exports=True,
    )
    classifier.export("run", checkpoint="latest")
    paths = sorted(Path("photos").glob("*/*"))
    pixels = np.stack([Image.open(path).convert("RGB") for path in paths])

    def log_odds(run, images):
        serve = tf.saved_model.load(f"{run}/export").signatures["serve_pixels"]
        return np.log(serve(images=tf.constant(images))["probabilities"])

    odds = np.exp((log_odds("plain", pixels) + log_odds("plain", pixels[:, :, ::-1])) / 2)
    expected = np.log(odds / odds.sum(axis=1, keepdims=True))
    assert np.abs(expected - log_odds("plain", pixels)).max() > 1e-3
    np.testing.assert_allclose(log_odds("run", pixels), expected, atol=1e-4)
    loss = -expected[range(24), np.repeat(range(3), 8)].mean()
    assert classifier.evaluate("run", "latest", data_dir="photos")["loss"] == pytest.approx(
        loss, rel=1e-3
    )
    with pytest.raises(UserError, match="average_flips"):
        export_only(support.config("model_dir=plain", "model.average_flips=true"))
