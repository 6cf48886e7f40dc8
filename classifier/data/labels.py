"""The three kinds of label, as `Examples.labels` holds them. An array's type says which it is."""

import collections
import contextlib
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from classifier.errors import UserError, listing

log = logging.getLogger(__name__)
RARE_BELOW = 5
UNKNOWN = -1  # of a tag, and of the class of an unlabelled image
Names = Sequence[str]


def spelt_as(name: str, known: Collection[str]) -> str:
    """The name, or the one known name that differs from it only in letter case."""
    alike = [] if name in known else [each for each in known if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


class Classes:
    """Are int32 [N]: each image's index into the names."""

    noun, plural = "class", "classes"

    def counts(self, labels: np.ndarray, names: Names) -> list[int]:
        return np.bincount(labels, minlength=len(names)).tolist()

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A whole number for each example, by which folds and samples are balanced."""
        return labels

    def members(self, labels: np.ndarray) -> list[np.ndarray]:
        """Sets of examples that should each be on both sides of a split. They may overlap."""
        order = np.argsort(labels, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)

    def under(self, labels: np.ndarray, own: Names, names: Names, origin: str) -> np.ndarray:
        """The same labels under other names, so that a set which lacks one shifts nothing."""
        return self._places(labels, own, names, origin)[labels]

    def relabelled(
        self, labels: np.ndarray, new: Sequence[str | None]
    ) -> tuple[Names, np.ndarray, np.ndarray]:
        """Given each name's new one, or None: the names, the labels, and which examples stay."""
        names = tuple(dict.fromkeys(name for name in new if name is not None))
        ids = {name: index for index, name in enumerate(names)}
        labels = np.array([-1 if name is None else ids[name] for name in new], np.int32)[labels]
        return names, labels, labels >= 0

    def blank(self, count: int, names: Names) -> np.ndarray:
        """The labels of unlabelled images, which have no loss."""
        return np.full(count, UNKNOWN, np.int32)

    def text(self, label: np.ndarray, names: Names) -> str:
        return names[int(label)]

    def names_in(self, text: str, names: Names) -> list[str]:
        """Returns the names in a label that `text` wrote. A ValueError says what is wrong."""
        if not text:
            raise ValueError("the label is empty")
        return [text]

    def corrected(
        self, labels: np.ndarray, names: Names, texts: Mapping[int, str]
    ) -> tuple[Names, np.ndarray]:
        """Gives these examples the labels in `texts`, which `names_in` has accepted."""
        wider = _with_others(names, texts.values())
        labels = self.under(labels, names, wider, "")
        labels[list(texts)] = [wider.index(text) for text in texts.values()]
        return wider, labels

    def describe(self, labels: np.ndarray, names: Names) -> str:
        noun = self.noun if len(names) == 1 else self.plural
        return f"{len(names):,} {noun}: {listing(names, 10)}"

    def check(self, labels: np.ndarray, names: Names, origin: str) -> None:
        """Refuses training data from which nothing can be learnt."""
        if len(names) < 2:
            raise UserError(
                f"{origin}: has only the class {names[0]}. It needs two or more; of folders, "
                "name the one that holds a folder for each class."
            )

    def findings(self, labels: np.ndarray, names: Names) -> Iterator[str]:
        counts, these = dict(zip(names, self.counts(labels, names), strict=True)), self.plural
        if empty := [name for name, count in counts.items() if not count]:
            yield f"these {these} have no training examples: {listing(empty)}."
        if rare := [f"{name} ({n})" for name, n in counts.items() if 0 < n < RARE_BELOW]:
            yield f"these {these} have under {RARE_BELOW} training examples: {listing(rare)}."
        spellings = collections.defaultdict(list)
        for name in names:
            spellings["".join(name.casefold().split())].append(repr(name))
        if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
            yield f"these {these} differ only in case or spaces: {listing(alike)}."

    def _places(self, labels: np.ndarray, own: Names, names: Names, origin: str) -> np.ndarray:
        known = {name: index for index, name in enumerate(names)}
        places = np.array([known.get(spelt_as(name, known), -1) for name in own], np.int32)
        pairs = zip(own, self.counts(labels, own), places, strict=True)
        if unknown := [name for name, count, place in pairs if count and place < 0]:
            raise UserError(
                f"{origin}: has {self.plural} that the training data lacks: {listing(unknown)}. "
                f"Rename or remove them. The known {self.plural} are {listing(names)}."
            )
        return places


class Tags(Classes):
    """Are int8 [N, tags]: 1, 0 or UNKNOWN."""

    noun, plural = "tag", "tags"

    def counts(self, labels: np.ndarray, names: Names) -> list[int]:
        return (labels > 0).sum(0).tolist()

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """By each image's rarest tag. Those without any come last."""
        strata = np.full(len(labels), labels.shape[1], np.int32)
        for rank, tag in reversed(list(enumerate(self._rarest_first(labels)))):
            strata[labels[:, tag] > 0] = rank
        return strata

    def members(self, labels: np.ndarray) -> list[np.ndarray]:
        tags = self._rarest_first(labels)
        return [
            ids for has in (1, 0) for t in tags if len(ids := np.flatnonzero(labels[:, t] == has))
        ]

    def under(self, labels: np.ndarray, own: Names, names: Names, origin: str) -> np.ndarray:
        return _merged(labels, self._places(labels, own, names, origin).tolist(), len(names))

    def relabelled(
        self, labels: np.ndarray, new: Sequence[str | None]
    ) -> tuple[Names, np.ndarray, np.ndarray]:
        names, places, _ = super().relabelled(np.arange(len(new)), new)
        return names, _merged(labels, places.tolist(), len(names)), np.ones(len(labels), bool)

    def blank(self, count: int, names: Names) -> np.ndarray:
        return np.full((count, len(names)), UNKNOWN, np.int8)

    def text(self, label: np.ndarray, names: Names) -> str:
        return ";".join(names[index] for index in np.flatnonzero(label > 0).tolist())

    def names_in(self, text: str, names: Names) -> list[str]:
        return [tag.strip() for tag in text.split(";") if tag.strip()]

    def corrected(
        self, labels: np.ndarray, names: Names, texts: Mapping[int, str]
    ) -> tuple[Names, np.ndarray]:
        """A tag that was unknown, and is not listed, stays so."""
        lists = {row: self.names_in(text, names) for row, text in texts.items()}
        wider = _with_others(names, (tag for tags in lists.values() for tag in tags))
        labels = self.under(labels, names, wider, "")
        for row, tags in lists.items():
            labels[row] = np.where([name in tags for name in wider], 1, np.minimum(labels[row], 0))
        return wider, labels

    def check(self, labels: np.ndarray, names: Names, origin: str) -> None:
        if not (labels > 0).any():
            raise UserError(f"{origin}: no image has a tag. Check label_column and ignore_labels.")
        if not (labels == 0).any():
            raise UserError(
                f"{origin}: no image is known to lack any tag, so nothing can be learnt. In a "
                "column for each tag, an empty cell is unknown: write 0 where the tag is absent."
            )

    def findings(self, labels: np.ndarray, names: Names) -> Iterator[str]:
        yield from super().findings(labels, names)
        if always := [names[tag] for tag in np.flatnonzero(~(labels == 0).any(0)).tolist()]:
            yield f"no training image is known to lack these tags: {listing(always)}."
        unknown, lacking = (labels == UNKNOWN).sum(0), (labels == 0).sum(0)
        if blank := [n for n, a, b in zip(names, unknown, lacking, strict=True) if a > 5 * b > 0]:
            yield (
                f"these tags are far more often empty than 0: {listing(blank)}. An empty cell is "
                "unknown: if it means that the tag is absent, write 0."
            )
        if joint := [
            n for n in names if len(x := re.split(r" *[;|,] *", n)) > 1 and {*x} <= {*names}
        ]:
            yield f"these tags look like several: {listing(map(repr, joint), 3)}."
        if len(names) > 1 and ((labels > 0).sum(1) == 1).all():
            yield "each image has exactly one tag. Set label_separator, or task: multiclass."

    def _rarest_first(self, labels: np.ndarray) -> np.ndarray:
        return np.argsort((labels > 0).sum(0), kind="stable")


def _with_others(names: Names, more: Iterable[str]) -> list[str]:
    return sorted({*names, *new}) if (new := set(more) - set(names)) else list(names)


def _merged(labels: np.ndarray, places: list[int], width: int) -> np.ndarray:
    """Each column at its new place. Of two in one place, 1 beats unknown, which beats 0."""
    merged = np.zeros((len(labels), width), np.int8)
    for column, place in zip(labels.T, places, strict=True):
        if place >= 0:
            merged[:, place] = np.where(
                (merged[:, place] > 0) | (column == 0), merged[:, place], column
            )
    return merged


class Numbers(Classes):
    """Are float64 [N, targets], in the labels' own units."""

    noun, plural = "target", "targets"

    def counts(self, labels: np.ndarray, names: Names) -> list[int]:
        return [len(labels)] * len(names)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Up to ten ranges of the first target, with as many examples in each."""
        shares = np.linspace(0, 1, np.clip(len(labels) // 10, 1, 10) + 1)[1:-1]
        edges = np.quantile(labels[:, 0], shares, method="lower")
        return np.searchsorted(edges, labels[:, 0]).astype(np.int32)

    def members(self, labels: np.ndarray) -> list[np.ndarray]:
        return [ids for one in labels.T for ids in CLASSES.members(self.strata(one[:, None]))]

    def under(self, labels: np.ndarray, own: Names, names: Names, origin: str) -> np.ndarray:
        if len(own) == len(names) == 1:
            if spelt_as(own[0], names) != names[0] and "value" not in (*own, *names):
                log.warning(f"{origin}: its {own[0]} is taken for the target {names[0]}.")
            return labels
        if sorted(spelt := [spelt_as(name, names) for name in own]) != sorted(names):
            raise UserError(
                f"{origin}: has the targets {listing(own)}, and the training data "
                f"{listing(names)}. Set label_column."
            )
        return labels[:, [spelt.index(name) for name in names]]

    def relabelled(
        self, labels: np.ndarray, new: Sequence[str | None]
    ) -> tuple[Names, np.ndarray, np.ndarray]:
        kept = {name: index for index, name in enumerate(new) if name is not None}
        return tuple(kept), labels[:, list(kept.values())], np.full(len(labels), bool(kept))

    def blank(self, count: int, names: Names) -> np.ndarray:
        return np.full((count, len(names)), np.nan)

    def text(self, label: np.ndarray, names: Names) -> str:
        return ";".join(f"{value:.7g}" for value in label)

    def names_in(self, text: str, names: Names) -> list[str]:
        with contextlib.suppress(ValueError):
            values = list(map(float, text.split(";")))
            if len(values) == len(names) and np.isfinite(values).all():
                return []
        raise ValueError(f"{text!r} is not a number for each of {listing(names)}")

    def corrected(
        self, labels: np.ndarray, names: Names, texts: Mapping[int, str]
    ) -> tuple[Names, np.ndarray]:
        labels = labels.copy()
        for row, text in texts.items():
            labels[row] = list(map(float, text.split(";")))
        return names, labels

    def describe(self, labels: np.ndarray, names: Names) -> str:
        ranges = zip(names, labels.min(0), labels.max(0), strict=True)
        return super().describe(labels, [f"{n} from {a:.6g} to {b:.6g}" for n, a, b in ranges])

    def check(self, labels: np.ndarray, names: Names, origin: str) -> None:
        for target in np.flatnonzero(np.ptp(labels, axis=0) == 0).tolist():
            raise UserError(
                f"{origin}: {names[target]} is {labels[0, target]:g} for every image. Check "
                "label_column."
            )

    def findings(self, labels: np.ndarray, names: Names) -> Iterator[str]:
        for name, values in zip(names, labels.T, strict=True):
            if values.std() < 1e-5 * abs(values.mean()):
                yield (
                    f"{name} varies by only {values.std():.3g} around {values.mean():.10g}, and a "
                    "model keeps seven digits. Subtract a constant from it."
                )
            distinct = np.unique(values)
            for end, *rest in (distinct.tolist(), distinct[::-1].tolist()) * (len(distinct) > 9):
                if abs(end - rest[0]) > 5 * abs(rest[0] - rest[-1]):
                    yield (
                        f"{name} has the value {end:g}, far from all others. If that stands for a "
                        "missing one, list it in train_dataset.ignore_labels."
                    )


CLASSES, TAGS, NUMBERS = Classes(), Tags(), Numbers()
KINDS = {"classes": CLASSES, "tags": TAGS, "numbers": NUMBERS}


def label_kind_of(labels: np.ndarray) -> Classes:
    return CLASSES if labels.ndim == 1 else NUMBERS if labels.dtype.kind == "f" else TAGS
