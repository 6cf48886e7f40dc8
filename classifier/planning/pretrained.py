"""Loads the weights that `model.pretrained` names, and fills in the keys that they imply."""

import dataclasses
import difflib
import hashlib
import logging
from collections.abc import Sequence
from typing import Any

from classifier.config.dataset import CROPS, PREPROCESSING_KEYS, takes_interpolation
from classifier.config.experiment import ExperimentConfig
from classifier.config.model import FAMILIES, find_family
from classifier.config.section import ConfigError
from classifier.config.user_code import add_import_folder
from classifier.errors import UserError, argument, listing
from classifier.models import hub
from classifier.models.published import Published
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import find_checkpoint
from classifier.runs.spec import Origin, RunSpec
from classifier.runs.tensors import Tensors

log = logging.getLogger(__name__)
IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"  # for zero-shot answers from class names
_TASKS = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Holds the pretrained weights that a run starts from, without optimizer state or an epoch."""

    path: str
    origin: Origin
    weights: Tensors
    class_names: list[str] | None = None  # the classes of a run or a checkpoint
    # A published model lists these classes. They are never matched to the classes of a run's head.
    listed_names: list[str] | None = None
    task: str | None = None  # the task that a published model's last layer was trained for


def fetch(name: str) -> Pretrained:
    """Loads the weights of a Hugging Face model, a model folder, a run or a checkpoint."""
    try:
        if hub.is_hub_name(name) or hub.is_model_folder(name):
            return published(name)
        return _from_checkpoint(find_checkpoint(name, "best"))
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from None


def adopt(config: ExperimentConfig, origin: Origin) -> ExperimentConfig:
    """Fills in the architecture and preprocessing keys that `config` leaves unset from `origin`."""
    model = config.model
    dataset = config.train_dataset
    pretrained_model = origin.model
    if model.name not in (None, pretrained_model["name"]):
        raise UserError(
            f"model.name: is {model.name}, but {model.pretrained} is {pretrained_model['name']}. "
            "Set it to null, so that the pretrained weights choose the architecture."
        )
    keys = {key: value for key, value in origin.dataset.items() if getattr(dataset, key) is None}
    if not takes_interpolation(keys.get("resize", dataset.resize)):
        keys.pop("interpolation", None)
    if keys.get("resize", dataset.resize) not in CROPS:
        keys.pop("crop_fraction", None)
        if dataset.crop_fraction:
            keys["resize"] = "center_crop"
    if origin.import_root:
        add_import_folder(origin.import_root)
    try:
        params = pretrained_model["model_params"] | (model.model_params or {})
        model = model.replace(
            name=pretrained_model["name"], model_params=params
        ).with_default_params()
    except ConfigError as error:
        raise error.under("model") from None
    return config.replace(model=model, train_dataset=dataset.replace(**keys))


def spec_as_published(model: Pretrained) -> RunSpec:
    """Returns a spec for running a published model without training it.

    If the model does not name all of its classes, they are numbered.
    """
    bias = model.weights.get("logits/bias")
    count = 1 if bias is None else len(bias)
    names = model.listed_names or []
    keys = {"task": model.task, "model": {"pretrained": model.path}}
    config = adopt(ExperimentConfig.parse(keys), model.origin)
    if len(names) != count:
        if count > 1:
            log.info(
                f"{model.path} lists no names for its {count:,} classes, so they are numbered."
            )
        names = list(map(str, range(count)))
    unscaled = {"mean": [0.0] * count, "deviation": [1.0] * count}
    statistics = unscaled if model.task == "regression" else None
    return RunSpec.without_training(config, names, label_statistics=statistics)


def published(name: str, classes: Sequence[str] | None = None) -> Pretrained:
    """Loads a published model from the Hugging Face Hub, or from a local model folder.

    With `classes`, an image-text model gets a last layer that tells those classes apart.
    """
    repository = hub.Repository(name)
    config = repository.settings()
    if not config:
        raise UserError(
            f"{name}: is neither a local folder nor a model on the Hugging Face Hub. Check the "
            "name."
        )
    kind = str(config.get("architecture") or config.get("model_type"))
    families = {
        architecture: family
        for family in map(find_family, FAMILIES)
        for architecture in family.published
    }
    if kind not in families:
        (nearest,) = difflib.get_close_matches(kind[:100], families, 1, 0)
        raise UserError(
            f"{name}: its architecture, {kind}, is not supported. The nearest that is: {nearest}, "
            f"of the same family as {families[nearest].example}."
        )
    family = families[kind]
    if classes and not family.head_from_texts:
        raise cannot_take_classes(name)
    try:
        converted: Published = family.read(repository, kind)
        labels = config.get("id2label", {})
        names = config.get("label_names") or [labels[key] for key in sorted(labels, key=int)]
        if classes:
            names = classes
            converted.weights.update(family.head_from_texts(repository, list(map(prompt, names))))
    except (LookupError, TypeError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{name}: is not laid out as a {kind} model should be ({error!r}). Check that its "
            "config and its weights are complete and belong together."
        ) from None
    model = {"name": converted.name, "model_params": converted.model_params}
    dataset = converted.dataset | {"num_channels": len(converted.dataset["mean"])}
    origin = Origin(repository.sha256, model, dataset, licence=repository.licence())
    listed = list(map(str, names)) or None
    task = _task_of(name, config, converted.weights)
    return Pretrained(name, origin, converted.weights, listed_names=listed, task=task)


def prompt(class_name: str) -> str:
    """Returns the text that an image-text model compares images with, for one class."""
    return f"a photo of a {class_name.replace('_', ' ').lower()}."


def cannot_take_classes(name: str) -> UserError:
    return UserError(
        f"{argument('classes')}: {name} cannot read class names. Leave them out, or name an "
        f"image-text model such as {IMAGE_TEXT_MODEL}."
    )


def _task_of(name: str, config: dict[str, Any], weights: Tensors) -> str:
    """Returns the task that a published model was trained for, from its `problem_type`.

    Without a `problem_type`, transformers trains a model with one output as a regression.
    """
    stated = config.get("problem_type")
    if stated is None:
        return "regression" if len(weights.get("logits/bias", ())) == 1 else "multiclass"
    if str(stated) not in _TASKS:
        raise UserError(f"{name}: problem_type: {stated} is not one of {listing(_TASKS)}.")
    return _TASKS[stated]


def _from_checkpoint(checkpoint: Checkpoint) -> Pretrained:
    metadata = checkpoint.metadata
    data = b"".join(checkpoint.files[name] for name in sorted(checkpoint.files))
    dataset = {key: metadata.preprocessing.get(key) for key in PREPROCESSING_KEYS}
    origin = Origin(hashlib.sha256(data).hexdigest(), metadata.model, dataset, metadata.import_root)
    return Pretrained(checkpoint.path, origin, checkpoint.weights, metadata.class_names)
