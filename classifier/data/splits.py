"""Loads the training, validation and test examples that the dataset sections describe."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from classifier.config.dataset import Datasets, TrainDataset
from classifier.data import environments, grouping, holdout, recovery
from classifier.data.account import Account, WrongLabelKind
from classifier.data.examples import Examples
from classifier.data.images import settling
from classifier.data.sources import evidence, items
from classifier.data.sources.arrays import Unlabelled
from classifier.data.sources.context import BadImages, ReadContext
from classifier.data.sources.locating import Location, locate
from classifier.data.split_names import SPLIT_NAMES
from classifier.data.stored import Stored
from classifier.errors import UserError, listing


class Splits(dict[str, Examples]):
    """Holds the examples of `train` and of any other splits, all with the same classes."""

    def __init__(self, splits: Mapping[str, Examples], context: ReadContext) -> None:
        super().__init__(splits)
        # True if these are the examples that a stored run recorded, and not a fresh reading.
        self.is_recovered = False
        self.account = context.account
        self.given = context.given
        self.corrections = context.rules.applied_corrections()
        table_names = sorted({os.path.basename(path) for path in context.account.tables})
        # A run stores this, so that it can read the same data in the same way again.
        self.stored = context.stored or Stored(table_names, splits["train"].class_names)


def load_splits(
    datasets: Datasets,
    known: np.ndarray | None = None,
    stored: Stored | None = None,
    given: Any = None,
) -> Splits:
    """Reads and checks all the data, and holds out a validation split if the data has none.

    `known` holds the `FACTS` that an earlier start found, so unchanged files are not read again.
    `stored` says how a stored run read this data, and `given` is Python's `data=`.
    """
    context = ReadContext.of(
        datasets.train, known, stored=stored, given=given, labels=datasets.labels
    )
    try:
        loaded = recovery.as_recorded(lambda: _load(datasets, context), datasets, context)
    except UserError as error:
        if not context.account.hint or isinstance(error, BadImages | WrongLabelKind):
            raise
        raise WrongLabelKind(str(error), context.account.hint) from None
    if isinstance(loaded, Splits):
        return loaded
    # The account describes a fresh reading that was discarded, so it starts anew.
    recovered = Splits(loaded, dataclasses.replace(context, account=Account()))
    recovered.is_recovered = True
    return recovered


def _load(datasets: Datasets, context: ReadContext) -> Splits:
    train = datasets.train
    locations = _locate_splits(datasets, context)
    evidence.weigh(locations, context)
    if train.fold or train.cross_validation_folds:  # These take the validation split's place.
        locations.pop("validation", None)
    splits = _read_splits(datasets, locations, context)
    context.rules.check()
    context.account.notes += context.rules.notes()
    context.account.close()
    settling.check_options(splits, context.pixels)
    if not (context.stored and context.stored.has_earlier_rules):
        splits = grouping.with_found_groups(splits, context.account)

    examples = splits["train"]
    # A stored run's `num_classes` was not set by the user, and its fingerprint explains any change.
    _check_classes(examples, None if context.stored else train.num_classes)
    if model_count := int(examples.is_model_labelled.sum()):
        context.account.notes.append(
            f"{model_count:,} of the {len(examples):,} training images were labelled by a model. "
            "They are trained on, and never scored."
        )
    for split in splits.keys() & {"validation", "test"}:
        splits[split] = labelled_by_people(splits[split], split, context.account)
    splits |= divided(examples, train, has_validation="validation" in splits)
    return Splits(_with_classes_of(examples, splits), context)


def divided(examples: Examples, train: TrainDataset, has_validation: bool) -> dict[str, Examples]:
    """Returns the training split, and the validation split if the config takes one from it."""
    if train.max_examples:
        examples = examples.subset(holdout.sample_by_content(examples, train.max_examples))
    if train.cross_validation_folds:
        return {"train": examples, "validation": labelled_by_people(examples, "training")}
    if not train.fold and (has_validation or not train.validation_fraction):
        return {"train": examples}
    linked = holdout.linked(examples, train.duplicates, train.split_by)
    held = ~examples.is_model_labelled
    if train.fold:
        fold_number, fold_count = train.fold
        held &= holdout.folds_of(linked, fold_count) == fold_number - 1
    elif held.any():
        held[held.copy()] = holdout.held_out(linked.for_scoring(), train.validation_fraction)
    if not held.any():
        return {"train": examples}
    is_trained_on = ~holdout.with_whole_groups(linked, held)
    return {"train": examples.subset(is_trained_on), "validation": examples.subset(held)}


def labelled_by_people(examples: Examples, split: str, account: Account | None = None) -> Examples:
    """Returns the examples that may be scored, or raises a UserError if there are none."""
    scored = examples.for_scoring()
    if not len(scored):
        raise UserError(
            f"{examples.origin}: a model gave all of its {split} labels, so they cannot be scored. "
            "Label some images yourself, as with `classifier label`."
        )
    if account and len(scored) < len(examples):
        account.notes.append(
            f"{len(examples) - len(scored):,} {split} images are left out, since a model gave "
            "their labels."
        )
    return scored


def _locate_splits(datasets: Datasets, context: ReadContext) -> dict[str, Location]:
    """Locates the stated datasets, and any validation and test splits beside the training data."""
    training = locate(datasets.train, "train", context)
    labels = set[str]()
    if training.layout and not datasets.train.environments:
        labels = {item.label for item in items.of_split(training.layout, training.split).items}
    with_classes = dataclasses.replace(context, class_names=sorted(labels))
    locations = {"train": training}
    for split, section in datasets.sections.items():
        if split != "train" and section.is_stated:
            locations[split] = locate(section, split, with_classes)
    for split in ("validation", "test"):
        beside = None if split in locations else training.beside(split)
        if beside and not any(beside.is_same(location) for location in locations.values()):
            locations[split] = beside
    return locations


def _read_splits(
    datasets: Datasets, locations: Mapping[str, Location], context: ReadContext
) -> dict[str, Examples]:
    """Reads every split, and reports the unreadable images of all of them in one error."""
    splits = dict[str, Examples]()
    problems = list[str]()
    for split, location in locations.items():
        is_inherited = split != "train" and not datasets.sections[split].is_stated
        try:
            splits[split] = _read(location, split, context, splits.get("train"), is_inherited)
        except BadImages as error:
            problems += error.problems
        except Unlabelled:
            if not is_inherited:
                raise
    if problems:
        raise BadImages(problems)
    return splits


def _read(
    location: Location, split: str, context: ReadContext, train: Examples | None, is_inherited: bool
) -> Examples:
    """Reads one split. `is_inherited` says that it was found beside the training data."""
    if train:
        context = dataclasses.replace(
            context, class_names=train.class_names, first_label=train.first_label
        )
    context = dataclasses.replace(context, is_unlabelled=split == "unlabelled")
    return environments.read(location, split, context, is_inherited)


def _with_classes_of(train: Examples, splits: Mapping[str, Examples]) -> dict[str, Examples]:
    """Returns the splits in the standard order, with labels numbered as the training data's."""
    names = train.class_names
    labelled = {split: splits[split].labelled_as(names) for split in SPLIT_NAMES if split in splits}
    if "unlabelled" in splits:  # Any labels that this data has are never used.
        unlabelled = splits["unlabelled"]
        zeros = np.zeros((len(unlabelled), *train.labels.shape[1:]), train.labels.dtype)
        labelled["unlabelled"] = dataclasses.replace(unlabelled, class_names=names, labels=zeros)
    return labelled


def _check_classes(examples: Examples, stated_count: int | None) -> None:
    names = examples.class_names
    examples.kind.check(examples.labels, names, examples.origin)
    if stated_count not in (None, len(names)):
        raise UserError(
            f"train_dataset.num_classes: is {stated_count}, but {examples.origin} has "
            f"{len(names)}: {listing(names)}. Remove the key."
        )
