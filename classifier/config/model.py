"""Declares the `model` section."""

import importlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from classifier.config import values as v
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES, Optimizer, Schedule
from classifier.config.section import (
    ConfigError,
    Section,
    option,
    subsection,
    unknown_value_message,
)
from classifier.config.user_code import name_of_function

# This maps each built-in model to its module in `models/families`, which is imported on first use.
FAMILIES = {
    "convnet": "convnet",
    "mlp": "mlp",
    "strided_convnet": "strided_convnet",
    **dict.fromkeys(("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"), "resnet"),
    "efficientnet": "efficientnet",
    "vgg16": "vgg",
    "vit": "vit",
    "siglip": "siglip",
    "convnext": "convnext",
    **dict.fromkeys(("mobilenetv3_small", "mobilenetv3_large", "timm_efficientnet"), "mobile"),
}
DEFAULT_MODEL = "convnet"
HeadName = Literal["linear", "multi_block", "attentive"]
HEADS: tuple[HeadName, ...] = get_args(HeadName)


def find_family(name: str) -> Any:
    """Returns the `Family` of a built-in model. The config uses only its `options` section."""
    return importlib.import_module(f"classifier.models.families.{FAMILIES[name]}").FAMILY


def describe_heads(names: Sequence[str]) -> str:
    """Returns a phrase such as "an attentive head"."""
    *others, last = names
    if others:
        return f"a mean of the {', '.join(others)} and {last} heads"
    return f"{'an' if last == 'attentive' else 'a'} {last} head"


class Loss(Section):
    """Adjusts the training loss, which is the task's loss plus any losses that the model adds."""

    label_smoothing: v.Fraction = option(
        0.0,
        "Label smoothing: the fraction of each training label's probability that is spread "
        "evenly over all classes.",
    )
    class_weights: Literal["balanced"] | dict[str, v.NonNegative] | None = option(
        None,
        "The weight of each class in the training loss, by class name. Classes that are not "
        "listed get 1. `balanced` gives each class the weight examples / (classes x examples of "
        "that class). For `multilabel`, a tag's weight applies to the images that have the tag, "
        "and `balanced` uses (images without the tag) / (images with the tag).",
    )


class Finetune(Section):
    """Chooses which weights are trained, and their relative learning rates."""

    freeze_backbone: bool = option(
        False,
        "Freeze the backbone, and train only the last layer. Without augmentation, the features "
        "are then computed only once.",
    )
    train_blocks: v.Count | None = option(
        None,
        "Train only this many blocks at the end of the backbone, and the last layer. Default: "
        "train all blocks.",
    )
    fit_head: bool = option(
        False,
        "Initialize `model.head` by fitting it to the features of `pretrained`, or of your own "
        "model. A linear model's regularization strength is chosen by cross-validation.",
    )
    freeze_epochs: v.Index = option(
        0, "Train only the last layer for this many epochs, and then unfreeze the backbone."
    )
    freeze_batch_norm: bool = option(
        False, "Freeze the statistics and the weights of the batch norm layers."
    )
    layer_decay: v.Share = option(
        1.0,
        "Layer-wise learning-rate decay: each block's learning rate is this fraction of the rate "
        "of the next block towards the output. 1 turns the decay off.",
    )

    def check(self) -> None:
        for key, default in (("train_blocks", "null"), ("freeze_epochs", 0), ("layer_decay", 1)):
            if self.freeze_backbone and self.states(key):
                raise ConfigError(
                    key, f"contradicts freeze_backbone. Set it to {default}.", "freeze_backbone"
                )


class Distill(Section):
    """Configures knowledge distillation from a teacher model (Hinton et al. 2015)."""

    teacher: v.Path | None = option(
        None,
        "The run directory of the teacher, which must have the same task and classes. The "
        "teacher also labels `unlabelled_dataset`. null turns distillation off.",
    )
    weight: v.Share = option(
        0.9,
        "The weight of the distillation loss. The loss on the true labels gets 1 minus this "
        "weight.",
    )
    temperature: v.Positive = option(
        2.0, "The temperature that softens the probabilities of both the teacher and the student."
    )

    def check(self) -> None:
        for key in ("weight", "temperature"):
            if self.states(key) and not self.teacher:
                raise ConfigError(
                    key,
                    "has no effect without a teacher. Set teacher, or remove the key.",
                    "teacher",
                )


