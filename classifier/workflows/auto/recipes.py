"""The backbones of `auto`, all under the Apache 2.0 licence, and each kind of stage's keys."""

import dataclasses
import math
from typing import Any, NamedTuple

from classifier.config.files.layers import set_key
from classifier.config.tasks import TASKS
from classifier.tasks.base import Task
from classifier.workflows.auto.evidence import Harmless


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """Holds pretrained weights' name, and what is known of their cost without fetching them."""

    name: str
    stand_in: dict[str, Any]  # the `model` section that is timed
    times: float = 1  # the real one's cost, over the stand-in's
    multiple: int = 32  # of an image's sides
    rate: float = 2e-3  # for fine-tuning
    blocks: int | None = None  # if they all cost alike
    start_seconds: float = 16  # of a run, whatever the data
    export_seconds: float = 20
    timed_side: int = 168
    megabytes: float = math.inf  # of its int8 export, with the bank of familiar images
    width: int = 0  # of its features

    def size(self, outputs: int) -> float:
        """With a head, in megabytes."""
        return self.megabytes + outputs * (self.width + 100) / 1e6


def _dinov2(**size: int) -> dict[str, Any]:
    return {"name": "vit", "model_params": {"patch_size": 14, "layer_scale": True, **size}}


SMALL = Backbone(
    "facebook/dinov2-small",
    _dinov2(depth=2),
    times=5.7,
    multiple=14,
    rate=1.5e-4,
    blocks=12,
    start_seconds=20,
    export_seconds=20,
    megabytes=24.5,
    width=768,
)
BASE = Backbone(
    "facebook/dinov2-base",
    _dinov2(depth=1, width=768, heads=12),
    times=11,
    multiple=14,
    rate=5e-5,
    blocks=12,
    start_seconds=32,
    export_seconds=34,
    megabytes=91,
    width=1536,
)
MOBILE = Backbone(
    "timm/mobilenetv3_large_100.ra_in1k",
    {"name": "mobilenetv3_large"},
    timed_side=224,
    start_seconds=11,
    export_seconds=12,
    rate=1e-3,
    megabytes=4.75,
    width=1280,
)
MOBILE_SMALL = dataclasses.replace(
    MOBILE,
    name="timm/mobilenetv3_small_100.lamb_in1k",
    stand_in={"name": "mobilenetv3_small"},
    megabytes=2.15,
    width=1024,
)
RESNET = Backbone(
    "timm/resnet18.a1_in1k",
    {"name": "resnet18"},
    start_seconds=14,
    export_seconds=12,
    megabytes=12.1,
    width=512,
)


class Rung(NamedTuple):
    """Is a backbone at one size of image."""

    backbone: Backbone
    side: int
    train_blocks: int | None = None


# The strongest first.
HEADS = [
    *(Rung(BASE, side) for side in (224, 168)),
    *(Rung(SMALL, side) for side in (224, 196, 168, 140)),
    Rung(MOBILE, 224),
    Rung(SMALL, 112),  # which is slower than that, and so only ever a teacher
    *(Rung(MOBILE, side) for side in (160, 128)),
]
FINETUNES = [
    Rung(BASE, 224),
    *(Rung(SMALL, side) for side in (224, 168, 140, 112)),
    Rung(SMALL, 112, 4),
    *(Rung(RESNET, side) for side in (160, 128, 96)),
]
STUDENTS = [Rung(backbone, side) for backbone in (MOBILE, MOBILE_SMALL) for side in (224, 160, 128)]

# A crop may cut off a tag, or change a size.
_IN_PLACE: dict[str, Any] = {"crop": 1, "rotate": 0, "shift": 0}


def merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested ones."""
    values: dict[str, Any] = {}
    for key, value in (pair for layer in layers for pair in layer.items()):
        set_key(values, tuple(key.split(".")), value)
    return values


def head() -> dict[str, Any]:
    """The fitted head is the model: the run's one step changes nothing."""
    return {
        "train_dataset.augmenter": "none",
        "model.finetune": {"fit_head": True, "freeze_backbone": True},
        "model.optimizer": "sgd",
        "model.learning_rate": {"name": "constant", "initial_lr": 0},
        "train": {"epochs": 1, "steps": 1},
    }


def finetune(rung: Rung, examples: int, harmless: Harmless, task: Task) -> dict[str, Any]:
    augmenter = (
        {"crop": 0.4, "shift": 0.05, "rotate": 15}
        if task.objective.survives_reframing
        else _IN_PLACE
    )
    augmenter = {
        "name": "basic",
        **augmenter,
        "flip": harmless.flips,
        "color_jitter": 0.4 * harmless.light,
    }
    return {
        "train_dataset": {"batch_size": 16 if examples < 2000 else 32, "augmenter": augmenter},
        "model.finetune": {
            "fit_head": True,
            "layer_decay": 0.85,
            "train_blocks": rung.train_blocks,
        },
        "model.optimizer": {"name": "adamw", "global_clipnorm": 1.0},
        "model.learning_rate": {"name": "cosine", "initial_lr": rung.backbone.rate},
    }


def student(trains_blocks: bool) -> dict[str, Any]:
    """Without augmentation, the teacher's outputs follow from the features that are cached."""
    some = {"train_blocks": 4, "freeze_batch_norm": True}
    return {
        "train_dataset": {"batch_size": 32, "augmenter": "none"},
        "model.finetune": {"fit_head": True}
        | (some if trains_blocks else {"freeze_backbone": True}),
        "model.optimizer": {"name": "adamw", "global_clipnorm": 1.0},
        "model.learning_rate": {"name": "cosine", "initial_lr": 5e-4},
    }


def scratch(side: float, examples: int, flips: bool, is_ours: bool, task: Task) -> dict[str, Any]:
    """`is_ours` unless the user has named the model."""
    is_tiny = side <= 32
    moves = {"crop": 1, "rotate": 0, "shift": 0.07, "erase": 0.5} if is_tiny else {}
    moves = moves if task.objective.survives_reframing else _IN_PLACE
    smooths = "model.loss.label_smoothing" not in TASKS[task.name].refused
    wide = {"model.model_params": {"filters": [32, 64, 96, 96, 128, 128], "dropout": 0}}
    return {
        "train_dataset.batch_size": 128 if examples >= 2000 else 32,
        "train_dataset.augmenter": {"name": "basic", "flip": flips, **moves},
        "model": {"average_flips": flips, "loss": {"label_smoothing": 0.1 * smooths}},
        "model.optimizer": {"name": "muon", "weight_decay": 0.05},
        "model.learning_rate": {"name": "linear", "initial_lr": 0.01 if is_ours else 0.005},
    } | (wide if is_tiny and is_ours else {})


def lasting(epochs: int) -> dict[str, Any]:
    """The rate falls until the end, so that is the one moment worth an evaluation."""
    return {
        "train.epochs": epochs,
        "model.learning_rate.warmup_epochs": epochs / 10,
        "evaluation.epochs_between_evals": epochs,
    }
