import dataclasses
import functools
import json
import os
import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import support
from classifier import ExperimentConfig, load_config
from classifier.config import changes
from classifier.config.files import reading, yaml_text
from classifier.errors import UserError
from classifier.runtime.console import show_logs
from support import ROOT

REFERENCE = runpy.run_path(str(ROOT / "docs/generate.py"))
SCHEMA = jsonschema.Draft202012Validator(REFERENCE["json_schema"]())
CLEAN = """\
model_dir: café
runtime:
  distribution_strategy: off
train_dataset:
  data_dir: 007
  image_size: None
model:
  optimizer: {name: adamw, weight_decay: 1e-4, lookahead: no}
train:
  epochs: 1e1
"""


def load(text, *overrides):
    Path("x.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("x.yaml", overrides)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "  \n").encode(),
        CLEAN.replace("  ", "\xa0\xa0").encode(),
        f"---\n{CLEAN}evaluation:\n  # steps: 3\n".encode(),
    ],
)
def test_a_file_means_what_its_author_meant_however_it_was_saved(saved):
    config = load(saved)
    assert config.model_dir == "café"
    assert config.runtime.distribution_strategy == "off"
    assert (config.train_dataset.data_dir, config.train_dataset.image_size) == ("007", None)
    assert (config.model.optimizer.weight_decay, config.model.optimizer.lookahead) == (
        0.0001,
        False,
    )
    assert config.train.epochs == 10


def test_a_tilde_is_the_home_folder():
    assert load("model_dir: ~/a").model_dir == os.path.expanduser("~/a")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n  epocs: 3", "x.yaml:2: train.epocs: unknown key. Did you mean epochs?"),
        ("seed: 1\nbatch_size: 3", "x.yaml:2: batch_size: .* belongs at train_dataset.batch_size"),
        ("train:\n  epochs: 1\n  epochs: 2", "x.yaml:3: train.epochs: is already set on line 2"),
        ("train:\n  epochs: many", "x.yaml:2: train.epochs: should be a whole number"),
        ("train:\n  epochs: true", "x.yaml:2: train.epochs: should be a whole number"),
        ("train:\n  epochs: 0", "x.yaml:2: train.epochs: should be greater than or equal to 1"),
        ("seed:", "x.yaml:1: seed: has no value"),
        ("train: 5", "x.yaml:1: train: is a section"),
        ("train:\n\tepochs: 1", "x.yaml:2: .*tab"),
        ("- a", "x.yaml:1: should hold `key: value` lines"),
        ('model_dir: "C:\\Users"', "x.yaml:1: .*single quotes"),
        ("seed: !!python/name:os.getpid x", "x.yaml:1: seed: remove the tag"),
        ("model: {name: resnet5}", "x.yaml:1: model.name: .* Did you mean resnet50?"),
        ("model: {model_params: {dropuot: 1}}", "model.model_params.dropuot: .* mean dropout?"),
        ("model: {learning_rate: {initial_lr: nan}}", "initial_lr: should be a finite number"),
        ("runtime: {precision: bfloat}", "runtime.precision: .* Did you mean bfloat16?"),
        ("model: {optimizer: {name: adam, nesterov: true}}", "nesterov: adam has no such option"),
        ("model: {optimizer: {lookahead_steps: 3}}", "lookahead_steps: has no effect"),
        ("model: {learning_rate: {name: stepped, boundaries: [1]}}", "x.yaml:1: .*list 2 values"),
        ("train_dataset: {builder: digits, data_dir: a}", "data_dir: .* reads no files"),
        ("evaluation: {every_steps: 2, epochs_between_evals: 2}", "every_steps: contradicts"),
        ("train_dataset: {builder: folder, label_key: y}", "only the records or tfds builder"),
        ("model: {loss: {class_weights: {a: -1}}}", "class_weights: should be greater"),
        ("train: {freeze_lr: true}", "freeze_lr: needs train.init_checkpoint"),
        ("runtime: {distribution_strategy: off, num_cpu_devices: 2}", "devices: contradicts"),
        ("runtime: {tpu: local, precision: float16}", "a TPU has no float16"),
        ("runtime: {worker_hosts: 'a:1,b:1'}", "task_index: .* 0 to 1"),
        ("{model: {sync_batch_norm: true}, train: {accumulation_steps: 2}}", "steps: contradicts"),
        ("{evaluation: {skip_eval: true}, train: {early_stopping: {patience: 1}}}", "needs eval"),
        ("base: x.yaml", "x.yaml:1: base: goes in a cycle"),
        ("base: digts", "x.yaml:1: base: .* Did you mean digits?"),
        ("a: " + "[" * 50_000, "nested over 16 levels"),
        ("a: &a [*a]", "nested over 16 levels"),
        ("#" * 300_000, "over 256 KiB"),
        ("\0\1\2", "is not a text file"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)),
            "over 20,000 values",
        ),
    ],
    ids=lambda value: value[:30].replace("\0", ""),
)
def test_a_mistake_is_named_with_its_place_and_fix(text, expected):
    with pytest.raises(UserError, match=expected):
        load(text)


