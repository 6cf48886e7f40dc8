"""Reads one class for each image. The readers of tags and numbers extend this one."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from classifier.data.account import IGNORED, WrongLabelKind
from classifier.data.examples import Examples
from classifier.data.labels import LabelNames
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import cells, hints
from classifier.data.sources.layouts.layout import NO_LABEL, Item
from classifier.data.sources.layouts.paths import composed
from classifier.data.sources.tables.grid import as_text, is_several
from classifier.errors import UserError, listing

Labels = tuple[LabelNames, np.ndarray]  # the names, and the array for `Examples.labels`
Rows = np.ndarray | Sequence[Any]  # a value, or a list of values, for each image


class ClassReader:
    """Reads class labels. Files and tables use `choose` and `of_items`; arrays use `of_rows`."""

    def choose(self, items: list[Item], context: ReadContext) -> list[Item]:
        """Returns the items to use, one for each image, with their final labels."""
        if not (context.is_unlabelled or context.class_names):
            hints.note_items(items, context.account)
        kept = dict[str, Item]()
        relabel = relabeller(context)
        for item in items:
            table = item.table
            label = "none" if context.is_unlabelled else relabel(item.label)
            if label is None:
                leave_out(item, IGNORED, context)
            elif not label and (not table or table.allows_blank or not table.has_labels):
                context.account.leave_out([item.path], NO_LABEL)
            else:
                check_path(item)
                if not context.is_unlabelled:
                    self._check_label(item, label)
                keep_once(kept, item if item.label == label else item._replace(label=label))
        return list(kept.values())

    def of_items(self, items: list[Item], context: ReadContext) -> Labels:
        """Returns the label names and the label array of the items that `choose` kept."""
        names = in_stated_order({item.label for item in items}, items[0], context)
        ids = {name: index for index, name in enumerate(names)}
        return names, np.array([ids[item.label] for item in items], np.int32)

    def of_rows(
        self, origin: str, rows: Rows, names: LabelNames | None, context: ReadContext
    ) -> Labels:
        """Returns the label names and the label array for one value or one-hot row an image.

        Numeric labels are sorted by value, so that labels from 0 up equal their class ids.
        """
        labels = np.asarray(rows, object if hints.is_ragged(rows) else None)
        is_wide = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
        if is_wide and np.all(labels.sum(1) == 1) and np.all(labels.max(1) == 1):
            labels = labels.argmax(axis=1)
        if labels.size != len(labels) or hints.is_ragged(rows):
            shape = list(labels.shape)
            problem = f"{origin}: has labels of shape {shape}. Give each image one label."
            raise WrongLabelKind(problem, hints.of_lists(rows))
        texts = [as_text(label) for label in labels.ravel().tolist()]
        if not context.class_names:
            context.account.hint = hints.of_texts(texts, may_be_tags=True)
        if "" in texts:
            raise UserError(
                f"{origin}: image {texts.index('')} has no label. Add it, or remove the image."
            )
        names = sorted(set(texts), key=float if labels.dtype.kind in "iuf" else None)
        ids = {name: index for index, name in enumerate(names)}
        return names, np.array([ids[text] for text in texts], np.int32)

    def of_classes(self, examples: Examples) -> Examples:
        """Converts the labels of a source that has only classes to this reader's kind."""
        return examples

    def _check_label(self, item: Item, label: str) -> None:
        if item.table and item.table.label_columns and not item.table.has_yes_no_labels:
            raise UserError(
                f"label_column: the listed columns of {item.table.grid.path} are not all 0 and 1. "
                "Name a single column, or one-hot columns."
            )
        if not label:
            problem = "has no label. Add it, or remove the row, or set ignore_labels: ['']."
            raise UserError(f"{place_of(item)}: {problem}")
        if is_several(item.label) and label == item.label:
            raise UserError(
                f"{place_of(item)}: has several labels: {listing(cells.listed(item.label) or ())}. "
                "An image has one: choose it, or set label_column."
            )


def with_labels(examples: Examples, labels: Labels) -> Examples:
    return dataclasses.replace(examples, class_names=tuple(labels[0]), labels=labels[1])


def relabeller(context: ReadContext) -> Callable[[str], str | None]:
    """Returns a cached function that maps a label to its new name, or to None if it is ignored."""
    known = set(context.class_names or ())
    return functools.cache(lambda label: context.rules.label(composed(label), known))


def place_of(item: Item) -> str:
    """Returns an item's table and line, or else its path, for messages."""
    return item.table.place(item.row) if item.table else item.path


def leave_out(item: Item, reason: str, context: ReadContext) -> None:
    """Records why an item is left out, unless it is a stray file that is not an image."""
    is_image = not item.may_be_non_image or item.path in context.account.reasons
    context.account.leave_out([item.path] if is_image else [], reason)


def check_path(item: Item) -> None:
    if not item.name:
        raise UserError(f"{place_of(item)}: has no path. Add it, or remove the row.")


def keep_once(kept: dict[str, Item], item: Item) -> None:
    """Adds an item to `kept`. Raises an error if its image is there with another label."""
    first = kept.setdefault(item.path, item)
    if first.label == item.label:
        return
    here, there = place_of(item), place_of(first)
    table, _, line = there.rpartition(":")
    if here.startswith(f"{table}:"):
        there = f"on line {line}"
        fix = "remove a row, or list it in `exclude`"
    else:
        there = f"in {os.path.basename(there)}"
        fix = "set data_dir to one of the tables"
    raise UserError(
        f"{here}: {item.name} is {item.label!r} here and {first.label!r} {there}. An image has one "
        f"label: {fix}."
    )


def in_stated_order(present: set[str], first: Item, context: ReadContext) -> LabelNames:
    """Returns the class names that the first item's table declares, or else `present` sorted.

    The declared names are used only if they include all of `present`.
    """
    table = first.table
    stated = table.grid.class_names.get(table.label_name or "", ()) if table else ()
    ordered = dict.fromkeys(context.rules.label(composed(name.strip()), None) for name in stated)
    return [name for name in ordered if name] if present <= set(ordered) else sorted(present)
