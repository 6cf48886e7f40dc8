"""Checks what a person asks for on the page, and makes it one change of the store."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from classifier.data.class_names import MAX_TYPED_CLASSES
from classifier.errors import UserError, listing
from classifier.text import count_images
from classifier.workflows.label.store import LABELLED, Entry, Store
from classifier.workflows.label.vocabulary import Vocabulary

Mark = Literal["skipped", "unusable", "unlabelled"]
_VERBS = {"skipped": "skipping {}", "unusable": "marking {} unusable", "unlabelled": "clearing {}"}


class Decision(NamedTuple):
    """Holds what a person has said about one image: its labels, or else a mark."""

    image: int
    labels: Sequence[str] | None
    mark: Mark | None = None


def decide(store: Store, decisions: Sequence[Decision], key: str | None) -> None:
    """Saves all of the decisions, or none of them. A name that no class has becomes a class."""
    with store.lock:
        vocabulary = store.vocabulary
        entries: dict[int, Entry | None] = {}
        for image, typed_labels, mark in decisions:
            if mark:
                entries[image] = None if mark == "unlabelled" else Entry(mark)
                continue
            labels = []
            for typed in typed_labels or ():
                name = vocabulary.find(vocabulary.current_name(typed))
                if name is None:
                    name = vocabulary.checked(typed)
                    vocabulary = _with_new_class(vocabulary, name)
                labels.append(name)
            if len(labels) != 1 and not vocabulary.has_tags:
                raise UserError(
                    "An image has exactly one class. To give it several labels or none, allow "
                    "tags on the page, or start with --set task=multilabel."
                )
            earlier = store.entries.get(image)
            is_reviewed = bool(earlier and earlier.state == "person")
            entries[image] = Entry("person", tuple(sorted(set(labels))), is_reviewed)
        if entries:
            verb = _VERBS.get(decisions[0].mark or "", "labelling {}")
            store.apply(verb.format(count_images(len(entries))), entries, vocabulary, key)


def add_classes(store: Store, typed_names: Sequence[str]) -> None:
    with store.lock:
        vocabulary = store.vocabulary
        for typed in typed_names:
            if not vocabulary.find(typed):
                vocabulary = _with_new_class(vocabulary, vocabulary.checked(typed))
        if added := vocabulary.names[len(store.vocabulary.names) :]:
            store.apply(f"adding {listing(added, 3)}", {}, vocabulary)


def rename_class(store: Store, old: str, typed: str) -> None:
    """Renames a class, or merges it into the class that already has the new name."""
    with store.lock:
        vocabulary = store.vocabulary
        if old not in vocabulary.names:
            raise UserError(f"There is no class {old!r} any more.")
        existing = vocabulary.find(typed)
        new = existing if existing and existing != old else vocabulary.checked(typed)
        if new == old:
            return
        entries = {}
        for image, entry in store.entries.items():
            if old in entry.labels:
                labels = {new if name == old else name for name in entry.labels}
                entries[image] = entry._replace(labels=tuple(sorted(labels)))
        is_merge = new in vocabulary.names
        description = f"merging {old} into {new}" if is_merge else f"renaming {old} to {new}"
        store.apply(description, entries, vocabulary.with_renamed(old, new))


def allow_tags(store: Store, has_tags: bool) -> None:
    """Switches between one class for each image, and any number of tags."""
    with store.lock:
        if has_tags == store.vocabulary.has_tags:
            return
        vocabulary = store.vocabulary._replace(has_tags=has_tags)
        if has_tags:
            for name in vocabulary.names:
                vocabulary.checked(name)
        labelled = [entry for entry in store.entries.values() if entry.state in LABELLED]
        if not has_tags and (count := sum(len(entry.labels) != 1 for entry in labelled)):
            raise UserError(
                f"There are several tags, or none, on {count_images(count)}. Give each image "
                "exactly one first."
            )
        store.apply("switching to tags" if has_tags else "switching to classes", {}, vocabulary)


def _with_new_class(vocabulary: Vocabulary, name: str) -> Vocabulary:
    if len(vocabulary.names) >= MAX_TYPED_CLASSES:
        raise UserError(f"No class can be added once there are {MAX_TYPED_CLASSES:,}.")
    return vocabulary.with_names([name])
