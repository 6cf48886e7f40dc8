"""Checks the traced steps against TensorFlow's registered GPU kernels, without a GPU."""

import contextlib
import sys

import pytest
import tensorflow as tf

import support
from classifier.errors import UserError
from classifier.runtime import settings
from classifier.runtime.devices import gpu, workers
from classifier.runtime.devices.cluster import Cluster
from classifier.workflows import device_checks

HOOKS = "weight_decay: 0.1, global_clipnorm: 1, lookahead: true, moving_average_decay: 0.9"
POOLED = ("model={name: convnet, model_params: {filters: [4]}}", "runtime.enable_xla=true")
FROZEN = "model.finetune.freeze_batch_norm=true"


def check(*overrides):
    return "\n".join(device_checks.check_on_gpu(support.config(*overrides)))


@pytest.mark.thorough(usual_cases=["[convnet", "Subclassed"])
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer", "more"),
    [
        ("mlp", "sgd", "runtime.precision=float16"),
        ("convnet", "muon", "train={pruning: {rate: 0.5}, dynamics: true}"),
        ("strided_convnet", "lars", "unlabelled_dataset.num_examples=8"),
        ("resnet18, model_params: {depths: [1, 1, 1, 1]}", "momentum", FROZEN),
        (
            "efficientnet, model_params: {depth_coefficient: 0.1}",
            "rmsprop",
            "runtime.precision=bfloat16",
        ),
        ("vgg16", "adam", "train.accumulation_steps=2"),
        ("mlp", "adam", "task=multilabel"),
        ("mlp", "adam", "task=regression"),
        ("vit, model_params: {depth: 1}", "lamb", "train.manifold_mixup.layers=auto"),
        ("convnext, model_params: {depths: [1, 1], widths: [4, 8]}", "sgd", "seed=1"),
        ("mobilenetv3_small, model_params: {depth: 0.1}", "sgd", "model.finetune.train_blocks=3"),
        ("user_code:Subclassed", "adamw", "train_dataset.augmenter={name: basic, mixup: 1}"),
    ],
)
def test_every_family_optimizer_and_method_has_its_kernels(model, optimizer, more):
    model = f"model={{name: {model}, optimizer: {{name: {optimizer}, {HOOKS}}}}}"
    output = check(model, more, "train_dataset.image_size=32", "runtime.enable_xla=true")
    assert "Each has a GPU kernel, and none is refused under op determinism with XLA" in output


def test_what_a_users_model_would_hit_is_named():
    with pytest.raises(UserError) as refusal:
        check("model.name=user_code:unfit_for_gpus")
    assert "ResizeNearestNeighborGrad raises under runtime.deterministic" in str(refusal.value)
    assert "StringToNumber[float32] has no GPU kernel" in str(refusal.value)


@pytest.mark.slow
def test_the_faults_that_a_gpu_would_have_met_are_found_if_they_return(monkeypatch):
    monkeypatch.setattr(gpu, "unfuse", lambda norms: None)
    monkeypatch.setattr(gpu, "exclude_nondeterministic_from_xla", lambda graph: None)
    monkeypatch.setattr(workers, "WORD", tf.int32)
    monkeypatch.setattr(settings, "exact_float32", contextlib.nullcontext)
    monkeypatch.setattr(Cluster, "own_gpus", lambda self, visible, _: range(visible))
    with pytest.raises(UserError) as refusal:
        check(*POOLED, FROZEN)
    for words in (
        "FusedBatchNormGradV3 raises",
        "MaxPoolGrad keeps XLA",
        "int32",
        "TF32",
        "one each",
    ):
        assert words in str(refusal.value)


@pytest.mark.slow
def test_xla_compiles_around_max_pooling_under_op_determinism():
    """XLA's refusal is the same on a CPU, where a flag turns its clustering on."""
    code = """
import tensorflow as tf
from tensorflow.python.eager import context
from classifier.runtime.devices import gpu
tf.config.experimental.enable_op_determinism()
for spare in (lambda graph: None, gpu.exclude_nondeterministic_from_xla):
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(tf.cos(tf.nn.max_pool2d(tf.sin(tf.cos(x)), 2, 2, "SAME")))
        gradient = tape.gradient(y, x)
        spare(tf.compat.v1.get_default_graph())
        return gradient
    with context.collect_graphs(optimized=True) as graphs:
        step(tf.ones([1, 4, 4, 1]))
    print(sum(node.op == "MaxPoolGrad" for node in graphs[-1].node))
"""
    flags = {
        "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
        "TF_ENABLE_ONEDNN_OPTS": "0",
    }
    status, out, err = support.finish(support.start([sys.executable, "-c", code], **flags))
    assert (status, out.split()) == (0, ["0", "1"])  # in the cluster, and then beside it
    assert err.count("Compilation failed") == 1 and "Compiled cluster using XLA" in err
