"""A set of labelled images: what every source returns, and all that the pipeline needs."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import farmhash
import numpy as np

from classifier.data.labels import Classes, label_kind_of
from classifier.errors import UserError, listing
from classifier.runtime.files import is_remote
from classifier.runtime.startup import tf

MAX_CLASSES = 100_000
CHECKSUM_BUCKETS = 2**63 - 1
FACTS = np.dtype(
    [
        ("stamp", "u8"),  # a file's path, size and time: while that stays, it isn't read again
        ("digest", "u8"),
        ("height", "u4"),
        ("width", "u4"),
        ("channels", "u1"),  # 0 for what is no image
        ("is_converted", "?"),
        ("offset", "i8"),  # these three are of records only
        ("label", "i8"),
        ("shard_length", "u4"),
        ("checksum", "i8"),  # for the pipeline to verify what it reads; 0 where it need not
        ("bits", "u1"),  # that the values of a 16-bit image use; 0 for other images
        ("is_turned", "?"),  # the file stores its height and width the other way round
        ("traits", "u1"),
        ("patient", "u8"),  # a hash of a DICOM file's patient id; 0 where there is none
    ]
)


class Trait(enum.IntFlag):
    """Says how an image's pixels were made, where that is more than decoding a picture."""

    NONE = 0
    DICOM = 1
    TIFF_VALUES = 2  # read by `tifffile`, and scaled from a range
    PICTURE_VALUES = 4  # the same for a deep image of another format
    SEVERAL_BANDS = 8  # and some of them were chosen
    DATA_IN_ALPHA = 16  # what is marked as its transparency looks like a measurement
    SCALED = DICOM | TIFF_VALUES | PICTURE_VALUES


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")


def checksum(data: bytes) -> int:
    """Returns a hash that, unlike `digest`, the input pipeline can also compute in its graph."""
    return int(farmhash.Fingerprint64(data)) % CHECKSUM_BUCKETS


