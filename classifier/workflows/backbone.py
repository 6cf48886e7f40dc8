"""The features of a pretrained backbone, before any run. A run finds them in the cache."""

import functools
from collections.abc import Mapping

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.data.examples import Examples
from classifier.errors import UserError
from classifier.evaluation.features import Features
from classifier.evaluation.rounding import checked_precision
from classifier.models.network import pooled
from classifier.models.weights import load_pretrained
from classifier.planning import pretrained
from classifier.planning.plan import make_plan, network_of
from classifier.runtime import settings
from classifier.runtime.failures import explained_errors


@explained_errors()
def features_of(config: ExperimentConfig, splits: Mapping[str, Examples]) -> np.ndarray:
    """Returns the features of `model.pretrained`, one split after another."""
    found, runtime = pretrained.fetch(str(config.model.pretrained)), config.runtime
    config = pretrained.adopt(config, found.origin).replace(decision=None, evaluation=None)
    spec = make_plan(config, dict(splits), 1, None).spec
    with settings.for_training(deterministic=runtime.deterministic, xla=runtime.enable_xla):
        if (network := network_of(spec)).features is None:
            raise UserError(f"model.pretrained: {found.path} has no features. Name another model.")
        load_pretrained(network, found.weights, found.path, may_keep_head=False)
        features = functools.cache(functools.partial(Features, spec, network))
        precisions = {"train": checked_precision(spec, network, splits["train"])}
        rows = (features(precisions.get(name, "float32")).of(x, name) for name, x in splits.items())
        return np.concatenate(list(map(pooled, rows)))
