"""Handles the three kinds of label: classes, tags and numbers.

The dtype and shape of `Examples.labels` say which kind an array holds.
"""

import collections
import contextlib
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from classifier.errors import UserError, listing

log = logging.getLogger(__name__)
RARE_BELOW = 5
UNKNOWN = -1  # an unknown tag, or the class of an unlabelled image
LabelNames = Sequence[str]


def match_case_insensitively(name: str, known: Collection[str]) -> str:
    """Returns the one known name that differs from `name` only in case, or else `name`."""
    if name in known:
        return name
    matches = [other for other in known if other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name


class Classes:
    """Handles class labels, which are int32 [N]: each image's index into the class names."""

    noun, plural = "class", "classes"

    def counts(self, labels: np.ndarray, names: LabelNames) -> list[int]:
        return np.bincount(labels, minlength=len(names)).tolist()

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Returns an integer for each example, by which folds and samples are stratified."""
        return labels

    def members(self, labels: np.ndarray) -> list[np.ndarray]:
        """Returns index sets that should each be on both sides of a split. They may overlap."""
        order = np.argsort(labels, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)

    def under(
        self, labels: np.ndarray, old_names: LabelNames, names: LabelNames, origin: str
    ) -> np.ndarray:
        """Re-indexes labels from `old_names` to `names`, so that a missing class shifts no ids.

        Raises a UserError about `origin` if an example has a label that `names` lacks.
        """
        return self._new_indices(labels, old_names, names, origin)[labels]

    def relabelled(
        self, labels: np.ndarray, new: Sequence[str | None]
    ) -> tuple[LabelNames, np.ndarray, np.ndarray]:
        """Renames the classes. Returns the new names, the new labels and a mask of kept examples.

        `new` holds each class's new name, or None to drop the class.
        """
        names = tuple(dict.fromkeys(name for name in new if name is not None))
        ids = {name: index for index, name in enumerate(names)}
        labels = np.array([-1 if name is None else ids[name] for name in new], np.int32)[labels]
        return names, labels, labels >= 0

    def blank(self, count: int, names: LabelNames) -> np.ndarray:
        """Returns the labels of `count` unlabelled images, which contribute no loss."""
        return np.full(count, UNKNOWN, np.int32)

    def text(self, label: np.ndarray, names: LabelNames) -> str:
        """Formats one example's label as text."""
        return names[int(label)]

    def names_in(self, text: str, names: LabelNames) -> list[str]:
        """Returns the class or tag names in a label's text. Raises ValueError if it is invalid."""
        if not text:
            raise ValueError("the label is empty")
        return [text]

    def corrected(
        self, labels: np.ndarray, names: LabelNames, texts: Mapping[int, str]
    ) -> tuple[LabelNames, np.ndarray]:
        """Returns the names and labels after applying `texts`, the new labels by example index.

        `names_in` must have accepted each text.
        """
        all_names = _extended_names(names, texts.values())
        labels = self.under(labels, names, all_names, "")
        labels[list(texts)] = [all_names.index(text) for text in texts.values()]
        return all_names, labels

    def describe(self, labels: np.ndarray, names: LabelNames) -> str:
        """Summarises the labels in one line."""
        noun = self.noun if len(names) == 1 else self.plural
        return f"{len(names):,} {noun}: {listing(names, 10)}"

    def check(self, labels: np.ndarray, names: LabelNames, origin: str) -> None:
        """Refuses training data from which nothing can be learnt."""
        if len(names) < 2:
            raise UserError(
                f"{origin}: has only the class {names[0]}. It needs two or more. For image "
                "folders, set data_dir to the one that holds a folder for each class."
            )

    def findings(self, labels: np.ndarray, names: LabelNames) -> Iterator[str]:
        """Yields a warning for each likely mistake in the training labels."""
        counts = dict(zip(names, self.counts(labels, names), strict=True))
        plural = self.plural
        if empty := [name for name, count in counts.items() if not count]:
            yield f"these {plural} have no training examples: {listing(empty)}."
        if rare := [f"{name} ({n})" for name, n in counts.items() if 0 < n < RARE_BELOW]:
            yield f"these {plural} have under {RARE_BELOW} training examples: {listing(rare)}."
        spellings = collections.defaultdict(list)
        for name in names:
            spellings["".join(name.casefold().split())].append(repr(name))
        if alike := [
            " and ".join(variants) for variants in spellings.values() if len(variants) > 1
        ]:
            yield f"these {plural} differ only in case or spaces: {listing(alike)}."

    def _new_indices(
        self, labels: np.ndarray, old_names: LabelNames, names: LabelNames, origin: str
    ) -> np.ndarray:
        """Returns the index in `names` of each old name, or -1 for one that no example has."""
        known = {name: index for index, name in enumerate(names)}
        indices = np.array(
            [known.get(match_case_insensitively(name, known), -1) for name in old_names], np.int32
        )
        pairs = zip(old_names, self.counts(labels, old_names), indices, strict=True)
        if unknown := [name for name, count, index in pairs if count and index < 0]:
            raise UserError(
                f"{origin}: has {self.plural} that the training data lacks: {listing(unknown)}. "
                f"Rename or remove them. The known {self.plural} are {listing(names)}."
            )
        return indices


class Tags(Classes):
    """Handles multi-label tags, which are int8 [N, tags]: 1, 0 or UNKNOWN."""

    noun, plural = "tag", "tags"

    def counts(self, labels: np.ndarray, names: LabelNames) -> list[int]:
        return (labels > 0).sum(0).tolist()

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Stratifies by each image's rarest tag. Images without a tag form the last stratum."""
        strata = np.full(len(labels), labels.shape[1], np.int32)
        for rank, tag in reversed(list(enumerate(self._rarest_first(labels)))):
            strata[labels[:, tag] > 0] = rank
        return strata

    def members(self, labels: np.ndarray) -> list[np.ndarray]:
        tags = self._rarest_first(labels)
        members = [np.flatnonzero(labels[:, tag] == value) for value in (1, 0) for tag in tags]
        return [ids for ids in members if len(ids)]

    def under(
        self, labels: np.ndarray, old_names: LabelNames, names: LabelNames, origin: str
    ) -> np.ndarray:
        return _merge_columns(
            labels, self._new_indices(labels, old_names, names, origin).tolist(), len(names)
        )

    def relabelled(
        self, labels: np.ndarray, new: Sequence[str | None]
    ) -> tuple[LabelNames, np.ndarray, np.ndarray]:
        names, indices, _ = super().relabelled(np.arange(len(new)), new)
        return (
            names,
            _merge_columns(labels, indices.tolist(), len(names)),
            np.ones(len(labels), bool),
        )

    def blank(self, count: int, names: LabelNames) -> np.ndarray:
        return np.full((count, len(names)), UNKNOWN, np.int8)

    def text(self, label: np.ndarray, names: LabelNames) -> str:
        return ";".join(names[index] for index in np.flatnonzero(label > 0).tolist())

    def names_in(self, text: str, names: LabelNames) -> list[str]:
        return [tag.strip() for tag in text.split(";") if tag.strip()]

    def corrected(
        self, labels: np.ndarray, names: LabelNames, texts: Mapping[int, str]
    ) -> tuple[LabelNames, np.ndarray]:
        """Replaces the tags of the examples in `texts`. An unlisted unknown tag stays unknown."""
        lists = {row: self.names_in(text, names) for row, text in texts.items()}
        all_names = _extended_names(names, (tag for tags in lists.values() for tag in tags))
        labels = self.under(labels, names, all_names, "")
        for row, tags in lists.items():
            labels[row] = np.where(
                [name in tags for name in all_names], 1, np.minimum(labels[row], 0)
            )
        return all_names, labels

    def check(self, labels: np.ndarray, names: LabelNames, origin: str) -> None:
        if not (labels > 0).any():
            raise UserError(f"{origin}: no image has a tag. Check label_column and ignore_labels.")
        if not (labels == 0).any():
            raise UserError(
                f"{origin}: no image is known to lack any tag, so nothing can be learnt. In a "
                "column for each tag, an empty cell is unknown: write 0 where the tag is absent."
            )

    def findings(self, labels: np.ndarray, names: LabelNames) -> Iterator[str]:
        yield from super().findings(labels, names)
        if always := [names[tag] for tag in np.flatnonzero(~(labels == 0).any(0)).tolist()]:
            yield f"no training image is known to lack these tags: {listing(always)}."
        unknown_counts = (labels == UNKNOWN).sum(0)
        absent_counts = (labels == 0).sum(0)
        mostly_empty = [
            name
            for name, unknown, absent in zip(names, unknown_counts, absent_counts, strict=True)
            if absent > 0 and unknown > 5 * absent
        ]
        if mostly_empty:
            yield (
                f"these tags are far more often empty than 0: {listing(mostly_empty)}. An empty "
                "cell is unknown: if it means that the tag is absent, write 0."
            )
        if compound := [name for name in names if _joins_other_tags(name, names)]:
            yield (
                f"these tags look like several: {listing(map(repr, compound), 3)}. Check "
                "label_separator."
            )
        if len(names) > 1 and ((labels > 0).sum(1) == 1).all():
            yield "each image has exactly one tag. Set label_separator, or task: multiclass."

    def _rarest_first(self, labels: np.ndarray) -> np.ndarray:
        return np.argsort((labels > 0).sum(0), kind="stable")


def _joins_other_tags(name: str, names: LabelNames) -> bool:
    parts = re.split(r" *[;|,] *", name)
    return len(parts) > 1 and set(parts) <= set(names)


def _extended_names(names: LabelNames, more: Iterable[str]) -> list[str]:
    """Adds `more` to the names. The result is sorted only if a name is new."""
    new = set(more) - set(names)
    return sorted({*names, *new}) if new else list(names)


def _merge_columns(labels: np.ndarray, indices: list[int], width: int) -> np.ndarray:
    """Moves each tag's column to its new index, and drops the columns whose index is -1.

    Where two columns merge, 1 wins over UNKNOWN, and UNKNOWN wins over 0.
    """
    merged = np.zeros((len(labels), width), np.int8)
    for column, index in zip(labels.T, indices, strict=True):
        if index >= 0:
            merged[:, index] = np.where(
                (merged[:, index] > 0) | (column == 0), merged[:, index], column
            )
    return merged


class Numbers(Classes):
    """Handles regression targets, which are float64 [N, targets] in their original units."""

    noun, plural = "target", "targets"

    def counts(self, labels: np.ndarray, names: LabelNames) -> list[int]:
        return [len(labels)] * len(names)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Stratifies by up to ten equally full quantile bins of the first target."""
        quantiles = np.linspace(0, 1, np.clip(len(labels) // 10, 1, 10) + 1)[1:-1]
        edges = np.quantile(labels[:, 0], quantiles, method="lower")
        return np.searchsorted(edges, labels[:, 0]).astype(np.int32)

    def members(self, labels: np.ndarray) -> list[np.ndarray]:
        return [ids for target in labels.T for ids in CLASSES.members(self.strata(target[:, None]))]

    def under(
        self, labels: np.ndarray, old_names: LabelNames, names: LabelNames, origin: str
    ) -> np.ndarray:
        if len(old_names) == len(names) == 1:
            if match_case_insensitively(old_names[0], names) != names[0] and "value" not in (
                *old_names,
                *names,
            ):
                log.warning(f"{origin}: its {old_names[0]} is taken for the target {names[0]}.")
            return labels
        spelt = [match_case_insensitively(name, names) for name in old_names]
        if sorted(spelt) != sorted(names):
            raise UserError(
                f"{origin}: has the targets {listing(old_names)}, and the training data "
                f"{listing(names)}. Set label_column."
            )
        return labels[:, [spelt.index(name) for name in names]]

    def relabelled(
        self, labels: np.ndarray, new: Sequence[str | None]
    ) -> tuple[LabelNames, np.ndarray, np.ndarray]:
        kept = {name: index for index, name in enumerate(new) if name is not None}
        return tuple(kept), labels[:, list(kept.values())], np.full(len(labels), bool(kept))

    def blank(self, count: int, names: LabelNames) -> np.ndarray:
        return np.full((count, len(names)), np.nan)

    def text(self, label: np.ndarray, names: LabelNames) -> str:
        return ";".join(f"{value:.7g}" for value in label)

    def names_in(self, text: str, names: LabelNames) -> list[str]:
        with contextlib.suppress(ValueError):
            values = list(map(float, text.split(";")))
            if len(values) == len(names) and np.isfinite(values).all():
                return []
        raise ValueError(f"{text!r} is not a number for each of {listing(names)}")

    def corrected(
        self, labels: np.ndarray, names: LabelNames, texts: Mapping[int, str]
    ) -> tuple[LabelNames, np.ndarray]:
        labels = labels.copy()
        for row, text in texts.items():
            labels[row] = list(map(float, text.split(";")))
        return names, labels

    def describe(self, labels: np.ndarray, names: LabelNames) -> str:
        ranges = zip(names, labels.min(0), labels.max(0), strict=True)
        texts = [f"{name} from {low:.6g} to {high:.6g}" for name, low, high in ranges]
        return super().describe(labels, texts)

    def check(self, labels: np.ndarray, names: LabelNames, origin: str) -> None:
        for target in np.flatnonzero(np.ptp(labels, axis=0) == 0).tolist():
            raise UserError(
                f"{origin}: {names[target]} is {labels[0, target]:g} for every image. Check "
                "label_column."
            )

    def findings(self, labels: np.ndarray, names: LabelNames) -> Iterator[str]:
        for name, values in zip(names, labels.T, strict=True):
            if values.std() < 1e-5 * abs(values.mean()):
                yield (
                    f"{name} varies by only {values.std():.3g} around {values.mean():.10g}, and a "
                    "model keeps seven digits. Subtract a constant from it."
                )
            distinct = np.unique(values).tolist()
            if len(distinct) < 10:
                continue
            for end, *rest in (distinct, distinct[::-1]):
                if abs(end - rest[0]) > 5 * abs(rest[0] - rest[-1]):
                    yield (
                        f"{name} has the value {end:g}, far from all others. If that stands for a "
                        "missing one, list it in train_dataset.ignore_labels."
                    )


CLASSES, TAGS, NUMBERS = Classes(), Tags(), Numbers()
KINDS = {"classes": CLASSES, "tags": TAGS, "numbers": NUMBERS}


def label_kind_of(labels: np.ndarray) -> Classes:
    if labels.ndim == 1:
        return CLASSES
    return NUMBERS if labels.dtype.kind == "f" else TAGS