class ModelSection(Section):
    """Chooses the model, and how it is optimised."""

    name: Annotated[str | None, BeforeValidator(name_of_function)] = option(
        None,
        "The architecture: "
        + ", ".join(f"`{name}`" for name in FAMILIES)
        + ", or your own model as `package.module:function`. In Python, this may be the function "
        "itself. Default: the architecture of "
        f"`pretrained`, or else `{DEFAULT_MODEL}`.",
    )
    model_params: dict[str, Any] | None = option(
        None,
        "The options of the chosen architecture, or the keyword arguments for your own model "
        "function.",
    )
    pretrained: v.Path | None = option(
        None,
        "The pretrained weights to start from: a Hugging Face model name (`owner/model`, "
        "optionally with `@revision`), a local folder with such a model, a run directory or a "
        "checkpoint. The weights may have a different last layer.",
    )
    head: Annotated[tuple[HeadName, ...], v.Listed] = option(
        ("linear",),
        "What turns the backbone's outputs into logits. `linear` reads the pooled features, "
        "`multi_block` reads statistics of four blocks' tokens, and `attentive` learns which "
        "patches to look at. A list gives the mean of those heads. See "
        "[finetuning.md](finetuning.md#heads).",
    )
    sync_batch_norm: bool = option(
        False,
        "Compute batch norm statistics over the global batch, so that the result does not depend "
        "on the number of replicas.",
    )
    average_flips: bool = option(
        False,
        "Test-time augmentation: average the logits of each image and of its horizontal flip in "
        "evaluation, prediction and exports. Inference then takes twice as long. It suits a "
        "model that is trained with `flip`, and cannot change once a run has started.",
    )
    finetune: Finetune = subsection(Finetune)
    distill: Distill = subsection(Distill)
    loss: Loss = subsection(Loss)
    optimizer: Optimizer = subsection(OPTIMIZERS, "The optimizer.")
    learning_rate: Schedule = subsection(SCHEDULES, "The learning-rate schedule.")

    @property
    def import_path(self) -> str | None:
        """Returns `name` if it refers to a user's own model function, and None otherwise."""
        return self.name if self.name and v.is_import_path(self.name) else None

    def with_default_params(self) -> "ModelSection":
        """Returns a copy with every default in `model_params`, even if `pretrained` is set."""
        if not self.name or self.import_path:
            return self
        options = find_family(self.name).options.parse(self.model_params)
        return self.replace(model_params=options.to_dict())

    def check(self) -> None:
        params = self.model_params or {}
        if not self.head:
            raise ConfigError("head", f"is empty. List some of {', '.join(HEADS)}.")
        object.__setattr__(self, "head", tuple(name for name in HEADS if name in self.head))
        if self.import_path and self.states("head"):
            raise ConfigError(
                "head",
                "needs a built-in model, since your own has its own head. Remove it.",
                "name",
            )
        if self.finetune.fit_head and not (self.pretrained or self.import_path):
            raise ConfigError(
                "finetune.fit_head",
                "needs model.pretrained, or your own model. Set that key, or remove this one.",
                "pretrained",
            )
        if self.name is None and not self.pretrained:
            object.__setattr__(self, "name", DEFAULT_MODEL)
        if self.name and self.name in FAMILIES:
            try:
                parsed = find_family(self.name).options.parse(params).to_dict()
            except ConfigError as error:
                raise error.under("model_params") from None
            if self.pretrained:
                # Options that the user left unset are filled in later from the pretrained model.
                parsed = {key: value for key, value in parsed.items() if key in params}
            params = parsed
        elif self.name and not v.is_import_path(self.name):
            known = [*FAMILIES, "package.module:function"]
            raise ConfigError("name", unknown_value_message(self.name, known))
        object.__setattr__(self, "model_params", params)
