"""Chooses the images on which two models are compared. Neither was fitted to any of them."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.data import run_data
from classifier.data.examples import Examples
from classifier.data.labels import NUMBERS
from classifier.data.sources.layouts.finding import NoLabels
from classifier.data.sources.locating import NAME_THE_FOLDER
from classifier.errors import UserError
from classifier.evaluation.copies import NotSearched, find_copies
from classifier.workflows.compare.contestant import HELD_OUT_SPLITS, Contestant

log = logging.getLogger(__name__)
_GROUP_KEYS = ("group_column", "group_pattern")


class Data(NamedTuple):
    """Says where the user's own images are, and how to read them."""

    path: str | None
    given: Any  # a DataFrame or arrays, in place of a path
    image_dir: str | None
    keys: Mapping[str, Any]


class Selection(NamedTuple):
    """Holds the images to compare on, as each model reads them. Both have the same rows."""

    for_old: Examples
    for_new: Examples
    labelled: Examples  # one of the two, whose labels may be of either model's classes
    is_labelled: bool
    left_out: int  # how many images a model was fitted to, with their copies
    notes: list[str]


def from_data(old: Contestant, new: Contestant, data: Data, names: Sequence[str]) -> Selection:
    """Reads the user's data, whose labels may be any of `names`."""
    examples, is_labelled = _read(new if new.run or not old.run else old, new, data, names)
    notes = list[str]()
    is_fitted = old.has_fitted(examples) | new.has_fitted(examples)
    is_fitted |= _are_near_copies([old, new], examples, ~is_fitted, notes)
    kept = _kept(examples, ~is_fitted, "Name images that neither model was trained on.")
    for_old = kept
    if _reads_other_pixels(old, new):
        for_old = _same_rows(_read(old, old, data, names)[0], kept)
    return Selection(for_old, kept, kept, is_labelled, int(is_fitted.sum()), notes)


def held_out_by_both(old: Contestant, new: Contestant, names: Sequence[str]) -> Selection:
    """Returns the images for which both models have a held-out or an out-of-fold answer.

    It also returns the held-out images of any class that only one of the models has.
    """
    advice = "Name labelled images after the two models, to compare them on those."
    reader, other = (new, old) if new.run or not old.run else (old, new)
    try:
        examples = reader.read_held_out()
        by_other = other.read_held_out() if _reads_other_pixels(old, new) else None
    except UserError as error:
        raise UserError(f"{str(error).removesuffix(NAME_THE_FOLDER)} {advice}") from None
    examples = examples.labelled_as(names) if examples.kind is not NUMBERS else examples
    digests = examples.facts["digest"]
    is_wanted = np.isin(digests, reader.digests_of(*HELD_OUT_SPLITS))
    is_fitted = np.zeros(len(examples), bool)
    for each in (old, new):
        is_fitted |= each.has_fitted(examples) & ~each.is_out_of_fold(examples)
    is_fitted &= is_wanted
    notes = list[str]()
    if other.records:
        is_shared = np.isin(digests, other.digests_of(*HELD_OUT_SPLITS))
        if by_other is not None:
            is_shared &= np.isin(digests, by_other.facts["digest"])
        elif examples.labels.ndim == 1:
            known = [name.casefold() for name in other.model.task.class_names]
            is_shared |= np.array([name.casefold() not in known for name in names])[examples.labels]
        if count := int((is_wanted & ~is_fitted & ~is_shared).sum()):
            notes.append(
                f"The run {other.name} has no held-out answer for {count:,} of the images. To use "
                "them too, name them as the data."
            )
        is_wanted &= is_shared
    # `auto` has already searched its held-out images for copies, and keeps copies in one fold.
    unsearched = [each for each in (old, new) if not (each.run and each.run.has_leak_record)]
    for each in unsearched:
        is_open = is_wanted & ~is_fitted & ~each.is_out_of_fold(examples)
        is_fitted |= _are_near_copies([each], examples, is_open, notes)
    kept = _kept(examples, is_wanted & ~is_fitted, advice)
    for_other = kept if by_other is None else _same_rows(by_other, kept)
    for_old, for_new = (for_other, kept) if reader is new else (kept, for_other)
    return Selection(for_old, for_new, kept, True, int(is_fitted.sum()), notes)


def _read(
    reader: Contestant, viewer: Contestant, data: Data, names: Sequence[str]
) -> tuple[Examples, bool]:
    """Reads the data with the columns of `reader`'s run, and with the pixel options of `viewer`.

    Also tells whether the data has labels.
    """
    config = reader.spec.config
    train = config.train_dataset.replace(**viewer.model.preprocessing.pixel_options._asdict())
    spec = dataclasses.replace(
        reader.spec, class_names=list(names), config=config.replace(train_dataset=train)
    )
    source = (reader.run, spec, data.path, data.image_dir, data.given)
    group_keys = {key: getattr(train, key) for key in _GROUP_KEYS if getattr(train, key)}
    if group_keys and not data.keys.keys() & set(_GROUP_KEYS):
        with contextlib.suppress(UserError):  # New data need not have the training data's groups.
            return run_data.read_other_data(*source, {**group_keys, **data.keys}), True
    try:
        return run_data.read_other_data(*source, data.keys), True
    except NoLabels:
        log.info(f"{data.path or 'The data'} is read as images without labels.")
        return run_data.read_unlabelled_data(*source, data.keys), False


def _are_near_copies(
    contestants: Sequence[Contestant], examples: Examples, is_open: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Searches the open examples for copies of training images, and for training groups.

    Returns a mask of what it finds, and adds a note about any training data that it cannot search.
    """
    leaks: list[int] = []
    searched: list[np.ndarray] = []
    for each in contestants:
        trained = each.seen.trained
        if not (each.run and is_open.any()) or any(np.isin(trained, x).all() for x in searched):
            continue
        try:
            leaks += find_copies(each.run, each.spec, examples.subset(is_open)).tolist()
            searched.append(trained)
        except NotSearched as reason:
            notes.append(
                f"For {each.name}, only exact copies of training images are left out, since "
                f"{reason}."
            )
    return is_open & np.isin(examples.facts["digest"], np.array(leaks, np.uint64))


def _kept(examples: Examples, is_kept: np.ndarray, advice: str) -> Examples:
    if not is_kept.any():
        raise UserError(
            f"{examples.origin}: each image was trained on by one of the models, or is not held "
            f"out by both, so none can be fairly scored. {advice}"
        )
    return examples.subset(is_kept)


def _reads_other_pixels(old: Contestant, new: Contestant) -> bool:
    """Tells whether the models convert files differently, as with other `bands`."""
    return old.model.preprocessing.pixel_options != new.model.preprocessing.pixel_options


def _same_rows(examples: Examples, like: Examples) -> Examples:
    """Returns the examples that have the images of `like`, in that order."""
    digests = examples.facts["digest"]
    order = np.argsort(digests, kind="stable")
    return examples.subset(order[np.searchsorted(digests, like.facts["digest"], sorter=order)])
