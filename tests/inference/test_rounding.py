"""Features in int8 or bfloat16 are used only where they agree with float32's."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from sklearn.metrics.pairwise import paired_cosine_distances

import support
from classifier.inference import rounding
from classifier.inference.encoder import Encoder
from classifier.inference.opening import open_model
from classifier.models import to_onnx

VIT = "model={name: vit, model_params: {depth: 2, width: 24, patch_size: 4}}"
HEAD = (
    *support.PHOTOS,
    VIT,
    "model={pretrained: backbone, finetune: {fit_head: true, freeze_backbone: true}}",
    "runtime.precision=auto",
)


def on_white(photo, side):
    return ImageOps.expand(photo.resize((side, side)), (224 - side) // 2, "white")


@pytest.mark.slow
def test_dinov2s_int8_features_agree_with_float32s_on_the_images_that_strain_them():
    network = open_model("facebook/dinov2-small").network
    images = []
    for photo in map(Image.fromarray, load_sample_images().images):
        images += [photo, on_white(photo, 160), on_white(photo, 64), photo.convert("L")]
        images += [photo.resize((28, 28))]
        images += [ImageOps.pad(photo.resize((448, 112)), (224, 224), color=(124, 116, 104))]
    pixels = np.stack([image.convert("RGB").resize((224, 224)) for image in images])
    rounded, exact = (Encoder(network, x).encode_pixels(pixels) for x in ("int8", "float32"))
    cosines = 1 - paired_cosine_distances(rounded, exact)
    assert cosines.mean() >= 0.99 and 0.97 <= cosines.min() <= cosines.max() < 0.99999


def test_an_error_as_large_as_the_differences_between_images_is_not_close():
    random = np.random.default_rng(0)
    shared, own, error = random.normal(size=(3, 24, 500))
    varied, alike = shared[0] + own, shared[0] + 0.05 * own
    found = rounding.Agreement.between(alike + 0.05 * error, alike)
    assert found.lowest_cosine > 0.998 and found.error_share == pytest.approx(1, abs=0.1)
    assert not found.is_close and rounding.Agreement.between(varied + 0.05 * error, varied).is_close
    one_bad = varied.copy()
    one_bad[3] += 0.4 * error[3]
    assert not rounding.Agreement.between(one_bad, varied).is_close


@pytest.mark.thorough
@pytest.mark.slow
def test_a_head_is_fitted_to_float32_where_int8_disagrees_also_after_a_resume(
    monkeypatch,
):
    def precision_of(run):
        return json.loads(Path(run, "run.json").read_text())["feature_precision"]

    monkeypatch.setattr(rounding, "FEWEST_IMAGES", 0)
    support.write_photos("photos", count=12)
    support.train(*support.PHOTOS, VIT, "model_dir=backbone", "train.epochs=1")
    support.train(*HEAD, "model_dir=rounded")
    assert precision_of("rounded") == "int8"
    with monkeypatch.context() as patch:
        product = to_onnx._Writer._int8_product
        patch.setattr(to_onnx._Writer, "_int8_product", lambda w, x, k: product(w, x, 30 * k))
        patch.setenv("XDG_CACHE_HOME", str(Path("other").absolute()))
        support.train_until(2, *HEAD, "model_dir=refused")
    support.train(*HEAD, "model_dir=refused")
    monkeypatch.setattr(rounding, "FEWEST_IMAGES", 1000)
    support.train(*HEAD, "model_dir=exact")
    assert precision_of("refused") == precision_of("exact") == "float32"
    assert support.outcome("refused") == support.outcome("exact") != support.outcome("rounded")
