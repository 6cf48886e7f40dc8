"""Tests SigLIP and its zero-shot answers against the definition in NumPy."""

import json

import numpy as np
import pytest
import scipy.special
from PIL import Image
from published import siglip_in_numpy, write_siglip, write_vit

import classifier
from classifier import cli
from classifier.errors import UserError

PIXELS = np.random.default_rng(1).integers(0, 256, (3, 8, 8, 3), np.uint8)


def test_predict_gives_the_softmax_of_siglips_logits_for_each_list_of_classes(capsys):
    tensors = write_siglip()
    Image.fromarray(PIXELS[0]).save("photo.png")
    for typed, words in (
        ("Red, green,blue", ["red", "green", "blue"]),
        ("blue,red", ["blue", "red"]),
    ):
        flags = ["--classes", typed, "--top_k", "3", "--output_format", "jsonl"]
        assert cli.execute(cli.parse(["predict", "siglip", "photo.png", *flags])) == 0
        ranked = json.loads(capsys.readouterr().out)["top_k"]
        found = {entry["class_name"].lower(): entry["probability"] for entry in ranked}
        expected = scipy.special.softmax(siglip_in_numpy(tensors, PIXELS[0], words))
        assert found == pytest.approx(dict(zip(words, expected, strict=True)), abs=1e-5)


def test_keras_gives_the_same_logits_and_a_heatmap():
    tensors = write_siglip()
    predictor = classifier.Predictor("siglip", classes=["green", "blue"])
    found = predictor.model.network.keras().model(PIXELS / 127.5 - 1)
    expected = [siglip_in_numpy(tensors, pixels, ["green", "blue"]) for pixels in PIXELS]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    (explained,) = predictor.explain(PIXELS[0])
    assert explained["heatmap"].shape == (8, 8)


@pytest.mark.parametrize(
    ("model", "classes", "words"),
    [
        ("siglip", None, "has no classes of its own. Name yours"),
        ("siglip", ["red"], "should have from 2 to 1,000 names"),
        ("siglip", "red,Red", "has 'Red' twice"),
        ("siglip", ["red", "a\nb"], "line break"),
        ("vit", "red,blue", "vit cannot read class names"),
    ],
)
def test_wrong_classes_are_refused(model, classes, words):
    write_siglip()
    write_vit()
    with pytest.raises(UserError, match=words):
        classifier.Predictor(model, classes=classes).predict(PIXELS[0])
