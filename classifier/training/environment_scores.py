"""The scores of each environment, and of the worst. `data/environments.py` reads them."""

from collections.abc import Callable

import numpy as np

from classifier.data.examples import Examples
from classifier.reports.figures import Predictions


def by_environment(
    found: Predictions, examples: Examples, score: Callable[[Predictions], dict[str, float]]
) -> dict[str, float]:
    """`name/metric` for each, and `worst/metric`: each metric's own worst."""
    if examples.environments is None:
        return {}
    ids = examples.environments[: len(found.labels)]
    scores = {examples.environment_names[i]: score(found.subset(ids == i)) for i in np.unique(ids)}
    worst = {
        metric: (max if metric == "loss" else min)(each[metric] for each in scores.values())
        for metric in next(iter(scores.values()))
    }
    named = scores | {"worst": worst}
    return {f"{name}/{key}": value for name, each in named.items() for key, value in each.items()}
