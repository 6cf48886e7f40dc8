"""All that an audit finds, the likeliest of each kind first."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.data.examples import Examples
from classifier.data.holdout import lowest_linked
from classifier.inference import heads, neighbours
from classifier.inference.decisions import NEIGHBOUR
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs
from classifier.tasks.scoring import SUSPECT
from classifier.workflows.audit import duplicates
from classifier.workflows.audit.looks import Looks, faults, look_at

log = logging.getLogger(__name__)
KINDS = {
    "label": "likely wrong labels",
    "duplicate": "duplicates",
    "leak": "leaks between splits",
    "outlier": "outliers",
    "quality": "poor images",
}
_FOLDS = 5
_MOST_COMPARED = 40_000  # pairs, beside one for every four images
_MOST_ACROSS_SPLITS = 2000  # pairs more
_MOST_LISTED = 200_000  # bytes, which a config can hold
_FEWEST_FOR_SCORES = 20  # images
_OUTLYING = 4  # robust deviations above the median distance


class Finding(NamedTuple):
    """Says what may be wrong with one image, by its place among those of all splits."""

    kind: str
    image: int
    score: float  # up to 1
    other: int | None = None  # the image that it repeats, or whose group it shares
    note: str = ""  # the suggested label, or the fault


class Audit:
    """Examines some splits together. Without `features`, only what their pixels show."""

    def __init__(
        self,
        splits: Mapping[str, Examples],
        task: str,
        dataset: TrainDataset,
        features: np.ndarray | None,
        effort: float = 1,
    ) -> None:
        """`effort` scales the number of pairs whose pixels are compared."""
        self.splits, sets = splits, list(splits.values())
        self.split_ids = np.repeat(np.arange(len(sets)), list(map(len, sets)))
        self._starts = np.cumsum([0, *map(len, sets)])
        looks = look_at(sets, dataset)
        digests = np.concatenate([examples.facts["digest"] for examples in sets])
        firsts, self.pairs = duplicates.same_files(digests)
        vectors = neighbours.narrowed(_outlines(looks) if features is None else features)
        ids, distances = neighbours.nearest(vectors[firsts], NEIGHBOUR)
        most = round(effort * min(2 * len(firsts), _MOST_COMPARED + len(firsts) // 4))
        candidates = firsts[_nearest_pairs(ids, distances, max(most, 200))]
        across = _pairs_across_splits(vectors, firsts, self.split_ids)
        self.pairs += duplicates.confirmed(
            looks, np.unique(np.vstack([candidates, across]), axis=0)
        )
        self._digests = digests
        self.photos = lowest_linked(len(digests), [pair[:2] for pair in self.pairs])
        found = [*self._repeats(), *self._shared_groups()]
        found += (Finding("quality", at, score, note=fault) for at, fault, score in faults(looks))
        if features is not None and len(set(self.photos)) >= _FEWEST_FOR_SCORES:
            found += [*self._labels(task, vectors, digests), *_outliers(firsts, distances[:, -1])]
        self.findings = sorted(found, key=lambda each: (list(KINDS).index(each.kind), -each.score))

    def locate(self, image: int) -> tuple[str, Examples, int]:
        split = list(self.splits)[self.split_ids[image]]
        return split, self.splits[split], int(image - self._starts[self.split_ids[image]])

    def path(self, image: int) -> str:
        _, examples, index = self.locate(image)
        return examples.path(index)

    def label(self, image: int) -> str:
        _, examples, index = self.locate(image)
        return examples.label_text(index)

    def counts(self) -> str:
        kinds = [finding.kind for finding in self.findings]
        return ", ".join(f"{words}: {kinds.count(kind):,}" for kind, words in KINDS.items())

    def leaks_into(self, splits: Mapping[str, Examples]) -> list[int]:
        """Returns the digests of the held-out images that repeat a training image, or its group.

        `splits` has the audited images, which may have been divided anew since.
        """
        train, leaks = splits["train"], set[int]()
        trained_photos = self.photos[np.isin(self._digests, train.facts["digest"])]
        copies = self._digests[np.isin(self.photos, trained_photos)]
        for examples in (each for name, each in splits.items() if name != "train"):
            is_leak = np.isin(examples.facts["digest"], copies)
            if train.groups is not None and examples.groups is not None:
                trained_groups = set(train.groups)
                is_leak |= [group in trained_groups for group in examples.groups]
            leaks.update(examples.facts["digest"][is_leak].tolist())
        return sorted(leaks)

    def sets_to_keep_together(self) -> list[list[str]]:
        """Returns the names of each photo's copies in the training and validation data.

        It is empty unless some lie in both. Those sets come first.
        """
        sets = collections.defaultdict(list)
        for image in np.flatnonzero(np.bincount(self.photos)[self.photos] > 1).tolist():
            split, examples, index = self.locate(image)
            if split != "test":
                sets[self.photos[image]].append((self.split_ids[image], examples.names[index]))
        parted = [members for members in sets.values() if members[0][0] != members[-1][0]]
        others = [members for members in sets.values() if members[0][0] == members[-1][0]]
        others = [members for members in others if len(members) > 1]
        names = [[name for _, name in members] for members in (parted and parted + others)]
        fitting = np.cumsum([len(ascii(each)) + 20 * len(each) for each in names]) <= _MOST_LISTED
        if (left := len(parted) - int(fitting.sum())) > 0:
            log.warning(
                f"{left:,} photos have copies on both sides of the split, which flatters the "
                "score. They are too many to list: remove them with `audit`, or set group_pattern."
            )
        return names[: fitting.sum()]

    def _repeats(self) -> Iterator[Finding]:
        """Each later copy once: beside one in another split if there is any, or else the likest."""
        scores = dict[int, tuple[float, int]]()
        for a, b, score in self.pairs:
            for image, other in ((b, a), (a, b)):
                scores[image] = max(scores.get(image, (0, 0)), (score, -other))
        for image, (score, other) in sorted(scores.items()):
            if (first := int(self.photos[image])) != image:
                is_leak = self.split_ids[first] != self.split_ids[image]
                other = first if is_leak or -other > image else -other
                note = "under two labels" * (self.label(other) != self.label(image))
                yield Finding("leak" if is_leak else "duplicate", image, score, other, note)

    def _shared_groups(self) -> Iterator[Finding]:
        first = dict[str, int]()
        for start, examples in zip(self._starts.tolist(), self.splits.values(), strict=False):
            for image, group in enumerate(
                () if examples.groups is None else examples.groups, start
            ):
                if first.setdefault(group, image) < start:
                    yield Finding("leak", image, 0.5, first[group], f"both of the group {group}")

    def _labels(self, name: str, features: np.ndarray, digests: np.ndarray) -> Iterator[Finding]:
        """By heads that have seen neither the image nor its duplicates (Northcutt et al. 2021)."""
        train = next(iter(self.splits.values()))
        labels = np.concatenate([examples.labels for examples in self.splits.values()])
        task = make_task(name, train.class_names)
        task = dataclasses.replace(task, statistics=task.objective.statistics_of(labels))
        photos, folds = np.unique(self.photos), np.zeros(len(labels), int)
        order = np.lexsort((digests[photos], train.kind.strata(labels)[photos]))
        folds[photos[order]] = np.arange(len(photos)) % _FOLDS
        logits = heads.out_of_fold_logits(
            task.objective.head_problem(labels), features, folds[self.photos]
        )
        scores, suggested = task.scoring.suspicion(Outputs(labels, logits))
        for image in np.flatnonzero(scores >= SUSPECT).tolist():
            label = train.kind.text(suggested[image], train.class_names)
            yield Finding("label", image, float(scores[image]), note=label)


def _outlines(looks: Looks) -> np.ndarray:
    """In place of features: 8x8 pixels, of which a mirror changes nothing."""
    count, side = looks.copies.shape[:2]
    cells = looks.copies[:, : side // 8 * 8, : side // 8 * 8].reshape(count, 8, side // 8, 8, -1)
    coarse = cells.mean((2, 4), np.float32)
    coarse -= coarse.mean((1, 2), keepdims=True)
    mirrored = coarse[:, :, ::-1]
    return np.hstack([coarse + mirrored, np.abs(coarse - mirrored)]).reshape(count, -1)


def _nearest_pairs(ids: np.ndarray, distances: np.ndarray, most: int) -> np.ndarray:
    ids, distances = ids[:, : duplicates.CANDIDATES], distances[:, : duplicates.CANDIDATES]
    pairs = np.sort(np.stack([np.arange(len(ids)).repeat(ids.shape[1]), ids.ravel()], 1), axis=1)
    pairs, firsts = np.unique(pairs, axis=0, return_index=True)
    return pairs[np.argsort(distances.ravel()[firsts], kind="stable")[:most]]


def _pairs_across_splits(
    vectors: np.ndarray, distinct: np.ndarray, split_ids: np.ndarray
) -> np.ndarray:
    """Pairs held-out images with their nearest training image, since a leak flatters a score."""
    is_trained = split_ids[distinct] == 0
    trained, held = distinct[is_trained], distinct[~is_trained]
    if not len(held):
        return np.zeros((0, 2), int)
    ids, distances = neighbours.nearest(vectors[trained], 1, vectors[held])
    nearest_first = np.argsort(distances[:, 0], kind="stable")[:_MOST_ACROSS_SPLITS]
    return np.stack([trained[ids[:, 0]], held], 1)[nearest_first]


def _outliers(images: np.ndarray, distances: np.ndarray) -> Iterator[Finding]:
    usual = np.median(distances)
    spread = 1.48 * np.median(np.abs(distances - usual))
    for at in np.flatnonzero(distances > usual + _OUTLYING * spread + 1e-6):
        yield Finding("outlier", int(images[at]), min(float(distances[at]), 1))
