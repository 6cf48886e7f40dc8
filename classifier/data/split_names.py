"""Recognises the names that people give to their training, validation and test splits."""

import functools
import re

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev", "publictest"),
    "test": ("test", "testing", "t10k", "privatetest"),
}
# These words name a folder that merely holds images, and say nothing about their class.
_GENERIC = (
    "image images img imgs photo photos pic pics picture pictures file files jpg jpeg png data "
    "dataset set split part batch chunk shard fold folder upload uploads input all raw resized"
)
GENERIC_WORDS = frozenset(_GENERIC.split())


def standard_split(name: str) -> str | None:
    """Returns "train", "validation" or "test" if a name ends in a word for that split.

    `Train`, `seg_train` and `train_set` all give "train".
    """
    stem = re.sub(r"[-_ ]?(set|data|images)$", "", name.lower())
    word = re.split(r"[-_ ]", stem)[-1]
    return next((standard for standard, known in SPLIT_NAMES.items() if word in known), None)


def split_in_words(name: str) -> str | None:
    """Returns the split that any word of a name gives, as in `trainLabels` or `2019_Test_Input`.

    A name with words for several splits, such as `train_test`, gives None.
    """
    splits = {split for split, known in SPLIT_NAMES.items() if set(known) & set(words(name))}
    if not splits:
        return standard_split(name)
    return splits.pop() if len(splits) == 1 else None


def split_of_folder(name: str) -> str | None:
    """Returns the split that a folder is named after, ignoring numbers and generic words.

    `test1` and `train_images_v2` are splits, but `train_station` is not.
    """
    rest = [word for word in words(name) if word not in GENERIC_WORDS and len(word) > 1]
    return standard_split(name) or (standard_split(rest[0]) if len(rest) == 1 else None)


def words(name: str) -> list[str]:
    """Splits a name into lower-case words, at digits, punctuation and camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache
def standardized_split(split: str) -> str:
    """Returns a split's standard name, or the name unchanged if it has no standard one."""
    return standard_split(split) or split
