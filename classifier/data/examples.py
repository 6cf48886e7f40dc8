"""Defines `Examples`, the labelled images that every source returns and the pipeline reads."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, Self

import farmhash
import numpy as np

from classifier.data.labels import Classes, label_kind_of
from classifier.errors import UserError, listing
from classifier.runtime.files import is_remote
from classifier.runtime.startup import tf

MAX_CLASSES = 100_000
# A table's column of this name says who gave each label, if it has no other values than these.
SOURCE_COLUMN, BY_PERSON, BY_MODEL = "source", "person", "model"
CHECKSUM_BUCKETS = 2**63 - 1
# FACTS is the row type of what indexing learns about each image. A run's manifest stores it.
FACTS = np.dtype(
    [
        # While this hash of a file's path, size and time is unchanged, the file isn't read again.
        ("stamp", "u8"),
        ("digest", "u8"),  # a hash of the image's content
        ("height", "u4"),
        ("width", "u4"),
        ("channels", "u1"),  # 0 if the file is not a readable image
        ("is_converted", "?"),  # whether a converted PNG is decoded in place of the file
        ("offset", "i8"),  # TFRecords only: the record's first byte
        ("label", "i8"),  # TFRecords only: the stored label
        ("shard_length", "u4"),  # TFRecords only: the number of records in the shard
        ("checksum", "i8"),  # what the pipeline verifies each read against; 0 skips the check
        ("bits", "u1"),  # how many bits a 16-bit image's values use; 0 for other images
        ("is_turned", "?"),  # whether the EXIF orientation swaps the stored height and width
        ("traits", "u1"),
        ("patient", "u8"),  # a hash of a DICOM file's patient id; 0 where there is none
    ]
)


class Trait(enum.IntFlag):
    """Says how an image's pixels were made, where that is more than decoding a picture."""

    NONE = 0
    DICOM = 1
    TIFF_VALUES = 2  # read by `tifffile`, and scaled from a value range
    PICTURE_VALUES = 4  # a 16-bit or 32-bit image of another format, scaled from a value range
    SEVERAL_BANDS = 8  # several bands, of which some were chosen
    DATA_IN_ALPHA = 16  # an alpha channel that looks like a measurement
    SCALED = DICOM | TIFF_VALUES | PICTURE_VALUES


