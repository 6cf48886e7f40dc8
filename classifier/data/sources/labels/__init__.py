"""Parses labels as people write them into the classes, tags or numbers of `data/labels.py`."""

from classifier.data.sources.labels import classes, numbers, tags
from classifier.data.sources.labels.classes import ClassReader

READERS: dict[str, ClassReader] = {
    "classes": classes.ClassReader(),
    "tags": tags.TagReader(),
    "numbers": numbers.NumberReader(),
}
