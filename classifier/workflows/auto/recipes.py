"""Builds the config keys for each method of training."""

from typing import Any

from classifier.config.files.layers import set_key
from classifier.config.tasks import TASKS
from classifier.tasks.base import Task
from classifier.workflows.auto.views import SafeAugmentations

# Some tasks cannot be reframed: a crop may cut off a tagged object, or change a measured size.
_NO_REFRAMING: dict[str, Any] = {"crop": 1, "rotate": 0, "shift": 0}
_FEW_IMAGES = 500  # With fewer, fine-tuning makes many epochs, and needs stronger augmentation.


def merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merges dicts with dotted keys, in order, into one nested dict."""
    values: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            set_key(values, tuple(key.split(".")), value)
    return values


def head() -> dict[str, Any]:
    """Returns the keys that fit a head on a frozen backbone.

    The head is fitted before training starts. The run's single step has a learning rate of 0.
    """
    return {
        "train_dataset.augmenter": "none",
        "model.finetune": {"fit_head": True, "freeze_backbone": True},
        "model.optimizer": "sgd",
        "model.learning_rate": {"name": "constant", "initial_lr": 0},
        "train": {"epochs": 1, "steps": 1},
    }


def finetune(
    learning_rate: float,
    train_blocks: int | None,
    train_count: int,
    safe: SafeAugmentations,
    task: Task,
) -> dict[str, Any]:
    """Returns the keys that fine-tune a backbone on `train_count` images, from a fitted head."""
    if train_count < _FEW_IMAGES:
        reframing, color_jitter = {"crop": 0.4, "shift": 0.05, "rotate": 15}, 0.4
    else:
        reframing, color_jitter = {"crop": 0.7, "shift": 0.03, "rotate": 10}, 0.2
    augmenter = {
        "name": "basic",
        **(reframing if safe.reframing else _NO_REFRAMING),
        "flip": safe.flips,
        "color_jitter": color_jitter if safe.color_jitter else 0.0,
    }
    return {
        "train_dataset": {"batch_size": 16 if train_count < 4000 else 32, "augmenter": augmenter},
        "model.finetune": {"fit_head": True, "layer_decay": 0.85, "train_blocks": train_blocks},
        "model.loss.label_smoothing": _label_smoothing(task, 0.05),
        "model.optimizer": {"name": "adamw", "global_clipnorm": 1.0},
        "model.learning_rate": {"name": "cosine", "initial_lr": learning_rate},
    }


def partial_student(train_blocks: int) -> dict[str, Any]:
    """Returns the keys that train a student's head, and that many of its last blocks.

    There is no augmentation, so the teacher's outputs can be computed from its cached features.
    """
    last_blocks = {"train_blocks": train_blocks, "freeze_batch_norm": True}
    trained_layers = last_blocks if train_blocks else {"freeze_backbone": True}
    return {
        "train_dataset": {"batch_size": 32, "augmenter": "none"},
        "model.finetune": {"fit_head": True, **trained_layers},
        "model.optimizer": {"name": "adamw", "global_clipnorm": 1.0},
        "model.learning_rate": {"name": "cosine", "initial_lr": 5e-4},
    }


def scratch(
    image_side: float, train_count: int, safe: SafeAugmentations, is_default_model: bool, task: Task
) -> dict[str, Any]:
    """Returns the keys that train a network from scratch.

    `is_default_model` is False if the user has set `model.name`.
    """
    is_thumbnail = image_side <= 32
    if not safe.reframing:
        reframing = _NO_REFRAMING
    elif is_thumbnail:
        reframing = {"crop": 1, "rotate": 0, "shift": 0.07, "erase": 0.5}
    else:
        reframing = {}
    learning_rate = 0.01 if is_default_model else 0.005
    keys: dict[str, Any] = {
        "train_dataset.batch_size": 128 if train_count >= 2000 else 32,
        "train_dataset.augmenter": {"name": "basic", "flip": safe.flips, **reframing},
        "model.average_flips": safe.flips,
        "model.loss.label_smoothing": _label_smoothing(task, 0.1),
        "model.optimizer": {"name": "muon", "weight_decay": 0.05},
        "model.learning_rate": {"name": "linear", "initial_lr": learning_rate},
    }
    if is_thumbnail and is_default_model:
        keys["model.model_params"] = {"filters": [32, 64, 96, 96, 128, 128], "dropout": 0}
    return keys


def schedule(epochs: int, steps_per_epoch: int | None) -> dict[str, Any]:
    """Returns the keys that set a run's length and warmup.

    The model is scored half-way, so that a hopeless run can be dropped, and at the end.
    """
    return {
        "train.epochs": epochs,
        "train.checkpoint.every_minutes": 1,
        "train.steps": steps_per_epoch,
        "model.learning_rate.warmup_epochs": epochs / 10,
        "evaluation.epochs_between_evals": -(-epochs // 2),
    }


def _label_smoothing(task: Task, amount: float) -> float:
    return 0.0 if "model.loss.label_smoothing" in TASKS[task.name].refused else amount
