"""Tests evaluating, exporting and resuming a run that Model Garden's own script trained."""

import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_sample_image

import classifier
import datasets
import support
from classifier import cli
from classifier.cli.flags import config_from
from classifier.errors import UserError

pytestmark = pytest.mark.slow
CONFIG = """
train_dataset: {image_size: 32, num_classes: 3, num_examples: 24, batch_size: 8, cache: true}
validation_dataset: {image_size: 32, num_classes: 3, num_examples: 12, batch_size: 4}
model:
  model_params: {overrides: {num_classes: 3, depth_coefficient: 0.1}}
  loss: {label_smoothing: 0.0}
  optimizer: {name: momentum}
  learning_rate: {warmup_epochs: 0, decay_epochs: 1, decay_rate: 0.5}
train: {epochs: 2}
"""
# Garden's script takes only keys that its defaults have. A shallow network saves minutes.
SHALLOW = """
import runpy
from official.legacy.image_classification.configs import configs
params = configs.get_config("efficientnet", "imagenet")
params.model.model_params.overrides.override({"depth_coefficient": 1.0}, is_strict=False)
configs.get_config = lambda model, dataset: params
runpy.run_module("official.legacy.image_classification.classifier_trainer", run_name="__main__")
"""


@pytest.fixture(scope="session")
def garden(tmp_path_factory):
    """Trains with Model Garden's script. Returns the flags, the printed stats and the folder."""
    folder, photo = tmp_path_factory.mktemp("garden"), load_sample_image("china.jpg")
    records = []
    for index in range(36):
        top, left = 130 * (index % 3), 15 * index
        Image.fromarray(photo[top : top + 70, left : left + 90]).save(jpeg := io.BytesIO(), "JPEG")
        features = {"image/encoded": jpeg.getvalue(), "image/class/label": index % 3 + 1}
        records.append(datasets.example(**features))
    datasets.write_shards(f"{folder}/data/train", records[:24])
    datasets.write_shards(f"{folder}/data/validation", records[24:])
    (folder / "c.yaml").write_text(CONFIG)
    flags = ["--mode=train_and_eval", "--model_type=efficientnet", "--dataset=imagenet"]
    flags += [f"--data_dir={folder}/data", f"--config_file={folder}/c.yaml", "--log_steps=1"]
    script = [sys.executable, "-c", SHALLOW]
    done = subprocess.run([*script, *flags, f"--model_dir={folder}/out"], capture_output=True)
    stats = dict(
        re.findall(r"'(\w+)': ([\d.]+|\[)", done.stderr.decode().partition("Run stats")[2])
    )
    assert done.returncode == 0 and stats, done.stderr.decode()[-2000:]
    return [*flags, "--model_dir=run"], stats, folder / "out"


def config(*flags):
    return config_from(cli.parse_script(flags))


@pytest.mark.thorough
def test_gardens_directory_is_scored_as_it_was_and_continued(garden, capsys):
    flags, stats, source = garden
    before = support.snapshot(shutil.copytree(source, "run"))
    assert cli.execute(cli.parse_script([*flags, "--mode=eval"])) == 0
    scores = json.loads(capsys.readouterr().out)
    reader = tf.train.load_checkpoint("run/model.ckpt-0002")
    names = [n for n in reader.get_variable_to_shape_map() if re.search(r"/(kernel|bias)/\.ATT", n)]
    penalty = 5e-6 * sum(np.square(reader.get_tensor(name)).sum() for name in names)
    assert scores["accuracy"] == pytest.approx(float(stats["accuracy_top_1"]))
    assert scores["loss"] + penalty == pytest.approx(float(stats["eval_loss"]), abs=1e-4)

    longer = config(*flags, "--params_override=train.epochs=3")
    start = support.Weights()
    start.on_train_begin = lambda logs: vars(start).update(state=start.model.state.tensors())
    result = classifier.train_and_eval(longer, callbacks=[start])
    assert set(stats) <= set(result)
    assert [line["step"] for line in support.lines(split="train")] == [7, 8, 9]
    slots = [n for n in reader.get_variable_to_shape_map() if "/optimizer/momentum/.ATT" in n]
    theirs = {reader.get_tensor(name).tobytes() for name in slots if "SLOT" in name}
    assert theirs == {v.tobytes() for name, v in start.state.items() if name.endswith("/m")}
    after = support.snapshot("run")
    assert after["params.garden.yaml"] == before.pop("params.yaml")
    assert before.items() <= after.items()


@pytest.mark.thorough
def test_the_forks_flags_switch_the_batch_from_gardens_checkpoint(garden):
    flags, _, source = garden
    flags = [*flags, f"--init_chkpt={source}/model.ckpt-0001", "--SWITCH_TO=4", "--freeze_lr"]
    with pytest.raises(UserError, match="--SWITCH_FROM"):
        classifier.train_and_eval(config(*flags))
    classifier.train_and_eval(config(*flags, "--SWITCH_FROM=8", "--set", support.UNSAVED))
    lines = support.lines(split="train")
    assert [line["step"] for line in lines] == list(range(7, 13))
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.008 * 8 / 128 / 2] * 6)


@pytest.mark.thorough
def test_export_only_and_pretrained_take_gardens_newest_whole_checkpoint(garden, capsys):
    from classifier.planning import pretrained

    flags, _, source = garden
    shutil.copytree(source, "run")
    data = Path("run/model.ckpt-0002.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:1000])
    flags = [*flags, "--mode=export_only", "--params_override=export.destination=model"]
    assert cli.execute(cli.parse_script(flags)) == 0
    assert "model.ckpt-0002 is not used" in capsys.readouterr().err
    found = pretrained.fetch(f"{source}/model.ckpt-0001")
    adopted = pretrained.adopt(support.config("model={name: null, pretrained: x}"), found.origin)
    assert (adopted.model.name, adopted.train_dataset.resize) == ("efficientnet", "model_garden")
    exported = tf.saved_model.load("model").weights["logits/kernel"]
    np.testing.assert_array_equal(exported, found.weights["logits/kernel"])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "optimizer", "size"), [("resnet", "adamw", 224), ("efficientnet", "rmsprop", 64)]
)
def test_a_step_agrees_with_gardens(model, optimizer, size):
    differences = runpy.run_path(str(support.ROOT / "benchmarks/garden_parity.py"))["differences"]
    found = differences(model, optimizer, size)
    assert found.pop("moved") > 20 * found["weights"] and max(found.values()) < 1e-4
