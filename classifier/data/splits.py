"""From the dataset sections to training, validation and test examples."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from classifier.config.dataset import Datasets
from classifier.data import environments, grouping, recovery
from classifier.data.account import Account, OtherKind
from classifier.data.examples import Examples
from classifier.data.holdout import folds_of, held_out, with_linked
from classifier.data.images import settling
from classifier.data.sources import evidence, items
from classifier.data.sources.arrays import Unlabelled
from classifier.data.sources.context import BadImages, ReadContext
from classifier.data.sources.locating import Location, locate
from classifier.data.split_names import SPLIT_NAMES
from classifier.data.stored import Stored
from classifier.errors import UserError, listing


class Splits(dict[str, Examples]):
    """Holds `train`, and the other splits that there are, all with the same classes."""

    def __init__(
        self, splits: Mapping[str, Examples], context: ReadContext, is_held_out: bool
    ) -> None:
        super().__init__(splits)
        self.is_held_out = is_held_out  # whether the validation split is of our making
        self.is_recovered = False  # whether these are a stored run's, and not today's reading
        self.account, self.given = context.account, context.given
        self.corrections = context.rules.in_force()
        found = sorted({os.path.basename(path) for path in context.account.tables})
        # This is for reading the same data again.
        self.stored = context.stored or Stored(found, splits["train"].class_names)


def load_splits(
    datasets: Datasets,
    known: np.ndarray | None = None,
    stored: Stored | None = None,
    given: Any = None,
) -> Splits:
    """`known` are the FACTS of an earlier start, and `given` is Python's `data=`."""
    context = ReadContext.of(
        datasets.train, known, stored=stored, given=given, labels=datasets.labels
    )
    try:
        found = recovery.as_recorded(lambda: _load(datasets, context), datasets, context)
    except UserError as error:
        if not context.account.hint or isinstance(error, BadImages | OtherKind):
            raise
        raise OtherKind(str(error), context.account.hint) from None
    if not isinstance(found, Splits):
        forgetting = dataclasses.replace(
            context, account=Account()
        )  # what today's reading left out
        found = Splits(found, forgetting, is_held_out=False)
        found.is_recovered = True
    return found


def _load(datasets: Datasets, context: ReadContext) -> Splits:
    sections = datasets.sections
    train = sections.pop("train")
    places = {"train": (home := locate(train, "train", context))}
    listed = (
        items.of_split(home.layout, home.split).items
        if home.layout and not train.environments
        else []
    )
    expecting = dataclasses.replace(context, class_names=sorted({item.label for item in listed}))
    places |= {split: locate(s, split, expecting) for split, s in sections.items() if s.is_stated}
    found_beside = []
    for split in ("validation", "test"):
        beside = None if split in places else home.beside(split)
        if beside and not any(beside.is_same(place) for place in places.values()):
            places[split] = beside
            found_beside.append(split)
    evidence.weigh(places, context)
    if train.fold:  # which takes the place of a validation split
        places.pop("validation", None)

    splits, problems = dict[str, Examples](), list[str]()
    for split, place in places.items():
        try:
            splits[split] = _read(place, split, context, splits.get("train"), split in found_beside)
        except BadImages as bad:  # the other splits' are named with them
            problems += bad.problems
        except Unlabelled:
            if split == "train" or sections[split].is_stated:
                raise
    if problems:
        raise BadImages(problems)
    context.rules.check()
    context.account.notes += context.rules.notes()
    context.account.close()
    settling.check_options(splits, context.pixels)
    if not (context.stored and context.stored.has_earlier_rules):
        splits = grouping.with_found_groups(splits, context.account)
    examples = splits["train"]
    # A stored run's `num_classes` is ours, and its fingerprint tells better what has changed.
    _check_classes(examples, None if context.stored else train.num_classes)
    linked = with_linked(examples, train.duplicates or ())
    if train.fold:
        held = folds_of(linked, train.fold[1]) == train.fold[0] - 1
    else:
        held = held_out(linked, 0 if "validation" in splits else train.validation_fraction)
    if held.any():
        splits |= {"train": examples.subset(~held), "validation": examples.subset(held)}
    names = examples.class_names
    labelled = {split: splits[split].labelled_as(names) for split in SPLIT_NAMES if split in splits}
    if "unlabelled" in splits:  # whatever labels it has are never used
        zeros = np.zeros(
            (len(splits["unlabelled"]), *examples.labels.shape[1:]), examples.labels.dtype
        )
        labelled["unlabelled"] = dataclasses.replace(
            splits["unlabelled"], class_names=names, labels=zeros
        )
    return Splits(labelled, context, is_held_out=bool(held.any()))


def _read(
    place: Location, split: str, context: ReadContext, train: Examples | None, is_inherited: bool
) -> Examples:
    if train:
        context = dataclasses.replace(
            context, class_names=train.class_names, first_label=train.first_label
        )
    context = dataclasses.replace(context, is_unlabelled=split == "unlabelled")
    return environments.read(place, split, context, is_inherited)


def _check_classes(examples: Examples, stated: int | None) -> None:
    names = examples.class_names
    examples.kind.check(examples.labels, names, examples.origin)
    if stated not in (None, len(names)):
        raise UserError(
            f"train_dataset.num_classes: is {stated}, but {examples.origin} has {len(names)}: "
            f"{listing(names)}. Remove the key."
        )
