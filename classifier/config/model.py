"""The `model` section."""

import importlib
from typing import Any, Literal

from classifier.config import values as v
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES, Optimizer, Schedule
from classifier.config.section import ConfigError, Section, not_one_of, option, subsection

# Each built-in model's module in `models/families`, which is imported when it is first needed.
FAMILIES = {
    "convnet": "convnet",
    "mlp": "mlp",
    "strided_convnet": "strided_convnet",
    **dict.fromkeys(("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"), "resnet"),
    "efficientnet": "efficientnet",
    "vgg16": "vgg",
    "vit": "vit",
    "convnext": "convnext",
    **dict.fromkeys(("mobilenetv3_small", "mobilenetv3_large", "timm_efficientnet"), "mobile"),
}
USUAL_MODEL = "convnet"


def find_family(name: str) -> Any:
    """The `Family` of a built-in model. Of it, the config knows only the section `options`."""
    return importlib.import_module(f"classifier.models.families.{FAMILIES[name]}").FAMILY


class Loss(Section):
    """Adjusts the loss, which is the task's plus any that the model adds."""

    label_smoothing: v.Fraction = option(
        0.0, "The share of each training label that is spread over all classes."
    )
    class_weights: Literal["balanced"] | dict[str, v.NonNegative] | None = option(
        None,
        "Weights in the training loss, by class name (others get 1); or `balanced`, which is "
        "examples / (classes x the class's examples). Of a tag, it weighs the images that have it, "
        "and `balanced` is those without over those with.",
    )


class Finetune(Section):
    """Says which weights are trained, and how fast."""

    freeze_backbone: bool = option(
        False, "Train only the last layer. Without augmentation, features are then computed once."
    )
    train_blocks: v.Count | None = option(
        None, "Train only this many of the last blocks, and the last layer. Default: all."
    )
    fit_head: bool = option(
        False,
        "Start the last layer from a linear fit to the pretrained features, whose "
        "penalty is chosen by cross-validation.",
    )
    freeze_epochs: v.Index = option(0, "Train only the last layer for the first epochs.")
    freeze_batch_norm: bool = option(False, "Keep batch norm's statistics and weights as they are.")
    layer_decay: v.Share = option(1.0, "Each block gets this share of the rate of the one above.")

    def check(self) -> None:
        for key, usual in (("train_blocks", "null"), ("freeze_epochs", 0), ("layer_decay", 1)):
            if self.freeze_backbone and self.states(key):
                raise ConfigError(
                    key, f"contradicts freeze_backbone. Set it to {usual}.", "freeze_backbone"
                )


class Distill(Section):
    """Has the model learn from the outputs of another (Hinton et al. 2015)."""

    teacher: v.Path | None = option(
        None,
        "A run with the same task and classes. It also labels `unlabelled_dataset`. null: off.",
    )
    weight: v.Share = option(0.9, "The teacher's share of the loss. The labels have the rest.")
    temperature: v.Positive = option(2.0, "Softens both models' probabilities.")

    def check(self) -> None:
        for key in ("weight", "temperature"):
            if self.states(key) and not self.teacher:
                raise ConfigError(key, "has no effect. Set teacher, or remove the key.", "teacher")


class ModelSection(Section):
    """Chooses the model, and how it is optimised."""

    name: str | None = option(
        None,
        ", ".join(f"`{name}`" for name in FAMILIES)
        + f", or `package.module:function`. Default: that of `pretrained`, or `{USUAL_MODEL}`.",
    )
    model_params: dict[str, Any] | None = option(
        None, "The model's own options, or your function's keyword arguments."
    )
    pretrained: v.Path | None = option(
        None,
        "Weights to start from: a Hugging Face name (`owner/model`, perhaps with `@revision`), a "
        "folder of one, a run or a checkpoint. The last layer may differ.",
    )
    sync_batch_norm: bool = option(
        False, "Normalise over the global batch, so that the number of replicas changes nothing."
    )
    average_flips: bool = option(
        False,
        "Evaluate, predict and export the mean of the logits of an image and of its mirror image. "
        "That takes twice as long, and suits a model that is trained with `flip`. It is fixed at "
        "a run's first start.",
    )
    finetune: Finetune = subsection(Finetune)
    distill: Distill = subsection(Distill)
    loss: Loss = subsection(Loss)
    optimizer: Optimizer = subsection(OPTIMIZERS, "The optimizer.")
    learning_rate: Schedule = subsection(SCHEDULES, "The learning-rate schedule.")

    @property
    def import_path(self) -> str | None:
        return self.name if self.name and v.is_import_path(self.name) else None

    def with_every_option(self) -> "ModelSection":
        """With the defaults in `model_params` written out, under `pretrained` too."""
        if not self.name or self.import_path:
            return self
        options = find_family(self.name).options.parse(self.model_params)
        return self.replace(model_params=options.to_dict())

    def check(self) -> None:
        params = self.model_params or {}
        if self.finetune.fit_head and not self.pretrained:
            raise ConfigError("finetune.fit_head", "needs model.pretrained. Set it.", "pretrained")
        if self.name is None and not self.pretrained:
            object.__setattr__(self, "name", USUAL_MODEL)
        if self.name and self.name in FAMILIES:
            try:
                parsed = find_family(self.name).options.parse(params).to_dict()
            except ConfigError as error:
                raise error.under("model_params") from None
            # What is not stated is the pretrained model's to decide.
            params = {k: value for k, value in parsed.items() if k in params or not self.pretrained}
        elif self.name and not v.is_import_path(self.name):
            known = [*FAMILIES, "package.module:function"]
            raise ConfigError("name", not_one_of(self.name, known))
        object.__setattr__(self, "model_params", params)
