"""Finds segmentation masks: images that are paired with photos by name, and have few colours."""

import collections
import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from classifier.data.images import formats
from classifier.data.sources.layouts.tree import within
from classifier.data.split_names import words
from classifier.runtime.files import files_at

T = TypeVar("T")
_WORDS = (
    "mask|seg|segmentation|trimap|gt|gtfine|gtcoarse|groundtruth|truth|label|annotation|anno|matte"
)
_MASK_WORD = re.compile(rf"(?:{_WORDS})s?", re.IGNORECASE)
_MASK_SUFFIX = re.compile(rf"(.+?)([-_. ]?(?:{_WORDS})s?)(?![a-z])", re.IGNORECASE)
_LAST_WORD = re.compile(r"(.+)([-_. ][^\W\d_]+\d?)")
_FIRST_WORD = re.compile(r"([^\W\d_]+[-_. ])(.+)")
_SAMPLED_NAMES, _SAMPLED_PAIRS, _MOST_KINDS = 1000, 7, 30
_MOST_PIXELS, _MOST_BYTES = 64_000_000, 2**26
# The share of an image's pixels that have one of its eight commonest colours.
_LEAST_FLATNESS_OF_MASKS, _MOST_FLATNESS_OF_PHOTOS = 0.9, 0.75


class Kind(NamedTuple):
    """Describes the images whose paths have something in common."""

    pattern: str  # for `exclude`
    is_called_mask: bool


class Masks(NamedTuple):
    """Holds the images of one kind that look like masks."""

    kind: Kind
    paths: list[str]
    example: tuple[str, str]  # a mask, and its photo


def find(images: Sequence[str], root: str, only_called_masks: bool = False) -> list[Masks]:
    """Only a sample is decoded. It is the same one for the same files."""
    sampled = collections.defaultdict[Kind, list[tuple[str, str]]](list)
    for path in _spread(images, _SAMPLED_NAMES):
        for kind, key in _kinds(within(path, root)).items():
            if kind.is_called_mask or not only_called_masks:
                sampled[kind].append((path, key))
    keys = {key for members in sampled.values() for _, key in members}
    by_key = collections.defaultdict[str, list[str]](list)
    for path in images if keys else ():
        for key in keys.intersection(_keys(path)):
            by_key[key].append(path)

    found, taken, tried = list[Masks](), set[str](), 0
    for kind in sorted(sampled, key=lambda kind: (not kind.is_called_mask, kind.pattern[1] == ".")):
        members = [(path, key) for path, key in sampled[kind] if path not in taken]
        some = _spread(members, 20)
        partners = ((path, _partner(path, kind, by_key[key], root)) for path, key in some)
        pairs = [(path, photo) for path, photo in partners if photo and photo not in taken]
        if len(pairs) < max(0.8 * len(some), 3) or (tried := tried + 1) > _MOST_KINDS:
            continue
        if _are_masks_of_photos(_spread(pairs, _SAMPLED_PAIRS)):
            paths = [x for x in images if x not in taken and kind in _kinds(within(x, root))]
            found.append(Masks(kind, paths, pairs[0]))
            taken.update(paths)
    return found


def look_like_masks(paths: Sequence[str]) -> bool:
    some = _spread(paths, _SAMPLED_PAIRS)
    return bool(np.median(list(map(_flatness, some))) >= _LEAST_FLATNESS_OF_MASKS)


def _kinds(name: str) -> dict[Kind, str]:
    """Returns each kind that an image is of, and what its photo would then be called."""
    *folders, file = name.split("/")
    stem, ending = os.path.splitext(file)
    kinds = {Kind(f"*/{each}/*", _is_mask_word(each)): stem for each in folders}
    if ending:
        kinds[Kind(f"*{ending}", False)] = stem
    if match := _MASK_SUFFIX.match(stem):
        kinds[Kind(f"*{match[2]}*", True)] = match[1]
    elif match := _LAST_WORD.fullmatch(stem):
        kinds[Kind(f"*{match[2]}{ending}", False)] = match[1]
    if match := _FIRST_WORD.fullmatch(stem):
        kinds[Kind(f"{match[1]}*", _is_mask_word(match[1]))] = match[2]
    return kinds


@functools.lru_cache(2**14)
def _is_mask_word(name: str) -> bool:
    return any(map(_MASK_WORD.fullmatch, words(name)))


def _keys(path: str) -> Iterator[str]:
    """Yields the file's name, and that name without its last word and without its first."""
    yield (stem := os.path.splitext(path.rpartition("/")[2])[0])
    if match := _LAST_WORD.fullmatch(stem):
        yield match[1]
    if match := _FIRST_WORD.fullmatch(stem):
        yield match[2]


def _partner(path: str, kind: Kind, namesakes: list[str], root: str) -> str | None:
    """Returns the nearest of the namesakes that is of another kind."""
    steps = set(enumerate(path.split("/")))
    nearest = sorted(namesakes, key=lambda other: -len(steps & set(enumerate(other.split("/")))))
    return next((other for other in nearest if kind not in _kinds(within(other, root))), None)


def _are_masks_of_photos(pairs: Sequence[tuple[str, str]]) -> bool:
    masks, photos = zip(*pairs, strict=True)
    if all(_flatness(path) < _LEAST_FLATNESS_OF_MASKS for path in masks[:2]):
        return False  # which spares ordinary photos the rest
    are_photos = np.median(list(map(_flatness, photos))) < _MOST_FLATNESS_OF_PHOTOS
    return bool(are_photos) and look_like_masks(masks)


def _flatness(path: str) -> float:
    """Returns 0 for what Pillow cannot read, such as a scan in DICOM."""
    try:
        with formats.decoders_prepared():
            image = Image.open(io.BytesIO(files_at(path).read_range(path, 0, _MOST_BYTES)))
            image.draft(None, (512, 512))
            if image.width * image.height > _MOST_PIXELS:
                return 0
            pixels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    except Exception:  # Pillow's readers raise errors of many kinds
        return 0
    counts = np.unique(pixels.reshape(64 * 64, -1), axis=0, return_counts=True)[1]
    return float(np.sort(counts)[-8:].sum() / counts.sum())


def _spread(values: Sequence[T], most: int) -> list[T]:
    """Returns a seeded sample. A fixed stride could meet only the photos, or only their masks."""
    places = np.random.RandomState(0).permutation(len(values))[:most]
    return [values[at] for at in sorted(places)]
