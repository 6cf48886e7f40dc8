"""`ignore_labels`, `rename_labels`, `exclude` and `corrections`, for the examples of any source."""

import collections
import dataclasses
import fnmatch
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.config.section import nearest
from classifier.data import corrections
from classifier.data.account import EXCLUDED, IGNORED, Account
from classifier.data.corrections import Correction
from classifier.data.examples import Examples
from classifier.data.images.formats import is_image_name
from classifier.data.labels import spelt_as
from classifier.data.sources.layouts.paths import composed, steps_of
from classifier.data.sources.layouts.tree import is_under, within
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at
from classifier.text import decode_text

log = logging.getLogger(__name__)


class Rules:
    """Applies those keys, and notes what they met, so that a misspelling is not lost.

    `is_accepted` says that a stored run was trained with these corrections. They are then applied
    as they were, without the checks of a first start.
    """

    def __init__(self, train: TrainDataset, is_accepted: bool = False) -> None:
        self.train, self._is_accepted = train, is_accepted
        self.new_names = {
            composed(old): new and composed(new)
            for old, new in (
                dict.fromkeys(train.ignore_labels or ()) | (train.rename_labels or {})
            ).items()
        }
        self.names_before: Sequence[str] | None = None  # the classes of the first numbered source
        self._labels = set[str]()
        self._rows = collections.defaultdict[str, list[Correction]](list)  # by line
        for row in sorted(_corrections(train.corrections), key=lambda row: row.label is None):
            self._rows[_as_line(row.image)].append(row)
        excluded = list(_excluded(train))
        self._exclude = dict.fromkeys(line for line in excluded if not _is_pattern(line))
        self._patterns = {x: re.compile(fnmatch.translate(x)) for x in excluded if _is_pattern(x)}
        self._matched_patterns = set[str]()
        # None leaves the image out.
        self._changes = {line: rows[-1].label for line, rows in self._rows.items()} | self._exclude
        self._usual_labels = set[str]()  # of the training data, before the corrections
        self._given_labels = list[tuple[Correction, str, bool]]()  # and whether in training data
        self._matches: dict[str, set[str]] = {line: set() for line in self._changes}
        self._by_name = collections.defaultdict(list)
        for line in self._matches:
            self._by_name[line.rpartition("/")[2]].append(line)

    def label(self, label: str, class_names: Collection[str] | None) -> str | None:
        """None if it is ignored. Beside known `class_names`, letter case makes no difference."""
        if class_names and label not in class_names:
            label = spelt_as(label, self.new_names)
        self._labels.add(label)
        renamed = self.new_names.get(label, label)
        return None if renamed in self.new_names and not self.new_names[renamed] else renamed

    def is_excluded(self, path: str, root: str) -> bool:
        lines = self._lines_of(path, root)
        return self.matches_pattern(path, root) or any(self._changes[x] is None for x in lines)

    @property
    def has_patterns(self) -> bool:
        return bool(self._patterns)

    def matches_pattern(self, path: str, root: str) -> bool:
        """A pattern fits the end of the path within the data, so no folder above can match it."""
        if not self._patterns:
            return False
        steps, inner = _as_line(path).split("/"), _as_line(_within_data(path, root)).split("/")
        endings = ["/" + "/".join(inner), *("/".join(inner[at:]) for at in range(len(inner)))]
        longer = ["/".join(steps[at:]) for at in range(len(steps) - len(inner))]
        matched = {
            pattern
            for pattern, regex in self._patterns.items()
            if any(map(regex.match, endings))
            or (_starts_with_folder(pattern) and any(map(regex.match, longer)))
        }
        self._matched_patterns |= matched
        return bool(matched)

    def count_left_out(self, paths: Iterable[str], root: str) -> int:
        """Counts those of the images that `corrections` leaves out, and `exclude` does not."""
        if not self._rows:
            return 0
        lines = (self._lines_of(path, root) for path in paths)
        return sum(
            any(self._changes[line] is None for line in each)
            and self._exclude.keys().isdisjoint(each)
            for each in lines
        )

    def corrected(self, examples: Examples, root: str, is_training: bool) -> Examples:
        """Returns the examples with the labels that `corrections` gives."""
        if all(label is None for label in self._changes.values()):
            return examples
        rows, kind = dict[int, Correction](), examples.kind
        for index in range(len(examples)):
            for line in self._lines_of(examples.path(index), root):
                if self._changes[line] is not None:
                    rows[index] = self._rows[line][-1]
        texts = {at: self.new_names.get(str(x.label)) or str(x.label) for at, x in rows.items()}
        for index, row in rows.items():
            try:
                given = kind.names_in(texts[index], examples.class_names)
            except ValueError as error:
                raise UserError(f"{row.place}: {error}. Correct it.") from None
            self._given_labels += [(row, name, is_training) for name in given]
        if is_training:
            self._usual_labels.update(examples.class_names)
        names, labels = kind.corrected(examples.labels, examples.class_names, texts)
        before = examples.labelled_as(names).labels
        is_corrected = (labels != before).reshape(len(labels), -1).any(1)
        return dataclasses.replace(
            examples, class_names=tuple(names), labels=labels, is_corrected=is_corrected
        )

    def in_force(self) -> list[tuple[str, str | None]]:
        """Returns each corrected image's path and its new label, or None if it is left out."""
        return [
            (min(self._matches[line], default=line), rows[-1].label)
            for line, rows in self._rows.items()
        ]

    def notes(self) -> Iterator[str]:
        mine = [
            x
            for line, x in self._changes.items()
            if self._matches[line] and line not in self._exclude
        ]
        if mine:
            left = mine.count(None)
            yield f"Corrections: {len(mine) - left:,} relabelled, and {left:,} left out."

    def _key_of(self, line: str) -> str:
        return "train_dataset.exclude" if line in self._exclude else self._rows[line][0].place

    def _lines_of(self, path: str, root: str) -> list[str]:
        """A line is the end of its path; or its path where the data folder `root` once was."""
        if not self._matches:
            return []
        whole, inner = _as_line(path), _as_line(path.removeprefix(os.path.dirname(root)))
        found = []
        for cut in (0, len(whole) - whole.rfind("."))[: 1 + is_image_name(whole)]:
            mine, tail = whole[: len(whole) - cut], inner[: len(inner) - cut]
            for line in self._by_name.get(mine.rpartition("/")[2], ()):
                if f"/{mine}".endswith(f"/{line}") or line.endswith(f"/{tail}"):
                    self._matches[line].add(path)
                    found.append(line)
        return found

    def apply(
        self, examples: Examples, class_names: Collection[str] | None, account: Account
    ) -> Examples:
        """For a source whose images have numbers, and no paths."""
        if not (self.new_names or self._matches or self._patterns):
            return examples
        self.names_before = self.names_before or examples.class_names
        new = [self.label(name, class_names) for name in examples.class_names]
        names, labels, is_wanted = examples.kind.relabelled(examples.labels, new)
        paths = np.array([f"{examples.origin}/{name}" for name in examples.names], object)
        is_excluded = np.array([self.is_excluded(path, examples.origin) for path in paths])
        account.leave_out(paths[~is_wanted], IGNORED)
        account.leave_out(paths[is_excluded], EXCLUDED)
        if not (is_kept := is_wanted & ~is_excluded).any():
            raise nothing_left(examples.origin)
        left_out = self.count_left_out(paths, examples.origin)
        relabelled = dataclasses.replace(
            examples, class_names=tuple(names), labels=labels, left_out=left_out
        )
        return relabelled.subset(is_kept)

    def check(self) -> None:
        """Once all splits are read."""
        for line, paths in self._matches.items():
            if len(paths) > 1:
                raise UserError(
                    f"{self._key_of(line)}: {line} may be {listing(sorted(paths), 3)}. Write its "
                    "path in full."
                )
        if any(self._changes.values()) and not any(self.notes()):
            raise UserError(
                f"train_dataset.corrections: {self.train.corrections} names none of these images. "
                "If their folder has another name now, change it in that file too."
            )
        if not self._is_accepted:
            self._check_corrections()
        if unmatched := [line for line, paths in self._matches.items() if not paths]:
            log.warning(
                f"{self._key_of(unmatched[0])}: these name no image: {listing(unmatched, 3)}."
            )
        if idle := [each for each in self._patterns if each not in self._matched_patterns]:
            log.warning(f"train_dataset.exclude: these match no image: {listing(idle, 3)}.")
        made = set(self.new_names.values())
        for label in [name for name in self.new_names if name not in self._labels | made]:
            key = "rename_labels" if self.new_names[label] else "ignore_labels"
            problem = f"train_dataset.{key}: no image has the label {label!r}."
            if guess := nearest(label, self._labels - set(self.new_names) - made):
                raise UserError(f"{problem} Did you mean {guess!r}?")
            log.warning(problem)

    def _check_corrections(self) -> None:
        by_image = collections.defaultdict[str, list[Correction]](list)
        for line, rows in self._rows.items():
            by_image[min(self._matches[line], default=line)] += rows
        for rows in by_image.values():
            corrections.check_agree(rows)
        new = {composed(name) for name in self.train.new_labels or ()}
        trained = {name for _, name, is_training in self._given_labels if is_training}
        for row, name, _ in self._given_labels:
            corrections.check_known(row, name, self._usual_labels, new)
            if name not in self._usual_labels and name not in trained:
                raise UserError(
                    f"{row.place}: gives the new label {name!r} only to an image that is not "
                    "trained on. Give it to some training images too, or remove the row."
                )
        if unused := sorted(new - trained - self._usual_labels):
            raise UserError(
                f"train_dataset.new_labels: no row of train_dataset.corrections gives "
                f"{listing(unused)} to a training image. Remove it."
            )


