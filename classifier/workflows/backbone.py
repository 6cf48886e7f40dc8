"""Computes a pretrained backbone's features before any run. A run finds them in the cache."""

from collections.abc import Mapping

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


def backbone_for(config: ExperimentConfig, origin: Origin, train: Examples) -> LazyNetwork:
    """Returns `model.pretrained` as a run with this config and training data would have it."""
    config = pretrained.adopt(config, origin)
    config = config.replace(train_dataset=resolve_dataset(config, train))
    return pretrained_network(config, str(config.model.pretrained), origin.sha256)


def features_of(config: ExperimentConfig, splits: Mapping[str, Examples]) -> np.ndarray:
    """Returns the features of `model.pretrained`, one split after another."""
    name = str(config.model.pretrained)
    network = backbone_for(config, pretrained.fetch(name).origin, splits["train"])
    if not network.has_features:
        raise UserError(f"model.pretrained: {name} has no features. Name another model.")
    train_precision, features = checked_precision(network, splits["train"]), []
    for split, examples in splits.items():
        encoder = Encoder(network, train_precision if split == "train" else "float32")
        features.append(pooled(encoder.encode(examples, split)))
    return np.concatenate(features)
