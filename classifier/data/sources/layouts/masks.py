"""Finds segmentation masks: images that are paired with photos by name, and have few colours."""

import collections
import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from classifier.data.images import formats
from classifier.data.sources.layouts.tree import within
from classifier.data.split_names import words
from classifier.runtime.files import files_at

T = TypeVar("T")
_WORDS = (
    "mask|seg|segmentation|trimap|gt|gtfine|gtcoarse|groundtruth|truth|label|annotation|anno|matte"
)
_MASK_WORD = re.compile(rf"(?:{_WORDS})s?", re.IGNORECASE)
_THUMBNAIL_WORD = re.compile(r"thumb(nail)?s?|previews?")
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
    called: str | None  # "masks" or "thumbnails", if the name says so


class Masks(NamedTuple):
    """Holds the images of one kind that look like masks."""

    kind: Kind
    paths: list[str]
    example: tuple[str, str]  # a mask, and its photo
    role: str  # "masks" or "thumbnails"

    @property
    def is_certain(self) -> bool:
        return self.kind.called == self.role


def find(images: Sequence[str], root: str, only_called_masks: bool = False) -> list[Masks]:
    """Only a sample is decoded. It is the same one for the same files."""
    sampled = collections.defaultdict[Kind, list[tuple[str, str]]](list)
    for path in _spread(images, _SAMPLED_NAMES):
        for kind, key in _kinds(within(path, root)).items():
            if kind.called or not only_called_masks:
                sampled[kind].append((path, key))
    keys = {key for members in sampled.values() for _, key in members}
    by_key = collections.defaultdict[str, list[str]](list)
    for path in images if keys else ():
        for key in keys.intersection(_keys(path)):
            by_key[key].append(path)

    found, taken, tried = list[Masks](), set[str](), 0
    for kind in sorted(sampled, key=lambda kind: (not kind.called, kind.pattern[1] == ".")):
        members = [(path, key) for path, key in sampled[kind] if path not in taken]
        some = _spread(members, 20)
        partners = ((path, _partner(path, kind, by_key[key], root)) for path, key in some)
        pairs = [(path, photo) for path, photo in partners if photo and photo not in taken]
        if len(pairs) < max(0.8 * len(some), 3) or (tried := tried + 1) > _MOST_KINDS:
            continue
        if role := _role_of(_spread(pairs, _SAMPLED_PAIRS)):
            paths = [x for x in images if x not in taken and kind in _kinds(within(x, root))]
            found.append(Masks(kind, paths, pairs[0], role))
            taken.update(paths)
    return found


def look_like_masks(paths: Sequence[str]) -> bool:
    some = _spread(paths, _SAMPLED_PAIRS)
    return bool(np.median(list(map(_flatness, some))) >= _LEAST_FLATNESS_OF_MASKS)


def _kinds(name: str) -> dict[Kind, str]:
    """Returns each kind that an image is of, and what its photo would then be called."""
    *folders, file = name.split("/")
    stem, ending = os.path.splitext(file)
    kinds = {Kind(f"*/{each}/*", _role_in_name(each)): stem for each in folders}
    if ending:
        kinds[Kind(f"*{ending}", None)] = stem
    if match := _MASK_SUFFIX.match(stem):
        kinds[Kind(f"*{match[2]}*", "masks")] = match[1]
    elif match := _LAST_WORD.fullmatch(stem):
        kinds[Kind(f"*{match[2]}{ending}", _role_in_name(match[2]))] = match[1]
    if match := _FIRST_WORD.fullmatch(stem):
        kinds[Kind(f"{match[1]}*", _role_in_name(match[1]))] = match[2]
    return kinds


@functools.lru_cache(2**14)
def _role_in_name(name: str) -> str | None:
    if any(map(_MASK_WORD.fullmatch, words(name))):
        return "masks"
    return "thumbnails" if any(map(_THUMBNAIL_WORD.fullmatch, words(name))) else None


def _keys(path: str) -> Iterator[str]:
    """Yields the file's name, and that name without its last word and without its first."""
    yield (stem := os.path.splitext(path.rpartition("/")[2])[0])
    if match := _LAST_WORD.fullmatch(stem):
        yield match[1]
    if match := _FIRST_WORD.fullmatch(stem):
        yield match[2]


def _partner(path: str, kind: Kind, namesakes: list[str], root: str) -> str | None:
    """Returns the nearest of the namesakes that is of another kind."""
    steps = path.split("/")

    def closeness(other: str) -> tuple[int, int]:
        other_steps = other.split("/")
        return sum(map(str.__eq__, steps, other_steps)), len(set(steps) & set(other_steps))

    nearest = sorted(namesakes, key=closeness, reverse=True)
    return next((other for other in nearest if kind not in _kinds(within(other, root))), None)


def _role_of(pairs: Sequence[tuple[str, str]]) -> str | None:
    if _are_masks_of_photos(pairs):
        return "masks"
    # Two pairs are enough to rule out ordinary photos, which spares decoding the others.
    if any(_is_thumbnail_of(*pair) for pair in pairs[:2]):
        count = sum(_is_thumbnail_of(*pair) for pair in pairs)
        return "thumbnails" if 2 * count > len(pairs) else None
    return None


def _is_thumbnail_of(path: str, original_path: str) -> bool:
    """Tells whether an image is a smaller copy of another, or of the other's centre."""
    try:
        with formats.decoders_prepared():
            copy, original = _open(path), _open(original_path)
            area = original.width * original.height
            if area > _MOST_PIXELS or copy.width * copy.height > area / 2:
                return False
            original.draft(None, (512, 512))
            copy = ImageOps.exif_transpose(copy).convert("L")
            original = ImageOps.exif_transpose(original).convert("L")
    except Exception:  # Pillow's readers raise errors of many kinds
        return False
    small, *candidates = (
        np.asarray(image.resize((8, 8), Image.Resampling.BOX), float)
        for image in (copy, original, ImageOps.fit(original, copy.size))
    )
    error = min(np.sqrt(np.mean((small - candidate) ** 2)) for candidate in candidates)
    return bool(error < 0.3 * small.std())


def _open(path: str) -> Image.Image:
    return Image.open(io.BytesIO(files_at(path).read_range(path, 0, _MOST_BYTES)))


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
            image = _open(path)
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
