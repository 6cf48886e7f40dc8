"""A set of labelled images: what every source returns, and all that the pipeline needs."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from classifier.errors import UserError, listing

if TYPE_CHECKING:
    from classifier.data.shards import Shards

MAX_CLASSES = 100_000
FACTS = np.dtype(
    [
        ("stamp", "u8"),  # a file's path, size and time: while that stays, it isn't read again
        ("digest", "u8"),
        ("height", "u4"),
        ("width", "u4"),
        ("channels", "u1"),  # 0 for what is no image
        ("is_converted", "?"),
        ("offset", "i8"),  # the rest is of records only
        ("label", "i8"),
        ("shard_length", "u4"),
    ]
)


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")


@dataclasses.dataclass(frozen=True)
class Examples:
    origin: str  # for messages
    class_names: tuple[str, ...]
    labels: np.ndarray  # int32 [N]
    names: np.ndarray  # str [N]: the path within the data folder, or else the index
    facts: np.ndarray  # FACTS [N]
    images: np.ndarray  # uint8 [N, H, W, C], the files' paths as bytes [N], or places in `shards`
    shards: "Shards | None" = None
    first_label: int | None = None  # what records call the first class
    ignored: int = 0  # the files beside them that are no images
    environment_names: tuple[str, ...] = ()
    environments: np.ndarray | None = None  # int32 [N]

    @classmethod
    def from_pixels(cls, origin: str, pixels: np.ndarray, labels: np.ndarray) -> "Examples":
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
    def is_encoded(self) -> bool:
        return self.images.dtype != np.uint8

    def class_counts(self) -> list[int]:
        return np.bincount(self.labels, minlength=len(self.class_names)).tolist()

    def members(self) -> list[np.ndarray]:
        """The examples of each environment. Without environments, all are one."""
        if self.environments is None:
            return [np.arange(len(self))]
        return [np.flatnonzero(self.environments == i) for i in range(len(self.environment_names))]

    def subset(self, chosen: np.ndarray) -> "Examples":
        columns = (
            "labels",
            "names",
            "facts",
            "images",
            *["environments"] * bool(self.environment_names),
        )
        return dataclasses.replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def labelled_as(self, class_names: Sequence[str]) -> "Examples":
        """Labels go by name, so that a set which lacks a class shifts nothing."""
        ids = {name: index for index, name in enumerate(class_names)}
        present = [self.class_names[label] for label in np.unique(self.labels)]
        if unknown := [name for name in present if name not in ids]:
            raise UserError(
                f"{self.origin}: has classes that the training data lacks: {listing(unknown)}. "
                f"Rename or remove them. The known classes are {listing(class_names)}."
            )
        table = np.array([ids.get(name, -1) for name in self.class_names], np.int32)
        return dataclasses.replace(self, class_names=tuple(class_names), labels=table[self.labels])


def joined(parts: Mapping[str, Examples]) -> Examples:
    """One after another, each as an environment of its name."""
    first, *_ = everything = list(parts.values())
    kinds = {
        (p.images.dtype, p.images.shape[1:], p.shards and p.shards.image_key) for p in everything
    }
    if len(kinds) > 1:
        raise UserError(
            f"{listing(parts)}: these are trained on or scored together, and have to be stored "
            "alike: all as files, all as records, or all as arrays of one size. Rotation makes "
            "files of records, so rotate: [0, 0] may help."
        )
    names = first.class_names
    if any(part.class_names != names for part in everything):
        names = tuple(sorted({name for part in everything for name in part.class_names}))
    images, shards = [], first.shards and dataclasses.replace(first.shards, paths=())
    for part in everything:
        if shards and part.shards:
            images.append(part.images + np.array([len(shards.paths), 0, 0]))
            shards = dataclasses.replace(shards, paths=shards.paths + part.shards.paths)
        else:
            images.append(part.images)
    return dataclasses.replace(
        first,
        origin=listing(dict.fromkeys(part.origin for part in everything), 3),
        class_names=names,
        labels=np.concatenate([part.labelled_as(names).labels for part in everything]),
        names=np.concatenate([part.names for part in everything]),
        facts=np.concatenate([part.facts for part in everything]),
        images=np.concatenate(images),
        shards=shards,
        ignored=sum({part.origin: part.ignored for part in everything}.values()),
        environment_names=tuple(parts),
        environments=np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, everything))),
    )
