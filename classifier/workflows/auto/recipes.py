"""Lists the backbones of `auto`, and builds the config keys for each kind of stage.

All of the backbones are under the Apache 2.0 licence.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from classifier.config.files.layers import set_key
from classifier.config.tasks import TASKS
from classifier.tasks.base import Task
from classifier.workflows.auto.evidence import SafeAugmentations


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """Names pretrained weights, and holds what is known about them before they are downloaded."""

    name: str
    timed_model: dict[str, Any]  # the `model` section that is timed, which may be shallower
    cost_ratio: float = 1  # the real model's cost divided by the timed model's
    side_multiple: int = 32  # An image's height and width are multiples of this.
    learning_rate: float = 2e-3  # for fine-tuning
    blocks: int | None = None  # the number of blocks, if they all cost the same
    startup_seconds: float = 16  # the cost of a run that does not depend on the data
    export_seconds: float = 20
    timed_side: int = 168  # the image size at which the model is timed
    megabytes: float = math.inf  # the int8 export's size, with the bank for `decision.unfamiliar`
    feature_width: int = 0
    # A head on strong features can teach a smaller model, and is hard for a ResNet to beat.
    has_strong_features: bool = False

    def export_megabytes(self, outputs: int) -> float:
        """Estimates the size of the int8 export, including a head with that many outputs."""
        return self.megabytes + outputs * (self.feature_width + 100) / 1e6


def _dinov2(**size: int) -> dict[str, Any]:
    return {"name": "vit", "model_params": {"patch_size": 14, "layer_scale": True, **size}}


DINOV2_SMALL = Backbone(
    "facebook/dinov2-small",
    _dinov2(depth=2),
    cost_ratio=5.7,
    side_multiple=14,
    learning_rate=1.5e-4,
    blocks=12,
    startup_seconds=20,
    export_seconds=20,
    megabytes=24.5,
    feature_width=768,
    has_strong_features=True,
)
DINOV2_BASE = Backbone(
    "facebook/dinov2-base",
    _dinov2(depth=1, width=768, heads=12),
    cost_ratio=11,
    side_multiple=14,
    learning_rate=5e-5,
    blocks=12,
    startup_seconds=32,
    export_seconds=34,
    megabytes=91,
    feature_width=1536,
    has_strong_features=True,
)
MOBILENET_LARGE = Backbone(
    "timm/mobilenetv3_large_100.ra_in1k",
    {"name": "mobilenetv3_large"},
    timed_side=224,
    startup_seconds=11,
    export_seconds=12,
    learning_rate=1e-3,
    megabytes=4.75,
    feature_width=1280,
)
MOBILENET_SMALL = dataclasses.replace(
    MOBILENET_LARGE,
    name="timm/mobilenetv3_small_100.lamb_in1k",
    timed_model={"name": "mobilenetv3_small"},
    megabytes=2.15,
    feature_width=1024,
)
RESNET = Backbone(
    "timm/resnet18.a1_in1k",
    {"name": "resnet18"},
    startup_seconds=14,
    export_seconds=12,
    megabytes=12.1,
    feature_width=512,
)
BACKBONES = {
    backbone.name: backbone
    for backbone in (DINOV2_SMALL, DINOV2_BASE, MOBILENET_LARGE, MOBILENET_SMALL, RESNET)
}


class Candidate(NamedTuple):
    """Describes a model that `auto` could train: a backbone at one image size."""

    backbone: Backbone
    side: int  # The resized images have the area of a square with this side.
    train_blocks: int | None = None  # how many of the last blocks are trained; None means all


# Each list has the strongest candidate first.
HEADS = [
    *(Candidate(DINOV2_BASE, side) for side in (224, 168)),
    *(Candidate(DINOV2_SMALL, side) for side in (224, 196, 168, 140)),
    Candidate(MOBILENET_LARGE, 224),
    # This one is slower than the MobileNet above, so it is only ever chosen as a teacher.
    Candidate(DINOV2_SMALL, 112),
    *(Candidate(MOBILENET_LARGE, side) for side in (160, 128)),
]
FINETUNES = [
    Candidate(DINOV2_BASE, 224),
    *(Candidate(DINOV2_SMALL, side) for side in (224, 168, 140, 112)),
    Candidate(DINOV2_SMALL, 112, train_blocks=4),
    *(Candidate(RESNET, side) for side in (160, 128, 96)),
]
STUDENTS = [
    Candidate(backbone, side)
    for backbone in (MOBILENET_LARGE, MOBILENET_SMALL)
    for side in (224, 160, 128)
]

# Some tasks cannot be reframed: a crop may cut off a tagged object, or change a measured size.
_NO_REFRAMING: dict[str, Any] = {"crop": 1, "rotate": 0, "shift": 0}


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
    candidate: Candidate, train_count: int, augmentations: SafeAugmentations, task: Task
) -> dict[str, Any]:
    """Returns the keys that fine-tune the candidate on `train_count` images."""
    reframing = {"crop": 0.4, "shift": 0.05, "rotate": 15}
    augmenter = {
        "name": "basic",
        **(reframing if task.objective.labels_survive_cropping else _NO_REFRAMING),
        "flip": augmentations.flips,
        "color_jitter": 0.4 if augmentations.color_jitter else 0.0,
    }
    return {
        "train_dataset": {"batch_size": 16 if train_count < 2000 else 32, "augmenter": augmenter},
        "model.finetune": {
            "fit_head": True,
            "layer_decay": 0.85,
            "train_blocks": candidate.train_blocks,
        },
        "model.optimizer": {"name": "adamw", "global_clipnorm": 1.0},
        "model.learning_rate": {"name": "cosine", "initial_lr": candidate.backbone.learning_rate},
    }


def student(trains_blocks: bool) -> dict[str, Any]:
    """Returns the keys that train a student's head and, with `trains_blocks`, its last blocks.

    There is no augmentation, so the teacher's outputs can be computed from its cached features.
    """
    last_blocks = {"train_blocks": 4, "freeze_batch_norm": True}
    trained_layers = last_blocks if trains_blocks else {"freeze_backbone": True}
    return {
        "train_dataset": {"batch_size": 32, "augmenter": "none"},
        "model.finetune": {"fit_head": True, **trained_layers},
        "model.optimizer": {"name": "adamw", "global_clipnorm": 1.0},
        "model.learning_rate": {"name": "cosine", "initial_lr": 5e-4},
    }


def scratch(
    image_side: float, train_count: int, flips: bool, is_default_model: bool, task: Task
) -> dict[str, Any]:
    """Returns the keys that train a network from scratch.

    `is_default_model` is False if the user has set `model.name`.
    """
    is_thumbnail = image_side <= 32
    if not task.objective.labels_survive_cropping:
        reframing = _NO_REFRAMING
    elif is_thumbnail:
        reframing = {"crop": 1, "rotate": 0, "shift": 0.07, "erase": 0.5}
    else:
        reframing = {}
    can_smooth = "model.loss.label_smoothing" not in TASKS[task.name].refused
    learning_rate = 0.01 if is_default_model else 0.005
    keys: dict[str, Any] = {
        "train_dataset.batch_size": 128 if train_count >= 2000 else 32,
        "train_dataset.augmenter": {"name": "basic", "flip": flips, **reframing},
        "model": {"average_flips": flips, "loss": {"label_smoothing": 0.1 if can_smooth else 0.0}},
        "model.optimizer": {"name": "muon", "weight_decay": 0.05},
        "model.learning_rate": {"name": "linear", "initial_lr": learning_rate},
    }
    if is_thumbnail and is_default_model:
        keys["model.model_params"] = {"filters": [32, 64, 96, 96, 128, 128], "dropout": 0}
    return keys


def schedule(epochs: int) -> dict[str, Any]:
    """Returns the keys that set a stage's length and warmup.

    The learning rate decays until the last step, so only the final model is worth evaluating.
    """
    return {
        "train.epochs": epochs,
        "model.learning_rate.warmup_epochs": epochs / 10,
        "evaluation.epochs_between_evals": epochs,
    }
