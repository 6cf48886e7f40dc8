"""Finds segmentation masks and thumbnails among the photos.

Both are paired with a photo by name. A mask has few colours, and a thumbnail is a smaller copy.
"""

import collections
import contextlib
import functools
import io
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from classifier.data.images import formats
from classifier.data.sources.layouts.tree import within
from classifier.data.split_names import words
from classifier.errors import StorageError
from classifier.runtime.files import files_at

T = TypeVar("T")
Role = Literal["masks", "thumbnails"]

_MASK_WORDS = (
    "mask|seg|segmentation|trimap|gt|gtfine|gtcoarse|groundtruth|truth|label|annotation|anno|matte"
)
_MASK_WORD = re.compile(rf"(?:{_MASK_WORDS})s?", re.IGNORECASE)
_MASK_SUFFIX = re.compile(rf"(.+?)([-_. ]?(?:{_MASK_WORDS})s?)(?![a-z])", re.IGNORECASE)
_THUMBNAIL_WORD = re.compile(r"thumb(nail)?s?|previews?")
_LAST_WORD = re.compile(r"(.+)([-_. ][^\W\d_]+\d?)")
_FIRST_WORD = re.compile(r"([^\W\d_]+[-_. ])(.+)")
_SAMPLED_NAMES = 1000
_SAMPLED_MEMBERS = 20
_DECODED_PAIRS = 7
_MAX_DECODED_FAMILIES = 30
_MAX_PIXELS = 64_000_000
_MAX_BYTES = 2**26
_MIN_FLATNESS_OF_MASKS = 0.9
_MAX_FLATNESS_OF_PHOTOS = 0.75
_MAX_THUMBNAIL_ERROR = 0.3  # as a share of the standard deviation of the thumbnail's pixels


class NameFamily(NamedTuple):
    """Describes the images whose paths share a folder, an extension, a prefix or a suffix."""

    pattern: str  # matches these images as a line of `exclude`
    named_role: Role | None  # what the shared part of the name calls them


class ImagePair(NamedTuple):
    """Holds the path of a possible mask or thumbnail, and the path of its photo."""

    derived: str
    photo: str


class DerivedImages(NamedTuple):
    """Holds a family of images whose pixels look like masks or thumbnails of other images."""

    family: NameFamily
    paths: list[str]
    example: ImagePair
    role: Role

    @property
    def is_certain(self) -> bool:
        """Tells whether the names say the same as the pixels, so that the user is not asked."""
        return self.family.named_role == self.role


def find(images: Sequence[str], root: str, only_named: bool = False) -> list[DerivedImages]:
    """Returns the families of masks and thumbnails among the images under `root`.

    Only a sample is decoded, which is the same for the same files. `only_named` restricts the
    search to images whose name or folder calls them masks or thumbnails.
    """
    sampled = collections.defaultdict[NameFamily, list[tuple[str, str]]](list)
    for path in _sample(images, _SAMPLED_NAMES):
        for family, photo_stem in _families(within(path, root)).items():
            if family.named_role or not only_named:
                sampled[family].append((path, photo_stem))
    wanted_stems = {stem for members in sampled.values() for _, stem in members}
    by_stem = collections.defaultdict[str, list[str]](list)
    for path in images if wanted_stems else ():
        for stem in wanted_stems.intersection(_stems(path)):
            by_stem[stem].append(path)

    results = list[DerivedImages]()
    claimed = set[str]()
    decoded_families = 0
    for family in sorted(sampled, key=_search_order):
        unclaimed = [(path, stem) for path, stem in sampled[family] if path not in claimed]
        members = _sample(unclaimed, _SAMPLED_MEMBERS)
        pairs = []
        for path, stem in members:
            photo = _nearest_photo(path, family, by_stem[stem], root)
            if photo and photo not in claimed:
                pairs.append(ImagePair(path, photo))
        if len(pairs) < max(0.8 * len(members), 3):
            continue
        decoded_families += 1
        if decoded_families > _MAX_DECODED_FAMILIES:
            break
        if role := _role_by_pixels(_sample(pairs, _DECODED_PAIRS)):
            paths = [
                path
                for path in images
                if path not in claimed and family in _families(within(path, root))
            ]
            results.append(DerivedImages(family, paths, pairs[0], role))
            claimed.update(paths)
    return results


def look_like_masks(paths: Sequence[str]) -> bool:
    """Tells whether most of a sample of the images have as few colours as masks have."""
    flatness = [_flatness(path) for path in _sample(paths, _DECODED_PAIRS)]
    return bool(np.median(flatness) >= _MIN_FLATNESS_OF_MASKS)


def _search_order(family: NameFamily) -> tuple[bool, bool]:
    """Puts families with a telling name first, and families that share only an extension last."""
    return not family.named_role, family.pattern[1] == "."


