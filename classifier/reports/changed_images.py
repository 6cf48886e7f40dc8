"""Prepares the pictures of `compare`'s page: the images on which the two models disagree."""

from collections.abc import Iterator
from typing import NamedTuple

from classifier.evaluation import pictures
from classifier.evaluation.comparison import Change, Comparison

_MAX_CARDS = 60  # in each section
_PICTURE_SIDE = 200


class Card(NamedTuple):
    """Holds one image, as a data URL, and its answers."""

    change: Change
    name: str
    picture: str


class Section(NamedTuple):
    """Holds the first cards of one kind of change."""

    kind: str
    title: str
    total: int
    cards: list[Card]


def sections(comparison: Comparison, bit_depth: int | None) -> Iterator[Section]:
    """Yields a section for each kind of change that occurs."""
    examples = comparison.examples
    titles = {
        "broken": "Worse in the new model",
        "fixed": "Better in the new model",
        "changed": "Wrong in both, in different ways" if comparison.test else "Disagreements",
    }

    def card(change: Change) -> Card:
        photo = pictures.photo_of(examples, change.row, _PICTURE_SIDE, bit_depth)
        return Card(change, examples.names[change.row], pictures.data_url(photo, "jpeg"))

    for kind, title in titles.items():
        if changes := [change for change in comparison.changes if change.kind == kind]:
            yield Section(kind, title, len(changes), list(map(card, changes[:_MAX_CARDS])))
