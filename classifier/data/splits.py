"""From the dataset sections to training, validation and test examples."""

import dataclasses

import numpy as np

from classifier.config.dataset import EvalDataset, TrainDataset
from classifier.data import environments
from classifier.data.examples import Examples, digest
from classifier.data.locating import Location, locate
from classifier.data.reading import BadImages, Reading
from classifier.data.roles import ROLES
from classifier.data.tfds import Unlabelled
from classifier.errors import UserError, listing


def load_splits(
    train: TrainDataset,
    validation: EvalDataset,
    test: EvalDataset,
    known: np.ndarray,
    unlabelled: EvalDataset | None = None,
) -> dict[str, Examples]:
    """`train`, and the others where there are any, all with the same classes."""
    sections = {"validation": validation, "test": test, "unlabelled": unlabelled or EvalDataset()}
    places = {"train": (home := locate(train, "train"))}
    places |= {role: locate(s, role, train) for role, s in sections.items() if s.is_stated}
    found_beside = []
    for role in ("validation", "test"):
        beside = None if role in places else home.beside(role)
        if beside and not any(beside.is_same(place) for place in places.values()):
            places[role] = beside
            found_beside.append(role)

    splits, problems, reading = dict[str, Examples](), list[str](), Reading(train, known)
    for role, place in places.items():
        try:
            splits[role] = _read(place, role, reading, splits.get("train"), role in found_beside)
        except BadImages as bad:  # the other splits' are named with them
            problems += bad.problems
        except Unlabelled:
            if role == "train" or sections[role].is_stated:
                raise
    if problems:
        raise BadImages(problems)
    examples = splits["train"]
    _check_classes(examples, train.num_classes)
    if "validation" not in splits and (held := held_out(examples, train.validation_fraction)).any():
        splits |= {"train": examples.subset(~held), "validation": examples.subset(held)}
    names = examples.class_names
    labelled = {role: splits[role].labelled_as(names) for role in ROLES if role in splits}
    if "unlabelled" in splits:  # whatever labels it has are never used
        zeros = np.zeros(len(splits["unlabelled"]), np.int32)
        labelled["unlabelled"] = dataclasses.replace(
            splits["unlabelled"], class_names=names, labels=zeros
        )
    return labelled


def held_out(examples: Examples, fraction: float) -> np.ndarray:
    """By a hash of each name, so that adding examples moves none across the split."""
    if not fraction:
        return np.zeros(len(examples), bool)
    names = (name.encode(errors="surrogateescape") for name in examples.names)
    hashes = np.fromiter(map(digest, names), np.uint64, len(examples)) / 2.0**64
    held = hashes < fraction
    by_class_then_hash = np.lexsort((hashes, examples.labels))
    starts = np.flatnonzero(np.diff(examples.labels[by_class_then_hash])) + 1
    for members in np.split(by_class_then_hash, starts):
        held[members[0]] = True  # every class is validated...
        held[members[-1]] = False  # ...unless that leaves it nothing to train on
    return held


def _read(
    place: Location, role: str, reading: Reading, train: Examples | None, is_inherited: bool
) -> Examples:
    source = place.source
    if train and source.builder == "records" and source.first_label is None:
        place = Location(source.replace(first_label=train.first_label), place.split, place.splits)
    names = train.class_names if train else None
    reading = Reading(reading.train, reading.known, names, is_unlabelled=role == "unlabelled")
    return environments.read(place, role, reading, is_inherited)


def _check_classes(examples: Examples, stated: int | None) -> None:
    names = examples.class_names
    if len(names) < 2:
        raise UserError(
            f"{examples.origin}: has only the class {names[0]}. It needs two or more; of folders, "
            "name the one that holds a folder for each class."
        )
    if stated not in (None, len(names)):
        raise UserError(
            f"train_dataset.num_classes: is {stated}, but {examples.origin} has {len(names)}: "
            f"{listing(names)}. Remove the key."
        )