def digest(data: bytes) -> int:
    """Returns a 64-bit BLAKE2 hash, which identifies content."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")


def checksum(data: bytes) -> int:
    """Returns a hash that, unlike `digest`, the input pipeline can also compute in its graph."""
    return int(farmhash.Fingerprint64(data)) % CHECKSUM_BUCKETS


class Shards(Protocol):
    """Reads images that are packed into large files.

    An image's place is a row of four integers. The first is the index of the shard in `paths`, and
    the other three depend on the format.
    """

    @property
    def paths(self) -> tuple[str, ...]: ...

    def over(self, paths: tuple[str, ...]) -> Self:
        """Returns a copy of this reader that reads the shards at `paths`."""

    def images_at(self, places: np.ndarray) -> list[bytes]:
        """Returns the encoded files at those places, outside any graph."""

    def read(self, places: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Fetches the examples `ids` in a graph. Returns the raw data, and each id's row in it."""

    def images(self, stored: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Returns the encoded images at `rows` of the raw data that `read` has fetched."""


@dataclasses.dataclass(frozen=True)
class Examples:
    """Holds each image's name, label, facts and place, whatever its source."""

    origin: str  # the name of the data in messages
    class_names: tuple[str, ...]  # the names of the classes, tags or regression targets
    labels: np.ndarray  # classes, tags or numbers; `labels.py` gives the dtype and shape of each
    names: np.ndarray  # str [N]: the path within the data folder, or else the index
    facts: np.ndarray  # FACTS [N]
    images: np.ndarray  # uint8 [N, H, W, C], the files' paths as bytes [N], or places in `shards`
    shards: Shards | None = None
    first_label: int | None = None  # the number that TFRecords store for the first class
    environment_names: tuple[str, ...] = ()
    environments: np.ndarray | None = None  # int32 [N]
    groups: np.ndarray | None = None  # str [N]: images in the same group are held out together
    paths: np.ndarray | None = None  # str [N]: the user's own files, where there are any
    # `columns` holds the other columns of the source's table.
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    is_corrected: np.ndarray | None = None  # bool [N]: whether `corrections` changed the label
    left_out: int = 0  # how many images `corrections` removed

    @classmethod
    def from_pixels(cls, origin: str, pixels: np.ndarray, labels: np.ndarray) -> Examples:
        """Builds examples from arrays. The classes are named "0" up to the largest label."""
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
        """Returns the object that handles this kind of label: classes, tags or numbers."""
        return label_kind_of(self.labels)

    @property
    def is_encoded(self) -> bool:
        """Tells whether the images are files or records to decode, rather than pixel arrays."""
        return self.images.dtype != np.uint8

    @property
    def is_model_labelled(self) -> np.ndarray:
        """Returns a mask of the labels that a model gave. They are trained on, but never scored."""
        sources = self.columns.get(SOURCE_COLUMN)
        if sources is None or not are_label_sources(sources):
            return np.zeros(len(self), bool)
        return np.array([source.lower() == BY_MODEL for source in sources], bool)

    def for_scoring(self) -> Examples:
        """Returns the examples without those that a model labelled."""
        is_model_labelled = self.is_model_labelled
        return self.subset(~is_model_labelled) if is_model_labelled.any() else self

    def have(self, traits: Trait) -> np.ndarray:
        """Returns a mask of the images that have any of `traits`."""
        return self.facts["traits"] & int(traits) != 0

    def local_file(self) -> str | None:
        """Returns a file that the pipeline would read from the local disk, or None if none is."""
        if self.shards:
            paths = map(os.fsdecode, self.shards.paths)
        elif self.is_encoded:
            paths = map(os.fsdecode, self.images)
        else:
            return None
        return next((path for path in paths if not is_remote(path)), None)

    def class_counts(self) -> list[int]:
        return self.kind.counts(self.labels, self.class_names)

    def strata(self) -> np.ndarray:
        """Returns an integer for each example, by which folds and samples are stratified."""
        return self.kind.strata(self.labels)

    def path(self, index: int) -> str:
        """Returns the path by which the user knows an image."""
        return f"{self.origin}/{self.names[index]}" if self.paths is None else self.paths[index]

    def label_text(self, index: int) -> str:
        return self.kind.text(self.labels[index], self.class_names)

    def members(self) -> list[np.ndarray]:
        """Returns each environment's example indices. Without environments, there is one set."""
        if self.environments is None:
            return [np.arange(len(self))]
        return [np.flatnonzero(self.environments == i) for i in range(len(self.environment_names))]

    def subset(self, chosen: np.ndarray) -> Examples:
        """Returns the examples that a mask or an array of indices selects."""
        arrays = {k: v[chosen] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        columns = {name: values[chosen] for name, values in self.columns.items()}
        return dataclasses.replace(self, **arrays, columns=columns)

    def labelled_as(self, class_names: Sequence[str]) -> Examples:
        """Returns the examples with their labels re-indexed to match `class_names`."""
        labels = self.kind.under(self.labels, self.class_names, class_names, self.origin)
        return dataclasses.replace(self, class_names=tuple(class_names), labels=labels)


def are_label_sources(cells: Iterable[str]) -> bool:
    """Tells whether a column's cells say who gave each label, and not where an image is from."""
    return {cell.lower() for cell in set(cells)} <= {BY_PERSON, BY_MODEL, ""}


def joined(subsets: Mapping[str, Examples]) -> Examples:
    """Concatenates the subsets. Each becomes an environment that is named by its key."""
    parts = list(subsets.values())
    first = parts[0]
    storage_kinds = {
        (part.images.dtype, part.images.shape[1:], part.shards and part.shards.over(()))
        for part in parts
    }
    if len(storage_kinds) > 1:
        raise UserError(
            f"{listing(subsets)}: these environments are trained on or scored together, and have "
            "to be stored alike: all as files, all as records, or all as arrays of one size. "
            "Rotation turns records into files, so giving the others rotate: [0, 0] may help."
        )
    names = first.class_names
    if any(part.class_names != names for part in parts):
        names = tuple(sorted({name for part in parts for name in part.class_names}))
    images = []
    shards = first.shards and first.shards.over(())
    for part in parts:
        if shards and part.shards:
            images.append(part.images + np.array([len(shards.paths), 0, 0, 0]))
            shards = shards.over(shards.paths + part.shards.paths)
        else:
            images.append(part.images)
    groups = [part.names if part.groups is None else part.groups for part in parts]
    shared_columns = [name for name in first.columns if all(name in part.columns for part in parts)]
    corrected = [
        np.zeros(len(part), bool) if part.is_corrected is None else part.is_corrected
        for part in parts
    ]
    return dataclasses.replace(
        first,
        is_corrected=np.concatenate(corrected),
        left_out=sum(part.left_out for part in parts),
        origin=listing(dict.fromkeys(part.origin for part in parts), 3),
        class_names=names,
        labels=np.concatenate([part.labelled_as(names).labels for part in parts]),
        names=np.concatenate([part.names for part in parts]),
        facts=np.concatenate([part.facts for part in parts]),
        images=np.concatenate(images),
        shards=shards,
        paths=np.array([part.path(i) for part in parts for i in range(len(part))], object),
        groups=np.concatenate(groups) if any(e.groups is not None for e in parts) else None,
        columns={name: np.concatenate([e.columns[name] for e in parts]) for name in shared_columns},
        environment_names=tuple(subsets),
        environments=np.repeat(np.arange(len(subsets), dtype=np.int32), list(map(len, parts))),
    )
