"""From the dataset sections to training, validation and test examples."""

import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from classifier.config.dataset import GENERATED, EvalDataset, Source, TrainDataset
from classifier.data import embedded, folder, idx
from classifier.data.examples import Examples, digest
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at

_USUAL_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}
_SYNTHETIC_EXAMPLES = 1024


@dataclasses.dataclass(frozen=True)
class Location:
    builder: str
    folder: str | None = None
    split: str | None = None
    count: int | None = None


def load_splits(
    train: TrainDataset, validation: EvalDataset, test: EvalDataset, known: np.ndarray
) -> dict[str, Examples]:
    """`train`, and `validation` and `test` where there are any, all with the same classes."""
    home = _locate(train, train.builder, "train")
    places = {"train": home}
    for role, section in (("validation", validation), ("test", test)):
        if section.is_stated:
            places[role] = locate_stated(section, train, role)
        elif home.folder and home.split:
            beside = dataclasses.replace(home, split=_usual(_split_names(home), role))
            if beside.split and beside not in places.values() and _is_labelled(beside):
                places[role] = beside
    splits = {role: read(place, train, known) for role, place in places.items()}
    class_names = splits["train"].class_names
    _check_classes(splits["train"], train.num_classes)
    if "validation" not in splits and train.validation_fraction:
        held = held_out(splits["train"], train.validation_fraction)
        if held.any():
            splits |= {
                "train": splits["train"].subset(~held),
                "validation": splits["train"].subset(held),
            }
    return {role: splits[role].labelled_as(class_names) for role in _USUAL_NAMES if role in splits}


def locate_stated(section: EvalDataset, train: TrainDataset | None, role: str) -> Location:
    builder = section.builder_beside(train) if train else section.builder
    if builder not in GENERATED and not section.data_dir:
        if not (section.split and train):
            raise UserError(f"{role}_dataset.data_dir: is needed beside its builder. Set it.")
        section = section.replace(data_dir=train.data_dir)
    return _locate(section, builder, role)


def read(place: Location, train: TrainDataset, known: np.ndarray) -> Examples:
    if place.builder == "digits":
        return embedded.digits()
    if place.builder == "synthetic":
        count = place.count or _SYNTHETIC_EXAMPLES
        classes = train.num_classes or 10
        made = embedded.synthetic(str(place.split), count, classes, train.num_channels or 3)
        return dataclasses.replace(made, class_names=tuple(map(str, range(classes))))
    assert place.folder
    if place.builder == "idx":
        return idx.read(place.folder, str(place.split))
    return folder.read(f"{place.folder}/{place.split}" if place.split else place.folder, known)


def held_out(examples: Examples, fraction: float) -> np.ndarray:
    """By a hash of each name, so that adding examples moves none across the split."""
    names = (name.encode(errors="surrogateescape") for name in examples.names)
    hashes = np.fromiter(map(digest, names), np.uint64, len(examples)) / 2.0**64
    held = hashes < fraction
    by_class_then_hash = np.lexsort((hashes, examples.labels))
    starts = np.flatnonzero(np.diff(examples.labels[by_class_then_hash])) + 1
    for members in np.split(by_class_then_hash, starts):
        held[members[0]] = True  # every class is validated...
        held[members[-1]] = False  # ...unless that leaves it nothing to train on
    return held


def _locate(section: Source, builder: str, role: str) -> Location:
    key = f"{role}_dataset"
    if builder == "synthetic":
        return Location(builder, split=role, count=section.num_examples)
    if not section.data_dir:
        if builder in ("auto", "digits"):
            return Location("digits")
        raise UserError(f"{key}.data_dir: the {builder} builder needs it. Set it, or --data_dir.")
    path = absolute(section.data_dir)
    if not files_at(path).is_folder(path):
        problem = "is a file" if files_at(path).exists(path) else "does not exist"
        raise UserError(f"{key}.data_dir: {path} {problem}. Name the folder that holds the data.")
    if builder == "auto":
        builder = "idx" if idx.splits(path) else "folder"
    place = Location(builder, path)
    names = _split_names(place)
    if section.split:
        split = section.split if section.split in names else _usual(names, section.split)
        if not split:
            raise UserError(f"{key}.split: {path} has no {section.split}, only {listing(names)}.")
        return dataclasses.replace(place, split=split)
    split = _usual(names, role) or (_usual(names, "test") if role == "validation" else None)
    if builder == "idx":
        split = split or (names[0] if len(names) == 1 else None)
        if not split:
            raise UserError(
                f"{key}.data_dir: {path} has no IDX files for {role}. Name them like "
                f"train-images-idx3-ubyte and train-labels-idx1-ubyte, or set {key}.split."
            )
    elif not _has_split_folders(path, names):
        split = None
    elif not split:
        raise UserError(f"{key}.data_dir: {path} has no {role} folder. Set {key}.split.")
    return dataclasses.replace(place, split=split)


def _split_names(place: Location) -> list[str]:
    assert place.folder
    return (
        list(idx.splits(place.folder))
        if place.builder == "idx"
        else folder.sub_folders(place.folder)
    )


def _usual(names: Iterable[str], role: str) -> str | None:
    usual = _USUAL_NAMES.get(role, ())
    return next((name for name in names if re.split(r"[-_]", name.lower())[-1] in usual), None)


def _has_split_folders(path: str, names: list[str]) -> bool:
    """A `train` folder that holds only images is a class, beside `bus` and `car`."""
    usual = [split for role in _USUAL_NAMES if (split := _usual(names, role))]
    if len(usual) == len(names):
        return bool(usual)
    return any(len(folder.sub_folders(f"{path}/{split}")) > 1 for split in usual)


def _is_labelled(place: Location) -> bool:
    """Competitions ship a `test` folder without classes, which there is no scoring."""
    return place.builder == "idx" or bool(folder.sub_folders(f"{place.folder}/{place.split}"))


def _check_classes(examples: Examples, stated: int | None) -> None:
    names = examples.class_names
    if len(names) < 2:
        raise UserError(
            f"{examples.origin}: has only the class {names[0]}. Name the folder that holds a "
            "folder for each class."
        )
    if stated not in (None, len(names)):
        raise UserError(
            f"train_dataset.num_classes: is {stated}, but {examples.origin} has {len(names)}: "
            f"{listing(names)}. Remove the key."
        )