def nothing_left(origin: str) -> UserError:
    return UserError(f"{origin}: ignore_labels and exclude leave none of its images. Check them.")


def exclude_file(train: TrainDataset) -> str | None:
    """Returns the file that `exclude` names, unless it is a list, an image or a pattern."""
    stated = train.exclude
    is_file = isinstance(stated, str) and not (is_image_name(stated) or _is_pattern(stated))
    return str(stated) if is_file else None


def _is_pattern(line: str) -> bool:
    """Brackets alone make none: they are common in the names of photos."""
    return "*" in line or "?" in line


def _starts_with_folder(pattern: str) -> bool:
    first, slash, _ = pattern.partition("/")
    return bool(slash) and not _is_pattern(first)


def _within_data(path: str, root: str) -> str:
    """`root` is a folder, an archive that is unpacked under its own name, or a table."""
    if is_under(path, root):
        return within(path, root)
    _, name, inner = path.partition(f"/{os.path.basename(root)}/")
    if name:
        return inner
    home = os.path.dirname(root)
    return within(path, home) if is_under(path, home) else "/".join(path.split("/")[-2:])


def _as_line(path: str) -> str:
    """A name that is not UTF-8 is matched as our own files spell it."""
    return "/".join(steps_of(composed(path.encode(errors="backslashreplace").decode())))


def _text_of(key: str, path: str, fix: str) -> str:
    try:
        data = files_at(path).read(path)
    except OSError as error:
        raise UserError(
            f"train_dataset.{key}: cannot read {path}: {error.strerror}. {fix}"
        ) from None
    return decode_text(data, path, "Save it as UTF-8.").lstrip("\ufeff")


def _excluded(train: TrainDataset) -> Iterator[str]:
    lines = (train.exclude,) if isinstance(train.exclude, str) else train.exclude or ()
    if stated := exclude_file(train):
        lines = tuple(
            _text_of("exclude", stated, "Name a file with a path on each line.").splitlines()
        )
        if lines and lines[0].startswith(",".join(corrections.COLUMNS)):
            raise UserError(f"train_dataset.exclude: name {stated} in train_dataset.corrections.")
    for line in (each.strip().strip('"') for each in lines):
        if found := _as_line(absolute(line) if line.startswith("..") else line):
            yield found


def _corrections(path: str | None) -> list[Correction]:
    return corrections.parse(_text_of("corrections", path, corrections.FIX), path) if path else []