def test_a_mistake_in_a_base_or_an_override_names_that():
    Path("parent.yaml").write_text("\nseed: -1")
    with pytest.raises(UserError, match=r"^parent\.yaml:2: seed"):
        load("base: parent.yaml")
    with pytest.raises(UserError, match=r"^--set: train\.epochs"):
        load("train: {epochs: 1}", "train.epochs=x")
    with pytest.raises(UserError, match="KEY=VALUE"):
        load("", "train.epochs")


def test_sections_merge_and_overrides_come_last():
    Path("sub").mkdir()
    Path("sub/a.yaml").write_text("base: b.yaml\nseed: 2\ntrain:\n  # nothing here")
    Path("sub/b.yaml").write_text("seed: 1\ntrain: {epochs: 7, steps: 3}")
    config = load("base: sub/a.yaml\ntrain: {steps: 4}", "seed=3", "model_dir=a #b: c")
    assert (config.seed, config.train.epochs, config.train.steps) == (3, 7, 4)
    assert config.model_dir == "a #b: c"


def test_a_new_name_drops_the_inherited_options_and_the_same_name_keeps_them():
    text = """
    model:
      name: mlp
      model_params: {hidden_sizes: [3]}
      optimizer: {name: momentum, nesterov: true, weight_decay: 0.5}
    train_dataset: {augmenter: {flip: true}}
    """
    changed = load(
        text,
        "model.optimizer.beta_1=0.5",
        "model.optimizer.name=adam",
        "model.name=convnet",
        "train_dataset.augmenter=None",
    )
    assert (changed.model.optimizer.weight_decay, changed.model.optimizer.beta_1) == (0, 0.5)
    assert "hidden_sizes" not in changed.model.model_params
    assert changed.train_dataset.augmenter.name == "none"
    same = load(text, "model.optimizer=momentum", "train_dataset.augmenter.name=basic")
    assert same.model.optimizer.nesterov and same.train_dataset.augmenter.flip


def test_arguments_for_a_users_model_get_the_types_they_look_like():
    config = load("model: {name: 'a.b:c', model_params: {x: 1e-3, y: no, z: '5', w: [1, relu]}}")
    assert config.model.model_params == {"x": 0.001, "y": False, "z": "5", "w": [1, "relu"]}


@given(st.one_of(st.text(max_size=12), st.sampled_from(["None", "1e3", "off", "007", "~"])))
def test_a_dumped_config_loads_as_itself(text):
    config = ExperimentConfig(model={"name": "a:b", "model_params": {"x": text, "y": 1e-9}})
    values = yaml_text.parse(reading.dump_config(config).decode(), "x").value
    assert yaml_text.typed(values["model"]["model_params"]) == {"x": text, "y": 1e-9}


def test_the_default_run_directory_is_named_after_the_config_or_the_data():
    assert load("").run_path == "runs/x"
    assert load_config(None, ["train_dataset.data_dir=my/photos/"]).run_path == "runs/photos"


def test_a_config_made_in_python_is_checked_and_frozen():
    with pytest.raises(ValueError, match=r"train\.epochs: should be a number"):
        ExperimentConfig(train={"epochs": True})
    with pytest.raises(dataclasses.FrozenInstanceError):
        ExperimentConfig().seed = 1


