"""Warns of problems in the data that do not prevent training, such as leaks between splits."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from classifier.data.examples import Examples
from classifier.data.sources.tables.table import is_group_name, marked_split
from classifier.data.splits import Splits
from classifier.errors import listing


def findings(
    splits: Splits, bit_depth: int | None = None, is_cross_validated: bool = False
) -> Iterator[str]:
    """Yields every warning about the data. `bit_depth` is the value in the config.

    For a cross-validated run, `splits` has no validation split.
    """
    yield from splits.account.warnings()
    train = splits["train"]
    yield from train.kind.findings(train.labels, train.class_names)
    yield from _of_shared_images(splits)
    yield from _of_validation(splits)
    if is_cross_validated and train.is_model_labelled.any():
        yield (
            "if the model that gave some of these labels had learnt from the others, the score is "
            "inflated. To be sure, put images that it never saw into a validation split."
        )
    for name, examples in splits.items():
        if pairs := _duplicates_with_two_labels(examples):
            yield f"the same images have two labels in the {name} data: {listing(pairs, 3)}."
    for column in filter(marked_split, train.columns):
        if len(set(train.columns[column])) == 2:
            yield f"if {column} gives the split, set train_dataset.split_column: {column}"
    if train.groups is None:
        yield from _of_likely_group_columns(splits, is_cross_validated)
    else:
        yield from _of_shared_groups(splits, set(train.groups))
    yield from of_bit_depth(splits.values(), bit_depth)


def of_bit_depth(sets: Iterable[Examples], stated: int | None) -> Iterator[str]:
    """Yields a warning if the `stated` bit depth does not fit the values of the 16-bit images."""
    bits = max(int(examples.facts["bits"].max()) for examples in sets)
    if stated and not bits:
        yield "train_dataset.bit_depth: is for 16-bit images, and there are none."
    elif stated and bits > stated:
        yield f"some images use {bits} bits, so bit_depth: {stated} turns parts of them white."
    elif bits and bits < (stated or 16) - 1:
        yield (
            f"the 16-bit images use only {bits} bits, so they come out dark. Set "
            f"train_dataset.bit_depth: {max(bits + bits % 2, 8)}."
        )


def _of_shared_images(splits: Mapping[str, Examples]) -> Iterator[str]:
    """Yields a warning for each pair of splits that have identical files in common."""
    for (name, first), (other_name, second) in itertools.combinations(splits.items(), 2):
        _, in_first, in_second = np.intersect1d(
            first.facts["digest"], second.facts["digest"], return_indices=True
        )
        if len(in_first) and (name, other_name) != ("train", "unlabelled"):
            indices = zip(in_first, in_second, strict=True)
            pairs = [f"{first.names[a]} = {second.names[b]}" for a, b in indices]
            yield (
                f"the same images are in the {name} and {other_name} data, which inflates the "
                f"score: {listing(pairs, 3)}."
            )


def _of_validation(splits: Mapping[str, Examples]) -> Iterator[str]:
    validation = splits.get("validation")
    if not validation:
        return
    members = zip(validation.environment_names, validation.members(), strict=False)
    if empty := [name for name, indices in members if not len(indices)]:
        yield f"these environments have no validation examples: {listing(empty)}."
    unlabelled = splits.get("unlabelled")
    is_same_source = unlabelled and unlabelled.origin == validation.origin
    if unlabelled and is_same_source and set(unlabelled.names) & set(validation.names):
        yield "the unlabelled data includes validation images, which inflates the score."


def _of_shared_groups(splits: Mapping[str, Examples], training_groups: set[str]) -> Iterator[str]:
    for name in ("validation", "test"):
        groups = splits[name].groups if name in splits else None
        if groups is not None and (shared := training_groups & set(groups)):
            yield (
                f"the data's own {name} split shares groups with the training data, which "
                f"inflates the score: {listing(sorted(shared), 3)}."
            )


def _of_likely_group_columns(
    splits: Mapping[str, Examples], is_cross_validated: bool
) -> Iterator[str]:
    """Yields a warning for each column such as `patient_id` whose values cross the split."""
    train = splits["train"]
    for column, values in train.columns.items():
        if not _may_be_group(column, values, train.strata()):
            continue
        training_values = set(values) - {""}
        if is_cross_validated:
            if len(training_values) == np.sum(values != ""):
                continue
            problem = "the folds of the cross-validation share them"
        else:
            held_out = (
                splits["validation"].columns.get(column, ()) if "validation" in splits else ()
            )
            shared = sum(value in training_values for value in held_out)
            if not shared:
                continue
            problem = (
                f"{shared:,} of the {len(held_out):,} validation images share a group with "
                "training images"
            )
        yield (
            f"the column {column} looks like groups, and {problem}, which inflates the score. To "
            f"hold out whole groups, set train_dataset.group_column: {column}"
        )


def _may_be_group(column: str, values: np.ndarray, labels: np.ndarray) -> bool:
    """Tells whether a column looks like groups: by its name, or by many repeating text values.

    A column that only spells the label in another way does not count.
    """
    distinct = set(values)
    pairs = set(zip(values, labels.tolist(), strict=True))
    repeats_label = len(pairs) == len(distinct) <= len(set(labels.tolist()))
    if len(distinct) < 2 or repeats_label:
        return False
    is_text = not all(re.fullmatch(r"[-+\d.,eE]*", value) for value in distinct)
    return is_group_name(column) or (is_text and 20 <= len(distinct) <= len(values) / 2)


def _duplicates_with_two_labels(examples: Examples) -> list[str]:
    """Returns "a = b" for each pair of identical images whose labels differ."""
    order = np.lexsort((examples.strata(), examples.facts["digest"]))
    digests = examples.facts["digest"][order]
    labels = examples.labels[order].reshape(len(order), -1)
    clashes = np.flatnonzero((digests[1:] == digests[:-1]) & (labels[1:] != labels[:-1]).any(1))
    names = examples.names[order]
    return [f"{names[index]} = {names[index + 1]}" for index in clashes]
