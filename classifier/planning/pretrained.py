"""`model.pretrained`: its weights, and the keys of the config that follow from them."""

import dataclasses
import difflib
import hashlib
import logging
from typing import Any

from classifier.config.dataset import CROPS, PREPROCESSING_KEYS, takes_interpolation
from classifier.config.experiment import ExperimentConfig
from classifier.config.model import FAMILIES, find_family
from classifier.config.section import ConfigError
from classifier.config.user_code import search_also
from classifier.errors import UserError, listing
from classifier.models import hub
from classifier.models.published import Published
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import find_checkpoint
from classifier.runs.spec import Origin, RunSpec
from classifier.runs.tensors import Tensors

log = logging.getLogger(__name__)
_TASKS = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """The run starts from these weights, without an optimizer or an epoch."""

    path: str
    origin: Origin
    weights: Tensors
    class_names: list[str] | None = None  # of a run, or of a checkpoint
    listed_names: list[str] | None = None  # of a published model, which bind no run's head
    task: str | None = None  # that a published model's last layer was trained for


def fetch(name: str) -> Pretrained:
    try:
        if hub.is_hub_name(name) or hub.is_model_folder(name):
            return published(name)
        return _of_checkpoint(find_checkpoint(name, "best"))
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from None


def adopt(config: ExperimentConfig, origin: Origin) -> ExperimentConfig:
    """Fills in the architecture and preprocessing, where the config doesn't state them."""
    model, dataset, theirs = config.model, config.train_dataset, origin.model
    if model.name not in (None, theirs["name"]):
        raise UserError(
            f"model.name: is {model.name}, but {model.pretrained} is {theirs['name']}. Set it to "
            "null, and the weights choose it."
        )
    keys = {k: v for k, v in origin.dataset.items() if getattr(dataset, k) is None}
    if not takes_interpolation(keys.get("resize", dataset.resize)):
        keys.pop("interpolation", None)
    if keys.get("resize", dataset.resize) not in CROPS:
        keys.pop("crop_fraction", None)
        if dataset.crop_fraction:
            keys["resize"] = "center_crop"
    if origin.import_root:
        search_also(origin.import_root)
    try:
        params = theirs["model_params"] | (model.model_params or {})
        model = model.replace(name=theirs["name"], model_params=params).with_every_option()
    except ConfigError as error:
        raise error.under("model") from None
    return config.replace(model=model, train_dataset=dataset.replace(**keys))


def spec_as_published(found: Pretrained) -> RunSpec:
    """For running a published model as it is. Classes that it doesn't name are numbered."""
    count, names = len(found.weights.get("logits/bias", "?")), found.listed_names or []
    keys = {"task": found.task, "model": {"pretrained": found.path}}
    config = adopt(ExperimentConfig.parse(keys), found.origin)
    if len(names) != count:
        if count > 1:
            log.info(
                f"{found.path} lists no names for its {count:,} classes, so they are numbered."
            )
        names = list(map(str, range(count)))
    unscaled = {"mean": [0.0] * count, "deviation": [1.0] * count}
    statistics = unscaled if found.task == "regression" else None
    return RunSpec.without_training(config, names, label_statistics=statistics)


def published(name: str) -> Pretrained:
    repository = hub.Repository(name)
    config = repository.settings()
    if not config:
        raise UserError(f"{name}: is no folder here, and no model on the hub. Check the name.")
    kind = str(config.get("architecture") or config.get("model_type"))
    families = {k: family for family in map(find_family, FAMILIES) for k in family.published}
    if kind not in families:
        (near,) = difflib.get_close_matches(kind[:100], families, 1, 0)
        raise UserError(
            f"{name}: its architecture, {kind}, is not supported. The nearest that is: {near}, of "
            f"the same family as {families[near].example}."
        )
    try:
        found: Published = families[kind].read(repository, kind)
        labels = config.get("id2label", {})
        names = config.get("label_names") or [labels[key] for key in sorted(labels, key=int)]
    except (LookupError, TypeError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{name}: is not laid out as a {kind} is ({error!r}).") from None
    model = {"name": found.name, "model_params": found.model_params}
    dataset = found.dataset | {"num_channels": len(found.dataset["mean"])}
    origin = Origin(repository.sha256, model, dataset, licence=repository.licence())
    listed, task = list(map(str, names)) or None, _task_of(name, config, found.weights)
    return Pretrained(name, origin, found.weights, listed_names=listed, task=task)


def _task_of(name: str, config: dict[str, Any], weights: Tensors) -> str:
    """Without a `problem_type`, transformers trains a single output as a regression."""
    if (stated := config.get("problem_type")) is None:
        return "regression" if len(weights.get("logits/bias", ())) == 1 else "multiclass"
    if str(stated) not in _TASKS:
        raise UserError(f"{name}: problem_type: {stated} is not one of {listing(_TASKS)}.")
    return _TASKS[stated]


def _of_checkpoint(checkpoint: Checkpoint) -> Pretrained:
    metadata = checkpoint.metadata
    data = b"".join(checkpoint.files[name] for name in sorted(checkpoint.files))
    dataset = {key: metadata.preprocessing.get(key) for key in PREPROCESSING_KEYS}
    origin = Origin(hashlib.sha256(data).hexdigest(), metadata.model, dataset, metadata.import_root)
    return Pretrained(checkpoint.path, origin, checkpoint.weights, metadata.class_names)
