"""`model.pretrained`: its weights, and the keys of the config that follow from them."""

import hashlib
from typing import Any

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.config.experiment import ExperimentConfig
from classifier.config.section import ConfigError
from classifier.errors import UserError
from classifier.models import hub
from classifier.models.published import read_published
from classifier.runs import tensors
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import find_checkpoint
from classifier.runtime.imports import search_also

# What a run records of its pretrained weights: `sha256`, and keys for `model` and `dataset`.
Origin = dict[str, Any]


def fetch(name: str) -> Checkpoint:
    """As a checkpoint of the weights alone, with an `origin` in its metadata."""
    try:
        if hub.is_hub_name(name) or hub.is_model_folder(name):
            found = read_published(name)
            origin = {"sha256": found.sha256, "model": found.model, "dataset": found.dataset}
            return _packed(name, found.weights, origin, None)
        return _of_checkpoint(find_checkpoint(name, "best"))
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from None


def adopt(config: ExperimentConfig, origin: Origin) -> ExperimentConfig:
    """Fills in the architecture and preprocessing, where the config doesn't state them."""
    model, dataset, theirs = config.model, config.train_dataset, origin["model"]
    if model.name not in (None, theirs["name"]):
        raise UserError(
            f"model.name: is {model.name}, but {model.pretrained} is {theirs['name']}. Set it to "
            "null, and the weights choose it."
        )
    keys = {k: v for k, v in origin["dataset"].items() if getattr(dataset, k) is None}
    if keys.get("resize", dataset.resize) == "model_garden":
        keys.pop("interpolation", None)
    if keys.get("resize", dataset.resize) != "center_crop":
        keys.pop("crop_fraction", None)
    elif dataset.crop_fraction:
        keys["resize"] = "center_crop"
    if origin.get("import_root"):
        search_also(origin["import_root"])
    try:
        params = theirs["model_params"] | (model.model_params or {})
        whole = model.replace(name=theirs["name"], model_params=params, pretrained=None)
        model = whole.replace(pretrained=model.pretrained)  # with every default written out
    except ConfigError as error:
        raise error.under("model") from None
    return config.replace(model=model, train_dataset=dataset.replace(**keys))


def _of_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    metadata = checkpoint.metadata
    data = b"".join(checkpoint.files[name] for name in sorted(checkpoint.files))
    origin = {
        "sha256": hashlib.sha256(data).hexdigest(),
        "model": metadata["model"],
        "dataset": {key: metadata["preprocessing"].get(key) for key in PREPROCESSING_KEYS},
        "import_root": metadata.get("import_root"),
    }
    weights = tensors.inference_weights(checkpoint.weights)
    return _packed(checkpoint.path, weights, origin, metadata["class_names"])


def _packed(
    path: str, weights: tensors.Tensors, origin: Origin, class_names: list[str] | None
) -> Checkpoint:
    files = tensors.encode({f"model/{name}": value for name, value in weights.items()})
    metadata = {"origin": origin, "class_names": class_names, "files": list(files)}
    return Checkpoint(path, metadata, files)
