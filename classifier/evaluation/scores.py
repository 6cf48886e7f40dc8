"""Computes a split's scores from its labels and logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.data.examples import Examples
from classifier.evaluation.spread import bootstrap_interval
from classifier.tasks.base import Task
from classifier.tasks.records import Outputs, Scores


def score(task: Task, outputs: Outputs, examples: Examples, metrics: Sequence[str]) -> Scores:
    """Returns the named metrics, their baselines, and the main metric's bootstrap interval if any.

    If the examples have environments, each metric is also given for each environment as
    `<environment>/<metric>`, and for the worst environment as `worst/<metric>`.
    """

    def metrics_of(rows: Any) -> Scores:
        all_metrics = task.scoring.metrics(outputs.subset(rows))
        return {name: all_metrics[name] for name in metrics}

    count = len(outputs.labels)
    scores = metrics_of(slice(None)) | {"examples": count} | task.scoring.baselines(outputs)
    groups = None if examples.groups is None else examples.groups[:count]
    if np.isfinite(scores["loss"]) and (interval := bootstrap_interval(task, outputs, groups)):
        scores[f"{task.main}_interval"] = interval
    if examples.environments is not None:
        ids = examples.environments[:count]
        by_environment = {
            examples.environment_names[index]: metrics_of(ids == index) for index in np.unique(ids)
        }
        worst = {}
        for name in metrics:
            values = [environment_scores[name] for environment_scores in by_environment.values()]
            worst[name] = max(values) if name in task.scoring.minimised else min(values)
        by_environment["worst"] = worst
        for environment, environment_scores in by_environment.items():
            scores |= {f"{environment}/{name}": value for name, value in environment_scores.items()}
    if count < len(examples):
        scores["partial"] = True
    return scores
