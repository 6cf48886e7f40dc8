"""Applies `ignore_labels`, `rename_labels`, `exclude` and `corrections` to any source."""

import collections
import dataclasses
import fnmatch
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.config.section import nearest
from classifier.data import corrections
from classifier.data.account import EXCLUDED, IGNORED, Account
from classifier.data.corrections import Correction
from classifier.data.examples import Examples
from classifier.data.images.formats import is_image_name
from classifier.data.labels import match_case_insensitively
from classifier.data.sources.layouts.paths import composed, path_components
from classifier.data.sources.layouts.tree import is_under, within
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at
from classifier.text import decode_text

log = logging.getLogger(__name__)


class _AssignedLabel(NamedTuple):
    """Holds a class or tag that a correction gives to an image."""

    row: Correction
    name: str
    is_training: bool  # whether the image is in the training data


class Rules:
    """Renames, relabels and excludes images, and tracks what matched, to report misspellings.

    An "entry" is a normalised path from `exclude` or from the corrections file.

    `is_accepted` says that a stored run was trained with these corrections. They are then applied
    as they were, without the checks that a new run gets.
    """

    def __init__(self, train: TrainDataset, is_accepted: bool = False) -> None:
        self.train = train
        self._is_accepted = is_accepted
        # Both `new_names` and `_changes` map to a new label, or to None to leave images out.
        renames = dict.fromkeys(train.ignore_labels or ()) | (train.rename_labels or {})
        self.new_names = {composed(old): new and composed(new) for old, new in renames.items()}
        self.names_before: Sequence[str] | None = None  # the classes that `apply` first saw
        self._seen_labels = set[str]()
        self._corrections_by_entry = collections.defaultdict[str, list[Correction]](list)
        for row in sorted(_read_corrections(train.corrections), key=lambda row: row.label is None):
            self._corrections_by_entry[_as_entry(row.image)].append(row)
        excluded = list(_read_exclude(train))
        self._excluded_entries = dict.fromkeys(text for text in excluded if not _is_pattern(text))
        self._patterns = {
            text: re.compile(fnmatch.translate(text)) for text in excluded if _is_pattern(text)
        }
        self._matched_patterns = set[str]()
        new_labels = {entry: rows[-1].label for entry, rows in self._corrections_by_entry.items()}
        self._changes = new_labels | self._excluded_entries
        self._original_labels = set[str]()  # the training data's labels before the corrections
        self._assigned_labels = list[_AssignedLabel]()
        self._matches: dict[str, set[str]] = {entry: set() for entry in self._changes}
        self._entries_by_file_name = collections.defaultdict(list)
        for entry in self._matches:
            self._entries_by_file_name[entry.rpartition("/")[2]].append(entry)

    def label(self, label: str, class_names: Collection[str] | None) -> str | None:
        """Returns the label after renaming, or None if the label is ignored.

        If the label is not among the known `class_names`, the rules match it in any letter case.
        """
        if class_names and label not in class_names:
            label = match_case_insensitively(label, self.new_names)
        self._seen_labels.add(label)
        renamed = self.new_names.get(label, label)
        return None if renamed in self.new_names and not self.new_names[renamed] else renamed

    def is_excluded(self, path: str, root: str) -> bool:
        """Tells whether `exclude` or `corrections` leaves out an image of the data at `root`."""
        entries = self._matching_entries(path, root)
        return self.matches_pattern(path, root) or any(
            self._changes[entry] is None for entry in entries
        )

    @property
    def has_patterns(self) -> bool:
        return bool(self._patterns)

    def matches_pattern(self, path: str, root: str) -> bool:
        """Tells whether an `exclude` pattern matches the end of an image's path.

        A pattern is matched against the path within the data, so that a wildcard cannot match a
        folder above the data. Only a pattern that starts with a folder's name may reach higher.
        """
        if not self._patterns:
            return False
        steps = _as_entry(path).split("/")
        inner = _as_entry(_within_data(path, root)).split("/")
        endings = ["/" + "/".join(inner), *("/".join(inner[start:]) for start in range(len(inner)))]
        outer_endings = ["/".join(steps[start:]) for start in range(len(steps) - len(inner))]
        matched = {
            pattern
            for pattern, regex in self._patterns.items()
            if any(map(regex.match, endings))
            or (_starts_with_folder(pattern) and any(map(regex.match, outer_endings)))
        }
        self._matched_patterns |= matched
        return bool(matched)

    def count_left_out(self, paths: Iterable[str], root: str) -> int:
        """Counts the images that `corrections` leaves out and `exclude` does not."""
        if not self._corrections_by_entry:
            return 0
        count = 0
        for path in paths:
            entries = self._matching_entries(path, root)
            is_left_out = any(self._changes[entry] is None for entry in entries)
            if is_left_out and self._excluded_entries.keys().isdisjoint(entries):
                count += 1
        return count

    def corrected(self, examples: Examples, root: str, is_training: bool) -> Examples:
        """Returns the examples with the labels that `corrections` gives."""
        if all(label is None for label in self._changes.values()):
            return examples
        kind = examples.kind
        rows = dict[int, Correction]()
        for index in range(len(examples)):
            for entry in self._matching_entries(examples.path(index), root):
                if self._changes[entry] is not None:
                    rows[index] = self._corrections_by_entry[entry][-1]
        texts = {
            index: self.new_names.get(str(row.label)) or str(row.label)
            for index, row in rows.items()
        }
        for index, row in rows.items():
            try:
                given = kind.names_in(texts[index], examples.class_names)
            except ValueError as error:
                raise UserError(f"{row.place}: {error}. Correct it.") from None
            self._assigned_labels += [_AssignedLabel(row, name, is_training) for name in given]
        if is_training:
            self._original_labels.update(examples.class_names)
        names, labels = kind.corrected(examples.labels, examples.class_names, texts)
        before = examples.labelled_as(names).labels
        is_corrected = (labels != before).reshape(len(labels), -1).any(1)
        return dataclasses.replace(
            examples, class_names=tuple(names), labels=labels, is_corrected=is_corrected
        )

    def applied_corrections(self) -> list[tuple[str, str | None]]:
        """Returns each corrected image's path and its new label, or None if it is left out."""
        return [
            (min(self._matches[entry], default=entry), rows[-1].label)
            for entry, rows in self._corrections_by_entry.items()
        ]

    def notes(self) -> Iterator[str]:
        """Yields a summary of the corrections that matched an image, if any did."""
        applied = [
            label
            for entry, label in self._changes.items()
            if self._matches[entry] and entry not in self._excluded_entries
        ]
        if applied:
            left_out = applied.count(None)
            yield f"Corrections: {len(applied) - left_out:,} relabelled, and {left_out:,} left out."

    def _source_of(self, entry: str) -> str:
        """Returns the config key, or the file and line, that an entry came from."""
        return (
            "train_dataset.exclude"
            if entry in self._excluded_entries
            else self._corrections_by_entry[entry][0].place
        )

    def _matching_entries(self, path: str, root: str) -> list[str]:
        """Returns the entries that name an image, and records each match.

        An entry matches if it is the end of the image's path, or if it is the path that the image
        had before the data folder `root` was moved. An entry may omit the file's extension.
        """
        if not self._matches:
            return []
        whole = _as_entry(path)
        inner = _as_entry(path.removeprefix(os.path.dirname(root)))
        cuts = [0]
        if is_image_name(whole):
            cuts.append(len(whole) - whole.rfind("."))  # the length of the extension
        matching = []
        for cut in cuts:
            cut_whole = whole[: len(whole) - cut]
            cut_inner = inner[: len(inner) - cut]
            for entry in self._entries_by_file_name.get(cut_whole.rpartition("/")[2], ()):
                if f"/{cut_whole}".endswith(f"/{entry}") or entry.endswith(f"/{cut_inner}"):
                    self._matches[entry].add(path)
                    matching.append(entry)
        return matching

    def apply(
        self, examples: Examples, class_names: Collection[str] | None, account: Account
    ) -> Examples:
        """Renames labels and leaves out images, for a source that numbers its images."""
        if not (self.new_names or self._matches or self._patterns):
            return examples
        self.names_before = self.names_before or examples.class_names
        new = [self.label(name, class_names) for name in examples.class_names]
        names, labels, is_wanted = examples.kind.relabelled(examples.labels, new)
        paths = np.array([f"{examples.origin}/{name}" for name in examples.names], object)
        is_excluded = np.array([self.is_excluded(path, examples.origin) for path in paths])
        account.leave_out(paths[~is_wanted], IGNORED)
        account.leave_out(paths[is_excluded], EXCLUDED)
        is_kept = is_wanted & ~is_excluded
        if not is_kept.any():
            raise nothing_left(examples.origin)
        left_out = self.count_left_out(paths, examples.origin)
        relabelled = dataclasses.replace(
            examples, class_names=tuple(names), labels=labels, left_out=left_out
        )
        return relabelled.subset(is_kept)

    def check(self) -> None:
        """Reports entries and labels that are ambiguous or unused. Call it after all splits."""
        for entry, paths in self._matches.items():
            if len(paths) > 1:
                raise UserError(
                    f"{self._source_of(entry)}: {entry} may be {listing(sorted(paths), 3)}. Write "
                    "its path in full."
                )
        if any(self._changes.values()) and not any(self.notes()):
            raise UserError(
                f"train_dataset.corrections: {self.train.corrections} names none of these images. "
                "If their folder has another name now, change it in that file too."
            )
        if not self._is_accepted:
            self._check_corrections()
        if unmatched := [entry for entry, paths in self._matches.items() if not paths]:
            log.warning(
                f"{self._source_of(unmatched[0])}: these name no image: {listing(unmatched, 3)}. "
                "Correct or remove them."
            )
        if unused := [
            pattern for pattern in self._patterns if pattern not in self._matched_patterns
        ]:
            log.warning(
                f"train_dataset.exclude: these match no image: {listing(unused, 3)}. Correct or "
                "remove them."
            )
        rename_targets = set(self.new_names.values())
        for label in [
            name for name in self.new_names if name not in self._seen_labels | rename_targets
        ]:
            key = "rename_labels" if self.new_names[label] else "ignore_labels"
            problem = f"train_dataset.{key}: no image has the label {label!r}."
            if guess := nearest(label, self._seen_labels - set(self.new_names) - rename_targets):
                raise UserError(f"{problem} Did you mean {guess!r}?")
            log.warning(problem)

    def _check_corrections(self) -> None:
        by_image = collections.defaultdict[str, list[Correction]](list)
        for entry, rows in self._corrections_by_entry.items():
            by_image[min(self._matches[entry], default=entry)] += rows
        for rows in by_image.values():
            corrections.check_agree(rows)
        new = {composed(name) for name in self.train.new_labels or ()}
        trained = {name for _, name, is_training in self._assigned_labels if is_training}
        for row, name, _ in self._assigned_labels:
            corrections.check_known(row, name, self._original_labels, new)
            if name not in self._original_labels and name not in trained:
                raise UserError(
                    f"{row.place}: gives the new label {name!r} only to an image that is not "
                    "trained on. Give it to some training images too, or remove the row."
                )
        if unused := sorted(new - trained - self._original_labels):
            raise UserError(
                f"train_dataset.new_labels: no row of train_dataset.corrections gives "
                f"{listing(unused)} to a training image. Remove it."
            )


