"""Groups that the data shows by itself: a patient's scans, and the augmented copies of a photo."""

import collections
import dataclasses
import os
import re

import numpy as np

from classifier.data.account import Account
from classifier.data.examples import Examples
from classifier.data.sources.layouts import folders

_ROBOFLOW = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}")
_CHANGE = (
    r"aug(?:mented)?|orig(?:inal)?|copy|[hv]?flip(?:ped)?(?:lr|ud|tb|[hv])?|mirror(?:ed)?"
    r"|rot(?:ate|ated|ation)?|\d+deg|blur(?:red)?|nois[ey]|bright(?:ness)?|zoom(?:ed)?|crop(?:ped)?"
)
_CHANGED_COPY = re.compile(
    rf"(.+?)(?:[-_. ]+(?:{_CHANGE})(?:[-_ ]?\d+)*)+|aug[-_]\d+[-_](.+)", re.IGNORECASE
)
_MOST_COPIES = 50  # more files with one name are different photos, such as `img_blur_1.jpg`


def with_found_groups(splits: dict[str, Examples], account: Account) -> dict[str, Examples]:
    """Gives groups to splits that have none stated, so that no hold-out cuts through one."""
    train = splits["train"]
    if train.groups is not None or train.paths is None:
        return splits
    if len(set(train.facts["patient"].tolist()) - {0}) > 1:
        account.notes.append(
            "The PatientID of the DICOM files is the group, so each patient is on one side of a "
            "split. group_column or group_pattern takes its place."
        )
        return _by_patient(splits)
    if (groups := _photos(train)) is not None:
        account.notes.append(
            f"The {len(train):,} images are copies of {len(set(groups)):,} photos, by their names. "
            "Each photo is a group, on one side of a split."
        )
        return splits | {"train": dataclasses.replace(train, groups=groups)}
    return splits


def _by_patient(splits: dict[str, Examples]) -> dict[str, Examples]:
    """A group is called after its first image, since reports show groups' names."""
    called, found = dict[int, str](), {}
    for split, examples in splits.items():
        pairs = zip(examples.facts["patient"].tolist(), examples.names, strict=True)
        groups = [
            called.setdefault(patient, f"the patient of {split} image {name}")
            if patient
            else f"{split} image {name}"
            for patient, name in pairs
        ]
        found[split] = dataclasses.replace(examples, groups=np.array(groups, object))
    return found


def _photos(examples: Examples) -> np.ndarray | None:
    """Returns the photo that each image is a copy of, or None if none has copies."""
    names = examples.names.tolist()
    is_of_classes = examples.labels.ndim == 1
    if is_of_classes and folders.has_one_for_each_photo(names, len(examples.class_names)):
        return np.array(list(map(os.path.dirname, names)), object)
    stems = [os.path.splitext(name)[0] for name in names]
    originals = list(map(_original, stems))
    counts = collections.Counter(originals)
    copied = {
        x
        for x, stem in zip(originals, stems, strict=True)
        if x != stem and 1 < counts[x] <= _MOST_COPIES
    }
    # Without a number of its own, `cat_blur_1` is more likely a photo of the class `cat_blur`.
    photos = set(stems)
    copied = {
        x
        for x in copied
        if x in photos or re.search(r"\d|_(jpe?g|png)$", os.path.basename(x), re.IGNORECASE)
    }
    if not copied:
        return None
    return np.array(
        [x if x in copied else name for x, name in zip(originals, names, strict=True)], object
    )


def _original(stem: str) -> str:
    folder, _, name = stem.rpartition("/")
    match = _ROBOFLOW.fullmatch(name) or _CHANGED_COPY.fullmatch(name)
    return os.path.join(folder, next(filter(None, match.groups()))) if match else stem
