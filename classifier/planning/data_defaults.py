"""The keys of the dataset sections that follow from the data."""

from typing import Any, TypeVar

import numpy as np

from classifier.config.dataset import CROPS, Source, TrainDataset, takes_interpolation
from classifier.config.experiment import ExperimentConfig
from classifier.data.examples import Examples
from classifier.data.rules import exclude_file
from classifier.errors import UserError
from classifier.models.family import Family, family_of
from classifier.runtime.files import absolute

S = TypeVar("S", bound=Source)
_IMAGENET = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}


def resolve_dataset(
    config: ExperimentConfig, examples: Examples, earlier: TrainDataset | None = None
) -> TrainDataset:
    """`earlier` is the resolved section of the run that is being resumed."""
    dataset = config.train_dataset
    channels = dataset.num_channels or int(examples.facts["channels"].max())
    for key in ("mean", "std"):
        if len(getattr(dataset, key) or ()) > channels:
            raise UserError(f"train_dataset.{key}: the images are grey. Give one value, not three.")
    stated_sizes = (d.image_size for d in (dataset, config.validation_dataset, config.test_dataset))
    count, sets = len(examples), len(examples.members())
    batch = 128 if count >= 20_000 else min(32, 2 ** (count.bit_length() - 1))
    resize = dataset.resize or ("center_crop" if dataset.crop_fraction else "whole")
    return with_absolute_paths(dataset).replace(
        image_size=next(filter(None, stated_sizes), None)
        or _default_size(config.model.name, examples.facts, earlier),
        resize=resize,
        crop_fraction=dataset.crop_fraction or (0.875 if resize in CROPS else None),
        interpolation=dataset.interpolation
        or ("bilinear" if takes_interpolation(resize) else None),
        num_channels=channels,
        first_label=dataset.first_label if examples.first_label is None else examples.first_label,
        num_classes=len(examples.class_names),
        mean=dataset.mean or _IMAGENET[channels][0],
        std=dataset.std or _IMAGENET[channels][1],
        batch_size=dataset.batch_size or max(batch // sets // 2, 1) * 2 * sets,
    )


def _default_size(
    model: str | None, facts: np.ndarray, earlier: TrainDataset | None
) -> tuple[int, int]:
    """A run whose release took the size before the EXIF orientation keeps that size."""
    upright = np.stack([facts["height"], facts["width"]])
    as_stored = _usual_size(model, np.where(facts["is_turned"], upright[::-1], upright))
    return as_stored if earlier and earlier.image_size == as_stored else _usual_size(model, upright)


def _usual_size(model: str | None, sides: np.ndarray) -> tuple[int, int]:
    height, width = (round(np.median(each)) for each in sides)
    least, largest = (family_of(model) or Family).usual_sides
    if max(height, width) > largest:
        return largest, largest
    return max(height, least), max(width, least)


def with_absolute_paths(section: S) -> S:
    folder = section.data_dir or (
        "." if section.filenames and isinstance(section, TrainDataset) else None
    )
    paths = {"data_dir": folder, "image_dir": section.image_dir}
    if isinstance(section, TrainDataset):
        paths |= {"exclude": exclude_file(section), "corrections": section.corrections}
    changes: dict[str, Any] = {key: absolute(path) for key, path in paths.items() if path}
    if isinstance(stated := getattr(section, "environments", None), dict):
        changes["environments"] = {name: with_absolute_paths(e) for name, e in stated.items()}
    return section.replace(**changes)
