"""The names that people give to their training, validation and test splits."""

import functools
import re

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev", "publictest"),
    "test": ("test", "testing", "t10k", "privatetest"),
}
# What people call a folder that merely holds images.
_HOLDERS = (
    "image images img imgs photo photos pic pics picture pictures file files jpg jpeg png data "
    "dataset set split part batch chunk shard fold folder upload uploads input all raw resized"
)
HOLDER_WORDS = frozenset(_HOLDERS.split())


def standard_split(name: str) -> str | None:
    """`Train`, `seg_train` and `train_set` are all for training."""
    stem = re.sub(r"[-_ ]?(set|data|images)$", "", name.lower())
    word = re.split(r"[-_ ]", stem)[-1]
    return next((standard for standard, words in SPLIT_NAMES.items() if word in words), None)


def split_among(name: str) -> str | None:
    """The one split that any of its words names, as in `trainLabels` or `2019_Test_Input`."""
    found = {split for split, known in SPLIT_NAMES.items() if set(known) & set(words(name))}
    return found.pop() if len(found) == 1 else standard_split(name) if not found else None


def split_of_folder(name: str) -> str | None:
    """`test1` and `train_images_v2` are splits, but `train_station` is not."""
    rest = [word for word in words(name) if word not in HOLDER_WORDS and len(word) > 1]
    return standard_split(name) or (standard_split(rest[0]) if len(rest) == 1 else None)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache
def spelt_once(split: str) -> str:
    return standard_split(split) or split
