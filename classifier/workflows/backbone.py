"""Computes a pretrained backbone's features outside a run. Later runs find them in the cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.data.examples import Examples
from classifier.errors import UserError
from classifier.inference.encoder import Encoder, pooled
from classifier.inference.network import LazyNetwork
from classifier.inference.opening import pretrained_network
from classifier.inference.rounding import checked_precision
from classifier.planning import pretrained
from classifier.planning.data_defaults import resolve_dataset
from classifier.runs.spec import Origin
from classifier.workflows.auto import candidates, evidence, recipes
from classifier.workflows.auto.candidates import Backbone
from classifier.workflows.auto.request import Request


def feature_config(request: Request, sample: Examples) -> ExperimentConfig:
    """Returns the config of the features that `audit` and `label` use, for images like these."""
    keys = feature_keys(request, sample, candidates.DINOV2_SMALL)
    return request.config(recipes.merged(keys), is_head=True)


def feature_keys(request: Request, sample: Examples, backbone: Backbone) -> dict[str, Any]:
    """Returns the dotted keys for a backbone's features, unless the user has named a backbone."""
    keys: dict[str, Any] = {"model.pretrained": backbone.name, "model.finetune.fit_head": True}
    if not request.states("model.pretrained"):
        side = 224 if max(evidence.median_size(sample)) > 112 else 112
        size = evidence.image_size(sample, side, backbone.side_multiple)
        keys["train_dataset"] = {"image_size": size, "resize": "whole"}
    return keys


def backbone_for(config: ExperimentConfig, origin: Origin, train: Examples) -> LazyNetwork:
    """Returns the `model.pretrained` network, set up as a run on this config and data would be."""
    config = pretrained.adopt(config, origin)
    config = config.replace(train_dataset=resolve_dataset(config, train))
    return pretrained_network(config, str(config.model.pretrained), origin.sha256)


def features_of(config: ExperimentConfig, splits: Mapping[str, Examples]) -> np.ndarray:
    """Returns a `model.pretrained` feature vector for each image, with the splits concatenated."""
    name = str(config.model.pretrained)
    network = backbone_for(config, pretrained.fetch(name).origin, splits["train"])
    if not network.has_features:
        raise UserError(
            f"model.pretrained: {name} does not expose its features. Name another model."
        )
    train_precision = checked_precision(network, splits["train"])
    features = []
    for split, examples in splits.items():
        encoder = Encoder(network, train_precision if split == "train" else "float32")
        features.append(pooled(encoder.encode(examples, split)))
    return np.concatenate(features)
