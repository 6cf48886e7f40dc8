"""The choices of `auto` that follow from the data and the scores, and not from the clock."""

import math
from typing import Any, NamedTuple

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.inference.model import Model
from classifier.runs.directory import RunDirectory, open_saved
from classifier.tasks.base import Task
from classifier.tasks.records import Outputs
from classifier.workflows.auto.record import Stage

_MIXED_SHAPES = 2.0  # upright and level photos, at 4:3, differ by 1.78
_FEWEST_MIRRORED, _MOST_MIRRORED = 50, 120
_MOST_RELIT = 200


class Harmless(NamedTuple):
    """Says which changes of an image keep its label."""

    flips: bool = False
    light: bool = False


def sides_of(examples: Examples) -> tuple[float, float]:
    height, width = (float(np.median(examples.facts[side])) for side in ("height", "width"))
    return height, width


def image_keys(examples: Examples, side: int, multiple: int) -> dict[str, Any]:
    """The area of a square of that side, in the images' usual shape. Mixed shapes are padded."""
    low, usual, high = np.quantile(
        examples.facts["height"] / examples.facts["width"], (0.1, 0.5, 0.9)
    )
    stretch = math.sqrt(np.clip(usual, 1 / 4, 4)) if high / low < 1.5 else 1
    size = [max(round(side * f / multiple), 1) * multiple for f in (stretch, 1 / stretch)]
    return {"image_size": size, "resize": "pad" if high / low > _MIXED_SHAPES else "whole"}


def survives_mirroring(head: RunDirectory, validation: Examples) -> bool:
    """Whether a fitted head gives evidence that a mirror changes no label."""
    if len(validation) < _FEWEST_MIRRORED:
        return False
    model = Model.of_checkpoint(*open_saved(head))
    some, pixels = _sample(validation, model.spec.config.train_dataset, _MOST_MIRRORED)
    upright = model.answer_split("sampled", some).outputs
    mirrored = model.engine.outputs(np.ascontiguousarray(pixels[:, :, ::-1]))
    return model.task.scoring.survives(upright, Outputs(upright.labels, mirrored.logits))


def survives_relighting(head: RunDirectory, train: Examples) -> bool:
    some, pixels = _sample(train, head.spec().config.train_dataset, _MOST_RELIT)
    return not goes_by_light(some.strata(), pixels)


def goes_by_light(labels: np.ndarray, pixels: np.ndarray) -> bool:
    """Whether the class explains over half of the spread of brightness, contrast or saturation."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    pixels = pixels[:, ::2, ::2].astype(np.float32)
    grey = pixels.mean(3)
    for values in (grey.mean((1, 2)), grey.std((1, 2)), np.ptp(pixels, axis=3).mean((1, 2))):
        rest = values - (np.bincount(classes, values) / counts)[classes]
        if np.sum(rest**2) < values.var() / 2 * (len(values) - len(counts)):
            return True
    return False


def _sample(examples: Examples, options: TrainDataset, most: int) -> tuple[Examples, np.ndarray]:
    """Some from each class, and their resized images."""
    order, count = np.argsort(examples.strata(), kind="stable"), min(len(examples), most)
    some = examples.subset(order[np.linspace(0, len(order) - 1, count).astype(int)])
    batches = samples.resized_batches(some, Preprocessing.of(options), batch_size=8)
    return some, np.concatenate(list(batches))


def best_of(stages: list[Stage], monitor: str, task: Task) -> Stage:
    """By the monitor beyond its standard error; then by loss; and on a tie, the cheaper."""
    count = stages[0].scores["examples"]
    if not monitor.endswith("loss"):
        sign = -1 if monitor.rpartition("/")[2] in task.scoring.minimised else 1
        top = max((stage.scores for stage in stages), key=lambda scores: sign * scores[monitor])
        least = sign * top[monitor] - task.scoring.standard_error(top, monitor)
        stages = [stage for stage in stages if sign * stage.scores[monitor] >= least]
    loss = monitor if monitor.endswith("loss") else "calibrated_loss"
    least = min(stage.scores[loss] for stage in stages)
    # Examples' losses spread by more than their mean, so this is under one standard error.
    tied = [stage for stage in stages if stage.scores[loss] <= least * (1 + count**-0.5)]
    return min(tied, key=lambda stage: stage.image_seconds)