def test_only_more_epochs_under_an_open_ended_schedule_are_the_same_experiment():
    def differences(schedule, *overrides):
        text = f"{{train: {{epochs: 2}}, model: {{learning_rate: {schedule}}}}}"
        return changes.experiment_changes(load(text), load(text, *overrides))

    free = ["runtime.precision=float16", "train.checkpoint.keep=9", "evaluation.every_steps=3"]
    assert differences("constant", "train.epochs=3", *free) == []
    assert differences("constant", "train.epochs=1") == ["train.epochs: 2 -> 1"]
    assert differences("cosine", "train.epochs=3", "seed=1") == [
        "seed: 0 -> 1",
        "train.epochs: 2 -> 3 (the schedule depends on it)",
    ]


@pytest.mark.parametrize("recipe", reading.recipe_names())
def test_each_recipe_loads_survives_a_dump_and_fits_the_schema(recipe):
    config = load_config(recipe)
    dumped = reading.dump_config(config)
    assert load(dumped) == config
    SCHEMA.validate(yaml.safe_load(dumped))
    written = yaml_text.parse((reading.RECIPES / f"{recipe}.yaml").read_text(), recipe).value
    SCHEMA.validate(yaml_text.typed(written))


@pytest.mark.parametrize(
    "wrong",
    [
        {"train": {"epocs": 1}},
        {"train": {"epochs": 0}},
        {"model": {"optimizer": {"name": "sgd", "beta_1": 0.5}}},
        {"model": {"name": "mlp", "model_params": {"stem": "small"}}},
    ],
)
def test_the_schema_refuses_what_the_loader_refuses(wrong):
    with pytest.raises(jsonschema.ValidationError):
        SCHEMA.validate(wrong)
    with pytest.raises(UserError):
        load(json.dumps(wrong))


def test_the_generated_files_are_current():
    SCHEMA.check_schema(SCHEMA.schema)
    for path, text in REFERENCE["generated_files"]().items():
        assert (ROOT / path).read_text() == text, "run python docs/generate.py"


def test_a_pruning_schedule_is_amended_by_its_keys_and_replaced_by_layers():
    assert (
        load_config("pruning", ["train.pruning.rate.final=0.5"]).train.pruning.rate.end_epoch == 2.5
    )
    by_layer = load_config("pruning", ["train.pruning={scope: layer, rate: {conv5: 0.9}}"])
    assert by_layer.train.pruning.rate == {"conv5": 0.9}


@pytest.mark.parametrize(
    ("base", "override", "key", "expected"),
    [
        ("base: finetune", "model.finetune.freeze_backbone=true", "model.finetune.layer_decay", 1),
        ("base: pruning", "train.pruning.every_epochs=2", "train.pruning.every_steps", None),
        ("base: pruning", "train.pruning.rate={conv1: 0.5}", "train.pruning.scope", "layer"),
        (
            "base: gradual_self_training",
            "evaluation.every_steps=9",
            "evaluation.epochs_between_evals",
            1,
        ),
        ("base: fashion_mnist", "train_dataset.builder=digits", "train_dataset.data_dir", None),
        (
            "train_dataset: {crop_fraction: 0.5}",
            "train_dataset.resize=whole",
            "train_dataset.crop_fraction",
            None,
        ),
    ],
)
def test_an_inherited_key_gives_way_to_a_later_one_that_contradicts_it(
    base, override, key, expected
):
    dotted, _, value = override.partition("=")
    nested = functools.reduce(
        lambda text, name: f"{{{name}: {text}}}", dotted.split(".")[::-1], value
    )
    Path("parent.yaml").write_text(base)
    for config in (load(base, override), load(f"{{base: parent.yaml, {nested[1:]}")):
        assert functools.reduce(getattr, key.split("."), config) == expected


def test_a_contradiction_that_the_later_layer_brings_is_refused():
    with pytest.raises(UserError, match="layer_decay: contradicts freeze_backbone"):
        load("model: {finetune: {freeze_backbone: true}}", "model.finetune.layer_decay=0.5")


def test_a_guessed_encoding_is_shown(capsys):
    show_logs()
    load("train_dataset: {class_names: [кошка, собака]}".encode("cp1251"))
    assert "windows-1251: 'train_dataset: {class_names: [кошка" in capsys.readouterr().err


def test_a_recall_target_replaces_the_inherited_one_that_its_class_was_in():
    targets = ["decision.recall={a|b: 0.9, c: 0.8}", "decision.recall={a: 0.7}"]
    assert support.config(*targets).decision.recall == {"c": 0.8, "a": 0.7}
