"""A split's scores, as a function of its outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.data.examples import Examples
from classifier.evaluation.spread import bootstrap
from classifier.tasks.base import Task
from classifier.tasks.records import Outputs, Scores


def score(task: Task, outputs: Outputs, examples: Examples, metrics: Sequence[str]) -> Scores:
    """Those metrics: of all, of each environment as `name/metric`, and as `worst/metric`."""

    def of(chosen: Any) -> Scores:
        found = task.scoring.metrics(outputs.subset(chosen))
        return {name: found[name] for name in metrics}

    count = len(outputs.labels)
    scores = of(slice(None)) | {"examples": count} | task.scoring.baselines(outputs)
    groups = None if examples.groups is None else examples.groups[:count]
    if np.isfinite(scores["loss"]) and (interval := bootstrap(task, outputs, groups)):
        scores[f"{task.main}_interval"] = interval
    if examples.environments is not None:
        ids = examples.environments[:count]
        named = {examples.environment_names[index]: of(ids == index) for index in np.unique(ids)}
        named["worst"] = {
            name: (max if name in task.scoring.minimised else min)(
                each[name] for each in named.values()
            )
            for name in metrics
        }
        scores |= {f"{place}/{k}": x for place, each in named.items() for k, x in each.items()}
    return scores | ({"partial": True} if count < len(examples) else {})
