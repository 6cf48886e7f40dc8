"""The names that people give to their training, validation and test splits."""

import re

ROLES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}


def role_of(name: str) -> str | None:
    """`Train`, `seg_train` and `train_set` are all for training."""
    stem = re.sub(r"[-_ ]?(set|data|images)$", "", name.lower())
    word = re.split(r"[-_ ]", stem)[-1]
    return next((role for role, words in ROLES.items() if word in words), None)
