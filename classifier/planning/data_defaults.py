"""Fills in the dataset keys whose defaults depend on the data."""

from typing import Any, TypeVar

import numpy as np

from classifier.config.dataset import CROPS, Source, TrainDataset, takes_interpolation
from classifier.config.experiment import ExperimentConfig
from classifier.data.examples import Examples
from classifier.data.rules import exclude_file
from classifier.errors import UserError
from classifier.models import hub
from classifier.models.family import Family, family_of
from classifier.runtime.files import absolute

S = TypeVar("S", bound=Source)
# These are ImageNet's mean and standard deviation, by the number of channels.
_IMAGENET = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}


def resolve_dataset(
    config: ExperimentConfig, examples: Examples, earlier: TrainDataset | None = None
) -> TrainDataset:
    """Returns `train_dataset` with its defaults filled in from `examples`, and absolute paths.

    `earlier` is the resolved section of the run that is being resumed, if there is one.
    """
    dataset = config.train_dataset
    channels = dataset.num_channels or int(examples.facts["channels"].max())
    for key in ("mean", "std"):
        if len(getattr(dataset, key) or ()) > channels:
            raise UserError(f"train_dataset.{key}: the images are grey. Give one value, not three.")
    stated_size = (
        dataset.image_size or config.validation_dataset.image_size or config.test_dataset.image_size
    )
    count = len(examples)
    environments = len(examples.members())
    batch = 128 if count >= 20_000 else min(32, 2 ** (count.bit_length() - 1))
    # Each environment gets the same, even number of examples in the default batch.
    default_batch = max(batch // environments // 2, 1) * 2 * environments
    imagenet_mean, imagenet_std = _IMAGENET[channels]
    resize = dataset.resize or ("center_crop" if dataset.crop_fraction else "whole")
    return with_absolute_paths(dataset).replace(
        image_size=stated_size or _default_size(config.model.name, examples.facts, earlier),
        resize=resize,
        crop_fraction=dataset.crop_fraction or (0.875 if resize in CROPS else None),
        interpolation=dataset.interpolation
        or ("bilinear" if takes_interpolation(resize) else None),
        num_channels=channels,
        first_label=dataset.first_label if examples.first_label is None else examples.first_label,
        num_classes=len(examples.class_names),
        mean=dataset.mean or imagenet_mean,
        std=dataset.std or imagenet_std,
        batch_size=dataset.batch_size or default_batch,
    )


def _default_size(
    model: str | None, facts: np.ndarray, earlier: TrainDataset | None
) -> tuple[int, int]:
    """Returns the default image size, which is measured after the EXIF orientation is applied.

    Older releases measured the images as stored. A run that they started keeps its size.
    """
    upright = np.stack([facts["height"], facts["width"]])
    as_stored = _median_size(model, np.where(facts["is_turned"], upright[::-1], upright))
    if earlier and earlier.image_size == as_stored:
        return as_stored
    return _median_size(model, upright)


def _median_size(model: str | None, sides: np.ndarray) -> tuple[int, int]:
    """Returns the median height and width of the images, limited to the model's usual range."""
    height, width = (round(np.median(lengths)) for lengths in sides)
    min_side, max_side = (family_of(model) or Family).default_side_range
    if max(height, width) > max_side:
        return max_side, max_side
    return max(height, min_side), max(width, min_side)


def with_absolute_paths(section: S) -> S:
    """Returns a copy of a dataset section in which all paths are absolute."""
    folder = section.data_dir or (
        "." if section.filenames and isinstance(section, TrainDataset) else None
    )
    paths = {"data_dir": folder, "image_dir": section.image_dir}
    if isinstance(section, TrainDataset):
        paths |= {"exclude": exclude_file(section), "corrections": section.corrections}
    changes: dict[str, Any] = {key: absolute(path) for key, path in paths.items() if path}
    environments = getattr(section, "environments", None)
    if isinstance(environments, dict):
        changes["environments"] = {
            name: with_absolute_paths(environment) for name, environment in environments.items()
        }
    return section.replace(**changes)


def with_absolute_weights(config: ExperimentConfig) -> ExperimentConfig:
    """Returns the config with an absolute `model.pretrained`, unless that is a name on the hub."""
    name = config.model.pretrained
    if not name or hub.is_hub_name(name):
        return config
    return config.replace(model=config.model.replace(pretrained=absolute(name)))
