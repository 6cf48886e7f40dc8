"""Finds groups without being told: a patient's scans, and the augmented copies of a photo."""

import collections
import dataclasses
import os
import re

import numpy as np

from classifier.data.account import Account
from classifier.data.examples import Examples
from classifier.data.sources.layouts import folders

_ROBOFLOW = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}")
_AUGMENTATION = (
    r"aug(?:mented)?|orig(?:inal)?|copy|[hv]?flip(?:ped)?(?:lr|ud|tb|[hv])?|mirror(?:ed)?"
    r"|rot(?:ate|ated|ation)?|\d+deg|blur(?:red)?|nois[ey]|bright(?:ness)?|zoom(?:ed)?|crop(?:ped)?"
)
_AUGMENTED_COPY = re.compile(
    rf"(.+?)(?:[-_. ]+(?:{_AUGMENTATION})(?:[-_ ]?\d+)*)+|aug[-_]\d+[-_](.+)", re.IGNORECASE
)
_MAX_COPIES = 50  # More files with one name are different photos, such as `img_blur_1.jpg`.


def with_found_groups(splits: dict[str, Examples], account: Account) -> dict[str, Examples]:
    """Adds the groups that the data shows if the config states none, to hold out whole groups."""
    train = splits["train"]
    if train.groups is not None or train.paths is None:
        return splits
    if len(set(train.facts["patient"].tolist()) - {0}) > 1:
        account.notes.append(
            "The PatientID of the DICOM files is the group, so each patient is on one side of a "
            "split. To use other groups, set group_column or group_pattern."
        )
        return _by_patient(splits)
    groups = _original_photos(train)
    if groups is not None:
        account.notes.append(
            f"The {len(train):,} images are copies of {len(set(groups)):,} photos, judging by "
            "their names. The copies of a photo form a group, which stays on one side of a split."
        )
        return splits | {"train": dataclasses.replace(train, groups=groups)}
    return splits


def _by_patient(splits: dict[str, Examples]) -> dict[str, Examples]:
    """Groups images by patient. A group is named after its first image, since reports show it."""
    name_by_patient = dict[int, str]()
    grouped = {}
    for split, examples in splits.items():
        groups = []
        for patient, name in zip(examples.facts["patient"].tolist(), examples.names, strict=True):
            image = f"{split} image {name}"
            if patient:
                groups.append(name_by_patient.setdefault(patient, f"the patient of {image}"))
            else:
                groups.append(image)
        grouped[split] = dataclasses.replace(examples, groups=np.array(groups, object))
    return grouped


def _original_photos(examples: Examples) -> np.ndarray | None:
    """Returns the photo that each image is a copy of, or None if no photo has copies."""
    names = examples.names.tolist()
    has_classes = examples.labels.ndim == 1
    if has_classes and folders.has_a_folder_for_each_photo(names, len(examples.class_names)):
        return np.array(list(map(os.path.dirname, names)), object)
    stems = [os.path.splitext(name)[0] for name in names]
    originals = list(map(_original_stem, stems))
    counts = collections.Counter(originals)
    all_stems = set(stems)
    copied = {
        original
        for original, stem in zip(originals, stems, strict=True)
        if original != stem
        and 1 < counts[original] <= _MAX_COPIES
        and (original in all_stems or _names_one_photo(original))
    }
    if not copied:
        return None
    pairs = zip(originals, names, strict=True)
    return np.array([original if original in copied else name for original, name in pairs], object)


def _names_one_photo(stem: str) -> bool:
    """Tells whether a stem has a number or a former extension, and so is no class's name.

    `cat_blur_1` is more likely a photo of the class `cat_blur` than a copy of the photo `cat`.
    """
    return bool(re.search(r"\d|_(jpe?g|png)$", os.path.basename(stem), re.IGNORECASE))


def _original_stem(stem: str) -> str:
    """Returns a path's stem without Roboflow's hash, or an augmentation's name such as `_flip`."""
    folder, _, name = stem.rpartition("/")
    match = _ROBOFLOW.fullmatch(name) or _AUGMENTED_COPY.fullmatch(name)
    return os.path.join(folder, next(filter(None, match.groups()))) if match else stem
