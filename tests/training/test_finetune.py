import numpy as np
import pytest

import classifier
import support
from classifier.evaluation.evaluator import Evaluator

DEEP = (
    "model.model_params={hidden_sizes: [8, 6], batch_norm: true}",
    "train.checkpoint={at_steps: [1, 6, 7], keep: 1}",
)


def first_and_saved(*overrides):
    watched = support.Weights()
    support.train(*DEEP, *overrides, callbacks=[watched])
    names = [f"model/{weight.name[:-2]}" for weight in watched.model.weights]
    return dict(zip(names, watched.first, strict=True))


def changed_layers(first, step):
    saved = support.tensors(step=step)
    return {name.split("/")[1] for name in first if (first[name] != saved[name]).any()}


def test_the_backbone_thaws_after_its_epochs_and_adam_starts_afresh_for_it():
    first = first_and_saved("model.finetune.freeze_epochs=1", "model.optimizer=adam")
    assert changed_layers(first, 6) == {"logits"}
    assert changed_layers(first, 7) == {"logits", "dense1", "dense2", "bn1", "bn2"}
    moved = np.abs(support.tensors(step=7)["model/dense1/kernel"] - first["model/dense1/kernel"])
    assert np.median(moved) == pytest.approx(0.05, rel=0.01)  # Adam's first update is the rate


def test_each_block_down_gets_its_share_of_the_rate_and_frozen_batch_norm_none():
    options = "model.finetune={layer_decay: 0.5, freeze_batch_norm: true}"
    first, saved = first_and_saved(options, "model.optimizer=adam"), support.tensors(step=1)
    layers = ("logits", "dense2", "dense1")
    moved = [np.abs(saved[f"model/{n}/kernel"] - first[f"model/{n}/kernel"]).max() for n in layers]
    assert moved == pytest.approx([0.05, 0.025, 0.0125], rel=0.01)
    assert changed_layers(first, 12) == set(layers)


def test_only_the_last_blocks_are_trained():
    first = first_and_saved("model.finetune.train_blocks=1")
    assert changed_layers(first, 12) == {"logits", "dense2", "bn2"}


@pytest.mark.slow
def test_a_run_from_an_earlier_one_keeps_the_rows_of_the_classes_that_they_share():
    support.write_photos("photos", ("green", "red"), 4)
    support.train(*support.PHOTOS, "model_dir=first", "train.epochs=1")
    support.write_photos("photos", ["blue"], 4)
    watched = support.Weights()
    support.train(*support.PHOTOS, "model.pretrained=first", "train.epochs=1", callbacks=[watched])
    earlier = support.tensors("first")
    for name, found in zip(("kernel", "bias"), watched.first[-2:], strict=True):
        np.testing.assert_array_equal(found[..., 1:], earlier[f"model/logits/{name}"])
        assert not found[..., 0].any()


@pytest.mark.slow
def test_features_that_are_computed_once_train_the_same_head(monkeypatch, capsys):
    frozen = ("model.finetune.freeze_backbone=true", "model.model_params.dropout=0")
    first = first_and_saved(*frozen)
    assert "features once" in capsys.readouterr().err and changed_layers(first, 12) == {"logits"}
    assert classifier.evaluate("run", "latest")["loss"] == pytest.approx(
        support.summary()["validation"]["loss"], rel=1e-5
    )
    monkeypatch.setattr(Evaluator, "can_cache_features", lambda self: False)
    support.train(*DEEP, *frozen, "model_dir=images")
    for name, value in support.tensors("images").items():
        np.testing.assert_allclose(support.tensors()[name], value, atol=1e-5)


@pytest.mark.thorough(usual_cases=["thawing"])
@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["model.finetune={freeze_epochs: 1, layer_decay: 0.8}", "train.steps_per_loop=4"],
        [
            "model.finetune.freeze_backbone=true",
            "train_dataset.augmenter=none",
            "runtime.num_cpu_devices=2",
        ],
    ],
    ids=["thawing", "features on two replicas"],
)
def test_finetuning_resumes_bit_for_bit(overrides):
    overrides = (*support.EVERYTHING, *overrides)
    support.train(*overrides, "model_dir=unbroken")
    for executions in (1, 1, 2):
        support.train_until(executions, *overrides)
    support.train(*overrides)
    assert support.outcome() == support.outcome("unbroken")