class Shards(Protocol):
    """Reads images that are packed into large files. A place is four numbers, its shard first."""

    @property
    def paths(self) -> tuple[str, ...]: ...

    def over(self, paths: tuple[str, ...]) -> Self:
        """The same reader, for other files."""

    def images_at(self, places: np.ndarray) -> list[bytes]:
        """Returns the encoded files at those places, outside any graph."""

    def read(self, places: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """What is stored of these examples, and where in that each of them is."""

    def images(self, stored: tf.Tensor, rows: tf.Tensor) -> tf.Tensor: ...


@dataclasses.dataclass(frozen=True)
class Examples:
    """Holds each image's name, label, facts and place, whatever its source."""

    origin: str  # for messages
    class_names: tuple[str, ...]  # or those of the tags or targets
    labels: np.ndarray  # of one of the kinds in `labels.py`
    names: np.ndarray  # str [N]: the path within the data folder, or else the index
    facts: np.ndarray  # FACTS [N]
    images: np.ndarray  # uint8 [N, H, W, C], the files' paths as bytes [N], or places in `shards`
    shards: Shards | None = None
    first_label: int | None = None  # what records call the first class
    environment_names: tuple[str, ...] = ()
    environments: np.ndarray | None = None  # int32 [N]
    groups: np.ndarray | None = None  # str [N]: the images of one are held out together
    paths: np.ndarray | None = None  # str [N]: the user's own files, where there are any
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # a table's others
    is_corrected: np.ndarray | None = None  # bool [N]: whether `corrections` changed the label
    left_out: int = 0  # images that `corrections` removed

    @classmethod
    def from_pixels(cls, origin: str, pixels: np.ndarray, labels: np.ndarray) -> Examples:
        """Classes are the numbers up to the largest label, so that a class's id is its name."""
        facts = np.zeros(len(pixels), FACTS)
        facts["height"], facts["width"], facts["channels"] = pixels.shape[1:]
        facts["digest"] = np.array([digest(image.tobytes()) for image in pixels], np.uint64)
        class_names = tuple(map(str, range(int(labels.max()) + 1)))
        names = np.array([str(index) for index in range(len(pixels))], object)
        return cls(origin, class_names, labels.astype(np.int32), names, facts, pixels)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def kind(self) -> Classes:
        return label_kind_of(self.labels)

    @property
    def is_encoded(self) -> bool:
        return self.images.dtype != np.uint8

    def have(self, traits: Trait) -> np.ndarray:
        """Returns whether each image has any of those traits."""
        return self.facts["traits"] & int(traits) != 0

    def local_file(self) -> str | None:
        """One that the pipeline would read from this machine's disk, if there is any."""
        paths = self.shards.paths if self.shards else self.images if self.is_encoded else ()
        return next((path for path in map(os.fsdecode, paths) if not is_remote(path)), None)

    def class_counts(self) -> list[int]:
        return self.kind.counts(self.labels, self.class_names)

    def strata(self) -> np.ndarray:
        return self.kind.strata(self.labels)

    def path(self, index: int) -> str:
        """What its owner knows the image by."""
        return f"{self.origin}/{self.names[index]}" if self.paths is None else self.paths[index]

    def label_text(self, index: int) -> str:
        return self.kind.text(self.labels[index], self.class_names)

    def members(self) -> list[np.ndarray]:
        """The examples of each environment. Without environments, all are one."""
        if self.environments is None:
            return [np.arange(len(self))]
        return [np.flatnonzero(self.environments == i) for i in range(len(self.environment_names))]

    def subset(self, chosen: np.ndarray) -> Examples:
        arrays = {k: v[chosen] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        columns = {name: values[chosen] for name, values in self.columns.items()}
        return dataclasses.replace(self, **arrays, columns=columns)

    def labelled_as(self, class_names: Sequence[str]) -> Examples:
        labels = self.kind.under(self.labels, self.class_names, class_names, self.origin)
        return dataclasses.replace(self, class_names=tuple(class_names), labels=labels)


def joined(subsets: Mapping[str, Examples]) -> Examples:
    """One after another, each as an environment of its name."""
    first, *_ = everything = list(subsets.values())
    kinds = {
        (p.images.dtype, p.images.shape[1:], p.shards and p.shards.over(())) for p in everything
    }
    if len(kinds) > 1:
        raise UserError(
            f"{listing(subsets)}: these are trained on or scored together, and have to be stored "
            "alike: all as files, all as records, or all as arrays of one size. Rotation makes "
            "files of records, so rotate: [0, 0] may help."
        )
    names = first.class_names
    if any(each.class_names != names for each in everything):
        names = tuple(sorted({name for each in everything for name in each.class_names}))
    images, shards = [], first.shards and first.shards.over(())
    for each in everything:
        if shards and each.shards:
            images.append(each.images + np.array([len(shards.paths), 0, 0, 0]))
            shards = shards.over(shards.paths + each.shards.paths)
        else:
            images.append(each.images)
    groups = [each.names if each.groups is None else each.groups for each in everything]
    shared = [name for name in first.columns if all(name in each.columns for each in everything)]
    corrected = [
        np.zeros(len(each), bool) if each.is_corrected is None else each.is_corrected
        for each in everything
    ]
    return dataclasses.replace(
        first,
        is_corrected=np.concatenate(corrected),
        left_out=sum(each.left_out for each in everything),
        origin=listing(dict.fromkeys(each.origin for each in everything), 3),
        class_names=names,
        labels=np.concatenate([each.labelled_as(names).labels for each in everything]),
        names=np.concatenate([each.names for each in everything]),
        facts=np.concatenate([each.facts for each in everything]),
        images=np.concatenate(images),
        shards=shards,
        paths=np.array([each.path(i) for each in everything for i in range(len(each))], object),
        groups=np.concatenate(groups) if any(e.groups is not None for e in everything) else None,
        columns={name: np.concatenate([e.columns[name] for e in everything]) for name in shared},
        environment_names=tuple(subsets),
        environments=np.repeat(np.arange(len(subsets), dtype=np.int32), list(map(len, everything))),
    )