def _families(name: str) -> dict[NameFamily, str]:
    """Returns each family that an image belongs to, with the stem that its photo would have."""
    *folders, file = name.split("/")
    stem, extension = os.path.splitext(file)
    families = {NameFamily(f"*/{folder}/*", _role_by_name(folder)): stem for folder in folders}
    if extension:
        families[NameFamily(f"*{extension}", None)] = stem
    if match := _MASK_SUFFIX.match(stem):
        families[NameFamily(f"*{match[2]}*", "masks")] = match[1]
    elif match := _LAST_WORD.fullmatch(stem):
        families[NameFamily(f"*{match[2]}{extension}", _role_by_name(match[2]))] = match[1]
    if match := _FIRST_WORD.fullmatch(stem):
        families[NameFamily(f"{match[1]}*", _role_by_name(match[1]))] = match[2]
    return families


@functools.lru_cache(2**14)
def _role_by_name(name: str) -> Role | None:
    if any(map(_MASK_WORD.fullmatch, words(name))):
        return "masks"
    return "thumbnails" if any(map(_THUMBNAIL_WORD.fullmatch, words(name))) else None


def _stems(path: str) -> Iterator[str]:
    """Yields the file's stem, the stem without its last word, and the stem without its first."""
    stem = os.path.splitext(path.rpartition("/")[2])[0]
    yield stem
    if match := _LAST_WORD.fullmatch(stem):
        yield match[1]
    if match := _FIRST_WORD.fullmatch(stem):
        yield match[2]


def _nearest_photo(path: str, family: NameFamily, candidates: list[str], root: str) -> str | None:
    """Returns the candidate outside the family whose path has the most in common with `path`."""
    steps = path.split("/")

    def closeness(other: str) -> tuple[int, int]:
        other_steps = other.split("/")
        return sum(map(str.__eq__, steps, other_steps)), len(set(steps) & set(other_steps))

    nearest = sorted(candidates, key=closeness, reverse=True)
    return next((other for other in nearest if family not in _families(within(other, root))), None)


def _role_by_pixels(pairs: Sequence[ImagePair]) -> Role | None:
    """Decodes the pairs to see whether they are masks or thumbnails of their photos.

    The first two pairs are enough to rule out ordinary photos, which spares decoding the rest.
    """
    if any(_flatness(pair.derived) >= _MIN_FLATNESS_OF_MASKS for pair in pairs[:2]):
        are_photos = np.median([_flatness(pair.photo) for pair in pairs]) < _MAX_FLATNESS_OF_PHOTOS
        if are_photos and look_like_masks([pair.derived for pair in pairs]):
            return "masks"
    if any(map(_is_thumbnail, pairs[:2])) and 2 * sum(map(_is_thumbnail, pairs)) > len(pairs):
        return "thumbnails"
    return None


def _is_thumbnail(pair: ImagePair) -> bool:
    """Tells whether an image is a smaller copy of its photo, or of the photo's centre."""
    try:
        with _opened(pair.derived) as copy_file, _opened(pair.photo) as photo_file:
            area = photo_file.width * photo_file.height
            if area > _MAX_PIXELS or copy_file.width * copy_file.height > area / 2:
                return False
            photo_file.draft(None, (512, 512))
            copy = ImageOps.exif_transpose(copy_file).convert("L")
            photo = ImageOps.exif_transpose(photo_file).convert("L")
    except StorageError:
        raise
    except Exception:  # Pillow's readers raise errors of many kinds.
        return False
    small, *candidates = (
        np.asarray(image.resize((8, 8), Image.Resampling.BOX), float)
        for image in (copy, photo, ImageOps.fit(photo, copy.size))
    )
    error = min(np.sqrt(np.mean((small - candidate) ** 2)) for candidate in candidates)
    return bool(error < _MAX_THUMBNAIL_ERROR * small.std())


def _flatness(path: str) -> float:
    """Returns the share of an image's pixels that have one of its eight commonest colours.

    The result is 0 for a file that Pillow cannot read, such as a DICOM scan.
    """
    try:
        with _opened(path) as image:
            image.draft(None, (512, 512))
            if image.width * image.height > _MAX_PIXELS:
                return 0
            pixels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    except StorageError:
        raise
    except Exception:  # Pillow's readers raise errors of many kinds.
        return 0
    counts = np.unique(pixels.reshape(64 * 64, -1), axis=0, return_counts=True)[1]
    return float(np.sort(counts)[-8:].sum() / counts.sum())


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    """Opens an image, without the error that Pillow logs for a TIFF of many bands."""
    tiff_log = logging.getLogger("PIL.TiffImagePlugin")
    silencer = logging.Filter("nothing")
    tiff_log.addFilter(silencer)
    try:
        with formats.decoders_prepared():
            yield Image.open(io.BytesIO(files_at(path).read_range(path, 0, _MAX_BYTES)))
    finally:
        tiff_log.removeFilter(silencer)


def _sample(values: Sequence[T], size: int) -> list[T]:
    """Returns a seeded sample. A fixed stride could meet only the photos, or only their masks."""
    indices = np.random.RandomState(0).permutation(len(values))[:size]
    return [values[index] for index in sorted(indices)]
