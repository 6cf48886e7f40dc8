"""Tests the translation against Model Garden's own dataclasses, schedules and preprocessing."""

import io
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from official.legacy.image_classification import optimizer_factory, preprocessing
from official.legacy.image_classification.configs import configs
from official.modeling import hyperparams
from PIL import Image
from sklearn.datasets import load_sample_image

import classifier
from classifier import cli
from classifier.cli.flags import config_from
from classifier.config.files.reading import dump_config
from classifier.config.timeline import Timeline
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.errors import UserError
from classifier.optim.schedules import make_schedule

MODELS = ("resnet", "efficientnet", "vgg")


@pytest.fixture
def notices():
    found, logger = [], logging.getLogger("classifier")
    handler = logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    logger.addHandler(handler)
    yield found
    logger.removeHandler(handler)


def load(*flags, model="resnet"):
    return config_from(cli.parse_script([f"--model_type={model}", "--dataset=imagenet", *flags]))


def leaves(values, above=""):
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{above}{name}.")
        else:
            yield f"{above}{name}", value


def non_default_value(key, value):
    """Returns a value for `key` that differs from Model Garden's default `value`."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 3 if isinstance(value, int) else value / 2 + 0.001
    if isinstance(value, list):
        return value[:1] if key.endswith("metrics") else [2 * each for each in value]
    name = key.rpartition(".")[2]
    return {"dtype": "bfloat16", "model_name": "efficientnet-b1", "params": {"a": 1}}.get(name, "7")


@pytest.mark.parametrize("model", MODELS)
def test_each_of_gardens_keys_has_an_effect_a_notice_or_a_refusal(model, notices):
    usual, silent = load(model=model), set()
    for key, value in leaves(configs.get_config(model, "imagenet").as_dict()):
        override = f"--params_override={key}={json.dumps(non_default_value(key, value))}"
        notices.clear()
        try:
            if load(override, model=model) == usual and not any(key in n for n in notices):
                silent.add(key)
        except UserError as error:
            assert "unknown key" not in str(error)
    # As in Garden: the flag names the model, and only tfds has a use for the data's name.
    expected = {"model.name", "model_name", "train_dataset.name", "validation_dataset.name"}
    assert silent - {"model.model_params.weights_format"} == expected


@pytest.mark.parametrize("model", MODELS)
def test_gardens_params_file_is_the_same_experiment_as_its_flags_and_as_ours(model):
    params = configs.get_config(model, "imagenet")
    data = {"data_dir": "d"}
    flags = {"model": {"name": model}, "train_dataset": data, "validation_dataset": data}
    params.override(flags | {"model_dir": "out", "mode": "train_and_eval"})
    hyperparams.save_params_dict_to_yaml(params, "params.yaml")
    same = "train_dataset.num_examples=1281167,validation_dataset.image_size=224"
    config = load("--model_dir=out", "--data_dir=d", f"--params_override={same}", model=model)
    assert classifier.load_config("params.yaml") == config
    Path("ours.yaml").write_bytes(dump_config(config))
    assert classifier.load_config("ours.yaml") == config


def test_overrides_may_be_written_in_each_of_gardens_ways():
    nested = {"train": {"epochs": 7}, "model": {"learning_rate": {"boundaries": [1, 2, 3]}}}
    Path("o.yaml").write_text(json.dumps(nested))
    Path("flags.txt").write_text("# a comment\n--config_file=o.yaml\n-norun_eagerly\n-v=0\n")
    listed = ",".join(f"model.learning_rate.boundaries[{i}]={i + 1}" for i in range(3))
    forms = [
        "train.epochs=7, model.learning_rate.boundaries=[1,2,3]",
        f"{listed},train.epochs=7",
        json.dumps(nested),
        "train: {epochs: 7}\nmodel:\n  learning_rate:\n    boundaries: [1, 2, 3]",
        "o.yaml",
    ]
    expected = load("--flagfile=flags.txt", "--alsologtostderr")
    assert (expected.train.epochs, expected.model.learning_rate.boundaries) == (7, (1, 2, 3))
    assert [load("--params_override", form) for form in forms] == [expected] * len(forms)


def test_layers_drop_nothing_and_set_comes_last(notices):
    Path("c.yaml").write_text(
        "train_dataset: {dtype: float16, shuffle_buffer_size: 9}\n"
        "validation_dataset: {shuffle_buffer_size: 9}\n"
        "model: {optimizer: {beta_1: 0.5}}\ntrain: {set_epoch_loop: true}"
    )
    flags = ["--config_file=c.yaml", "--params_override=model.optimizer.name=adamw", "--num_gpus=8"]
    config = load(*flags)
    optimizer = config.model.optimizer
    assert (optimizer.beta_1, optimizer.epsilon, optimizer.global_clipnorm) == (0.5, 0.001, 1)
    assert (config.runtime.precision, config.runtime.loss_scale) == ("float16", 128)
    assert (config.train.steps_per_loop, config.train_dataset.first_label) == (100, 1)
    assert [("--num_gpus" in n, "shuffle" in n) for n in notices] == [(True, False), (False, True)]
    assert load(*flags, "--set=runtime.precision=bfloat16").runtime.precision == "bfloat16"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train_dataset.tf_data_service=x", "tf_data_service: is not supported"),
        ("runtime.distribution_strategy=parameter_server", "parameter_server is not supported"),
        ("train_dataset.mean_subtract=false", "Set both alike"),
        ("train_dataset.dtype=int8", "--params_override: train_dataset.dtype: 'int8' is not known"),
        ("model.optimizer.momentun=1", "Did you mean momentum"),
        ("train.epochs=1,,x", "near"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(override, words):
    with pytest.raises(UserError, match=words):
        load(f"--params_override={override}")


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        *[(model, {}) for model in MODELS],
        ("resnet", {"name": "cosine_with_warmup"}),
        ("resnet", {"initial_lr": 0.03, "scale_by_batch_size": 0}),
        ("efficientnet", {"staircase": False, "warmup_epochs": 0}),
    ],
)
@pytest.mark.slow
def test_each_schedule_gives_gardens_rate_at_every_step(model, changes):
    batch, steps = 48, np.arange(90 * 7)
    changes = changes | {"examples_per_epoch": 7 * batch}
    params = configs.get_config(model, "imagenet").model.learning_rate.replace(**changes)
    gardens = optimizer_factory.build_learning_rate(params, batch, 90, 7)
    config = load(
        "--params_override", json.dumps({"model": {"learning_rate": changes}}), model=model
    )
    ours = make_schedule(config.model.learning_rate, Timeline(90, 7), batch)
    # At a boundary, Garden drops one step later.
    late = np.isin(steps / 7, params.boundaries or []) * (params.name == "stepwise")
    expected = tf.map_fn(tf.function(gardens), steps + late, fn_output_signature=tf.float32)
    found = tf.map_fn(tf.function(ours), steps, fn_output_signature=tf.float32)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("size", [(640, 427), (101, 150)])
def test_evaluation_gets_gardens_tensors(size):
    Image.fromarray(load_sample_image("china.jpg")).resize(size).save(jpeg := io.BytesIO(), "JPEG")
    expected = preprocessing.preprocess_for_eval(
        tf.constant(jpeg.getvalue()), mean_subtract=True, standardize=True
    )
    for model in MODELS:  # Garden's EfficientNet does the last two steps itself
        ours = in_tensorflow(load(model=model).train_dataset)
        found = ours.normalize(ours.from_bytes(tf.constant(jpeg.getvalue())))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_rescale_inputs_is_folded_into_the_mean():
    flags = [
        f"{s}_dataset.{k}=false"
        for s in ("train", "validation")
        for k in ("mean_subtract", "standardize")
    ]
    config = load(f"--params_override={','.join(flags)},model.model_params.rescale_inputs=true")
    found = in_tensorflow(config.train_dataset).normalize(tf.constant([1.0, 2.0, 3.0]))
    np.testing.assert_allclose(found, [255 - 123.68, 510 - 116.78, 765 - 103.94], rtol=1e-5)


def test_gardens_schedules_work_in_a_config_of_ours():
    Path("x.yaml").write_text(
        "model: {learning_rate: {name: cosine_with_warmup, warmup_epochs: 2}}"
    )
    schedule = classifier.load_config("x.yaml").model.learning_rate
    assert (schedule.name, schedule.initial_lr * schedule.scale_by_batch_size) == (
        "cosine",
        0.1 / 256,
    )


def test_set_and_check_mix_with_gardens_flags():
    assert load("--set=runtime.distribution_strategy=auto").runtime.num_gpus is None
    with pytest.raises(UserError, match="use --params_override"):
        load("--set=train_dataset.mean_subtract=false")
    Path("flags").write_text("--model_type=vgg\n")
    assert config_from(cli.parse(["check", "--flagfile=flags"])).model.name == "vgg16"


def test_gardens_adamw_brings_its_decay_and_clipping():
    flags = ["--model_type=resnet", "--params_override=model.optimizer.name=adamw"]
    found = config_from(cli.parse_script(flags)).model.optimizer
    assert (found.weight_decay, found.decay_all_weights, found.global_clipnorm) == (0.01, True, 1)
