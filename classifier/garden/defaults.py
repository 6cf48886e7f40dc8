"""Holds the defaults that `--model_type` and `--dataset imagenet` add, as Model Garden keys."""

from typing import Any

from classifier.config.files.layers import Layer, keys_in
from classifier.garden.keys import DEFAULTS

_STEPWISE = {"name": "stepwise", "examples_per_epoch": 1281167, "scale_by_batch_size": 1 / 256}
_MODELS: dict[str, dict[str, Any]] = {
    "resnet": {
        "optimizer": {"name": "momentum", "decay": 0.9, "epsilon": 0.001, "momentum": 0.9},
        "learning_rate": _STEPWISE
        | {
            "initial_lr": 0.1,
            "warmup_epochs": 5,
            "boundaries": [30, 60, 80],
            "multipliers": [0.1 / 256, 0.01 / 256, 0.001 / 256, 0.0001 / 256],
        },
    },
    "vgg": {
        "optimizer": {"name": "momentum", "epsilon": 0.001, "momentum": 0.9},
        "learning_rate": _STEPWISE
        | {
            "initial_lr": 0.01,
            "boundaries": [30, 60],
            "multipliers": [0.01 / 256, 0.001 / 256, 0.0001 / 256],
        },
    },
    "efficientnet": {
        "model_params": {"overrides": {"rescale_input": True}},
        "loss": {"label_smoothing": 0.1},
        "optimizer": {"name": "rmsprop", "decay": 0.9, "epsilon": 0.001, "momentum": 0.9},
        "learning_rate": {
            "name": "exponential",
            "initial_lr": 0.008,
            "scale_by_batch_size": 1 / 128,
            "warmup_epochs": 5,
            "decay_epochs": 2.4,
            "decay_rate": 0.97,
            "staircase": True,
        },
    },
}
MODEL_TYPES = tuple(_MODELS)


def default_layer(model_type: str) -> Layer:
    """Returns Model Garden's default ImageNet config for `model_type`, before translation."""
    is_normalised = model_type != "efficientnet"  # EfficientNet normalises inside the model.
    dataset = {
        "name": "imagenet2012",
        "builder": "records",
        "batch_size": 128,
        "use_per_replica_batch_size": True,
        "cache": False,
        "mean_subtract": is_normalised,
        "standardize": is_normalised,
    }
    values = {
        "runtime": {"distribution_strategy": "mirrored", "num_gpus": 0, "precision": "float32"},
        "train_dataset": dataset | {"split": "train", "image_size": 224, "num_channels": 3},
        "validation_dataset": dataset | {"split": "validation"},
        "model": {"name": model_type, **_MODELS[model_type]},
        "train": {
            "epochs": 90 if is_normalised else 500,
            "metrics": ["accuracy", "top_5"],
            "time_history": {"log_steps": 100},
        },
    }
    return Layer(values, dict.fromkeys(keys_in(values), DEFAULTS))
