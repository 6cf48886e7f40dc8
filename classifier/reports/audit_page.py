"""Prepares the findings and pictures that the audit page's script shows, within a size limit."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from PIL import Image

from classifier.config.tasks import LabelKind
from classifier.evaluation.pictures import data_url
from classifier.text import escape_cell, unescape_cell

_MAX_DATA_BYTES = 19_500_000
_MAX_SECTION_BYTES = 3_500_000  # without the large pictures, which get what the sections leave
_THUMBNAIL_SIDE = 176
_MIN_LARGE_SIDE = 448
_MAX_LARGE_SIDE = 1024
_BYTES_PER_PIXEL = 0.15  # a rough figure for a photo as a JPEG data URL, per pixel of its square


@dataclasses.dataclass(frozen=True)
class AuditedImage:
    """Describes one image of a finding. An unreadable image has only a path and a name."""

    path: str
    name: str
    split: str | None = None
    label: str | None = None  # as in a corrections file
    longer_side: int = 0  # of the original, in pixels
    photo: Callable[[int], Image.Image] | None = None  # returns a copy of at most that side


class Card(NamedTuple):
    """Holds one finding, which is about one image or a pair."""

    images: list[AuditedImage]
    note: str  # for a likely wrong label, the suggested label
    score: float


class Section(NamedTuple):
    """Holds the findings of one kind, most likely first."""

    kind: str
    title: str
    total: int  # how many findings there are, which may be more than the cards
    cards: list[Card]


@dataclasses.dataclass(frozen=True)
class AuditPage:
    """Holds what the audit page shows."""

    data: str  # the data's path, as the user typed it
    image_count: int
    sections: list[Section]
    label_kind: LabelKind
    label_names: Sequence[str]
    # The corrections that already apply, as a path and a label. A label of None excludes the image.
    earlier: Sequence[tuple[str, str | None]] = ()

    @functools.cached_property
    def choices(self) -> list[str]:
        """Returns the classes, tags or targets from which the user may make a new label."""
        if self.label_kind == "numbers":
            return list(self.label_names)
        names = [name for name in self.label_names if _survives_saving(name)]
        if self.label_kind == "classes":
            return names
        # A correction replaces all of an image's tags, so it would remove any that it cannot name.
        can_name_all = len(names) == len(self.label_names) and not any(";" in tag for tag in names)
        return names if can_name_all else []

    def for_script(self) -> dict[str, Any]:
        """Returns the page's JSON data. Cards name their images by path, so each is stored once."""
        images: dict[str, dict[str, Any]] = {}
        cards = {section.kind: _stored_cards(section, images) for section in self.sections}
        data = {
            "labelKind": self.label_kind,
            "choices": self.choices,
            "earlier": [(_escape_path(path), label) for path, label in self.earlier],
            "cards": cards,
            "images": images,
        }
        encoded = json.dumps(data).encode()
        # Taking turns among the sections gives each one's likeliest findings large pictures first.
        ranked = [
            (rank, image)
            for section in self.sections
            for rank, card in enumerate(section.cards[: len(cards[section.kind])])
            for image in card.images
        ]
        ranked.sort(key=lambda item: item[0])
        by_path = {_escape_path(image.path): image for _, image in ranked}
        for path, picture in _large_pictures(by_path, _MAX_DATA_BYTES - len(encoded)).items():
            images[path]["large"] = picture
        # A browser may give all local files one storage, so the ticks are stored under this id.
        return data | {"id": hashlib.sha256(encoded).hexdigest()[:24]}


def _stored_cards(section: Section, images: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns as many of a section's cards as fit, and adds their images to `images`."""
    cards = []
    byte_count = 0
    for card in section.cards:
        if byte_count >= _MAX_SECTION_BYTES:
            break
        paths = [_escape_path(image.path) for image in card.images]
        for path, image in zip(paths, card.images, strict=True):
            if path not in images:
                images[path] = _stored_image(image)
                byte_count += len(json.dumps([path, images[path]]))
        cards.append({"paths": paths, "note": card.note, "score": card.score})
        byte_count += len(json.dumps(cards[-1]))
    return cards


def _stored_image(image: AuditedImage) -> dict[str, Any]:
    return {
        "name": _escape_path(image.name),
        "split": image.split,
        "label": image.label,
        "thumbnail": data_url(image.photo(_THUMBNAIL_SIDE), "jpeg") if image.photo else None,
        "isShrunk": image.longer_side > _THUMBNAIL_SIDE,
    }


def _large_pictures(images: dict[str, AuditedImage], byte_limit: int) -> dict[str, str]:
    """Returns large pictures by path, for as many of the first images as `byte_limit` allows.

    The more images there are, the smaller their pictures.
    """
    photos = {
        path: image.photo
        for path, image in images.items()
        if image.photo and image.longer_side > _THUMBNAIL_SIDE
    }
    affordable_pixels = max(byte_limit, 0) / max(len(photos), 1) / _BYTES_PER_PIXEL
    side = min(max(int(math.sqrt(affordable_pixels)), _MIN_LARGE_SIDE), _MAX_LARGE_SIDE)
    pictures = {}
    for path, photo in photos.items():
        picture = data_url(photo(side), "jpeg")
        byte_limit -= len(picture)
        if byte_limit < 0:
            break
        pictures[path] = picture
    return pictures


def _survives_saving(name: str) -> bool:
    """Tells whether a class or tag is read back unchanged from a corrections file."""
    return name == unescape_cell(escape_cell(_escape_path(name)).strip())


def _escape_path(path: str) -> str:
    """Replaces the bytes of a file name that are not valid UTF-8 with backslash escapes."""
    return path.encode(errors="backslashreplace").decode()
