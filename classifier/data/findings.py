"""What is wrong with data that can still be trained on."""

import collections
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from classifier.data.examples import Examples
from classifier.errors import listing

RARE_BELOW = 5


def findings(splits: Mapping[str, Examples]) -> Iterator[str]:
    train = splits["train"]
    counts = dict(zip(train.class_names, train.class_counts(), strict=True))
    if empty := [name for name, count in counts.items() if not count]:
        yield f"these classes have no training examples: {listing(empty)}."
    if rare := [f"{name} ({count})" for name, count in counts.items() if 0 < count < RARE_BELOW]:
        yield f"these classes have under {RARE_BELOW} training examples: {listing(rare)}."
    spellings = collections.defaultdict(list)
    for name in train.class_names:
        spellings["".join(name.casefold().split())].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        yield f"these classes differ only in case or spaces: {listing(alike)}."
    for (name, one), (other_name, other) in itertools.combinations(splits.items(), 2):
        _, here, there = np.intersect1d(
            one.facts["digest"], other.facts["digest"], return_indices=True
        )
        if len(here):
            pairs = [f"{one.names[a]} = {other.names[b]}" for a, b in zip(here, there, strict=True)]
            yield (
                f"the same images are in the {name} and {other_name} data, which flatters the "
                f"score: {listing(pairs, 3)}."
            )
    if validation := splits.get("validation"):
        members = zip(validation.environment_names, validation.members(), strict=False)
        if unscored := [name for name, ids in members if not len(ids)]:
            yield f"these environments have no validation examples: {listing(unscored)}."
        later = splits.get("unlabelled")
        if later and later.origin == validation.origin and set(later.names) & set(validation.names):
            yield "the unlabelled data includes validation images, which flatters the score."
    for name, examples in splits.items():
        if pairs := _under_two_labels(examples):
            yield f"the same images have two labels in the {name} data: {listing(pairs, 3)}."


def _under_two_labels(examples: Examples) -> list[str]:
    order = np.lexsort((examples.labels, examples.facts["digest"]))
    digests, labels = examples.facts["digest"][order], examples.labels[order]
    clashes = np.flatnonzero((digests[1:] == digests[:-1]) & (labels[1:] != labels[:-1]))
    return [f"{examples.names[order[at]]} = {examples.names[order[at + 1]]}" for at in clashes]
