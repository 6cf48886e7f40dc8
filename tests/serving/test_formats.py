"""Every family, task and way of resizing goes through the ONNX converter."""

import numpy as np
import pytest

import support
from classifier.data.sources import embedded
from classifier.data.sources.labels import READERS
from classifier.errors import UserError
from classifier.planning.plan import make_plan, network_of
from classifier.serving.exporters import onnx
from classifier.serving.exporters.verification import Verifier
from classifier.serving.served import ServedModel

pytestmark = pytest.mark.slow


def tried(*keys):
    config = support.config("model.model_params=null", *keys)
    examples = READERS[config.datasets.labels].of_classes(embedded.synthetic("", 6, 3, 3))
    plan = make_plan(config, {"train": examples}, 1, None)
    random, weights = np.random.default_rng(0), network_of(plan.spec).weights
    values = {name: (x + random.uniform(0, 0.05, x.shape)).numpy() for name, x in weights.items()}
    served = ServedModel(support.model_of(plan.spec, values))
    return Verifier(served, examples, "train", 6).best_of(
        "", onnx.conversions(served, "float32", None)
    )[1]


@pytest.mark.parametrize(
    "keys",
    [
        (
            "model={name: vit, model_params: {depth: 1, width: 12, patch_size: 4}}",
            "train_dataset={resize: center_crop, interpolation: bicubic}",
            "task=multilabel",
        ),
        (
            "model={name: convnext, model_params: {depths: [1, 1], widths: [8, 8]}}",
            "train_dataset={image_size: [24, 16], resize: squeezed_crop, num_channels: 1}",
            "task=regression",
        ),
        ("model={name: strided_convnet, average_flips: true}", "train_dataset.resize=model_garden"),
    ],
)
def test_the_answers_are_the_trained_models(keys):
    assert tried(*keys)["largest_difference"] < 0.002


def test_a_layer_that_onnx_lacks_is_named():
    with pytest.raises(UserError, match=r"Lgamma in \S*strange"):
        tried("model.name=user_code:with_a_rare_operation")