def nothing_left(origin: str) -> UserError:
    return UserError(
        f"{origin}: ignore_labels and exclude leave none of its images. Check those two keys."
    )


def exclude_file(train: TrainDataset) -> str | None:
    """Returns the file that `exclude` names, unless it is a list, an image or a pattern."""
    stated = train.exclude
    is_file = isinstance(stated, str) and not (is_image_name(stated) or _is_pattern(stated))
    return str(stated) if is_file else None


def _is_pattern(entry: str) -> bool:
    """Tells whether an entry has wildcards. Brackets don't count: many file names have them."""
    return "*" in entry or "?" in entry


def _starts_with_folder(pattern: str) -> bool:
    first, slash, _ = pattern.partition("/")
    return bool(slash) and not _is_pattern(first)


def _within_data(path: str, root: str) -> str:
    """Returns the part of an image's path that is within the data at `root`.

    `root` is a folder, an archive that is unpacked under its own name, or a table.
    """
    if is_under(path, root):
        return within(path, root)
    _, name, inner = path.partition(f"/{os.path.basename(root)}/")
    if name:
        return inner
    parent = os.path.dirname(root)
    return within(path, parent) if is_under(path, parent) else "/".join(path.split("/")[-2:])


def _as_entry(path: str) -> str:
    """Normalises a path for matching. Invalid UTF-8 is escaped, as in this package's outputs."""
    return "/".join(path_components(composed(path.encode(errors="backslashreplace").decode())))


def _read_text(key: str, path: str, fix: str) -> str:
    try:
        data = files_at(path).read(path)
    except OSError as error:
        raise UserError(
            f"train_dataset.{key}: cannot read {path}: {error.strerror}. {fix}"
        ) from None
    return decode_text(data, path, "Save it as UTF-8.").lstrip("\ufeff")


def _read_exclude(train: TrainDataset) -> Iterator[str]:
    """Yields the normalised paths and patterns of `exclude`, or of the file that it names."""
    entries = (train.exclude,) if isinstance(train.exclude, str) else train.exclude or ()
    if file := exclude_file(train):
        entries = tuple(
            _read_text("exclude", file, "Name a file with a path on each line.").splitlines()
        )
        if entries and entries[0].startswith(",".join(corrections.COLUMNS)):
            raise UserError(
                f"train_dataset.exclude: {file} is a corrections file. Instead, name {file} in "
                "train_dataset.corrections."
            )
    for entry in (text.strip().strip('"') for text in entries):
        if normalised := _as_entry(absolute(entry) if entry.startswith("..") else entry):
            yield normalised


def _read_corrections(path: str | None) -> list[Correction]:
    return corrections.parse(_read_text("corrections", path, corrections.FIX), path) if path else []
