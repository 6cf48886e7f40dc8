"""Makes the choices of `auto` that depend on the data and the scores, and not on timing."""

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

# Images are padded if their aspect ratios differ by more than this factor. Portrait and landscape
# photos at 4:3 differ by 1.78.
_MAX_ASPECT_SPREAD = 2.0
_MIN_FLIP_SAMPLE = 50
_MAX_FLIP_SAMPLE = 120
_MAX_LIGHTING_SAMPLE = 200


class SafeAugmentations(NamedTuple):
    """Says which augmentations leave an image's label unchanged."""

    flips: bool = False
    color_jitter: bool = False


class _Sample(NamedTuple):
    """Holds some examples and their resized images."""

    examples: Examples
    pixels: np.ndarray


def median_size(examples: Examples) -> tuple[float, float]:
    """Returns the median height and the median width of the images."""
    height, width = (float(np.median(examples.facts[side])) for side in ("height", "width"))
    return height, width


def image_keys(examples: Examples, side: int, side_multiple: int) -> dict[str, Any]:
    """Returns the `image_size` and `resize` keys that suit the images' aspect ratios.

    The size has about `side` x `side` pixels. It has the images' median aspect ratio if their
    ratios are similar, and is square otherwise. Images of very different shapes are padded.
    """
    aspects = examples.facts["height"] / examples.facts["width"]
    low, median, high = np.quantile(aspects, (0.1, 0.5, 0.9))
    spread = high / low
    stretch = math.sqrt(np.clip(median, 1 / 4, 4)) if spread < 1.5 else 1
    size = [
        max(round(side * factor / side_multiple), 1) * side_multiple
        for factor in (stretch, 1 / stretch)
    ]
    return {"image_size": size, "resize": "pad" if spread > _MAX_ASPECT_SPREAD else "whole"}


def are_flips_safe(head: RunDirectory, validation: Examples) -> bool:
    """Tells whether a fitted head's predictions show that a horizontal flip changes no label."""
    if len(validation) < _MIN_FLIP_SAMPLE:
        return False
    model = Model.of_checkpoint(*open_saved(head))
    sample = _stratified_sample(validation, model.spec.config.train_dataset, _MAX_FLIP_SAMPLE)
    original = model.answer_split("sampled", sample.examples).outputs
    flipped = model.engine.outputs(np.ascontiguousarray(sample.pixels[:, :, ::-1]))
    return model.task.scoring.survives(original, Outputs(original.labels, flipped.logits))


def is_color_jitter_safe(head: RunDirectory, train: Examples) -> bool:
    """Tells whether the labels are largely independent of the images' lighting."""
    sample = _stratified_sample(train, head.spec().config.train_dataset, _MAX_LIGHTING_SAMPLE)
    return not labels_depend_on_lighting(sample.examples.strata(), sample.pixels)


def labels_depend_on_lighting(labels: np.ndarray, pixels: np.ndarray) -> bool:
    """Tells whether the class explains most variance in brightness, contrast or saturation."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    pixels = pixels[:, ::2, ::2].astype(np.float32)
    grey = pixels.mean(3)
    brightness = grey.mean((1, 2))
    contrast = grey.std((1, 2))
    saturation = np.ptp(pixels, axis=3).mean((1, 2))
    for values in (brightness, contrast, saturation):
        class_means = np.bincount(classes, values) / counts
        residuals = values - class_means[classes]
        if np.sum(residuals**2) < values.var() / 2 * (len(values) - len(counts)):
            return True
    return False


def _stratified_sample(examples: Examples, dataset: TrainDataset, max_count: int) -> _Sample:
    """Picks up to `max_count` examples, in proportion to the classes, and resizes their images."""
    order = np.argsort(examples.strata(), kind="stable")
    count = min(len(examples), max_count)
    subset = examples.subset(order[np.linspace(0, len(order) - 1, count).astype(int)])
    batches = samples.resized_batches(subset, Preprocessing.of(dataset), batch_size=8)
    return _Sample(subset, np.concatenate(list(batches)))


def best_of(stages: list[Stage], monitor: str, task: Task) -> Stage:
    """Returns the stage with the best validation score on the metric `monitor`.

    Stages within one standard error of the best score are compared by loss. If their losses tie
    too, the stage that predicts fastest wins.
    """
    example_count = stages[0].scores["examples"]
    if not monitor.endswith("loss"):
        sign = -1 if monitor.rpartition("/")[2] in task.scoring.minimised else 1
        best = max((stage.scores for stage in stages), key=lambda scores: sign * scores[monitor])
        threshold = sign * best[monitor] - task.scoring.standard_error(best, monitor)
        stages = [stage for stage in stages if sign * stage.scores[monitor] >= threshold]
    loss_name = monitor if monitor.endswith("loss") else "calibrated_loss"
    lowest_loss = min(stage.scores[loss_name] for stage in stages)
    # The examples' losses have a standard deviation above their mean, so this margin is less than
    # one standard error.
    max_tied_loss = lowest_loss * (1 + example_count**-0.5)
    tied = [stage for stage in stages if stage.scores[loss_name] <= max_tied_loss]
    return min(tied, key=lambda stage: stage.image_seconds)
