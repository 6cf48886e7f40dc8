"""Finds likely wrong labels, duplicates, leaks between splits, outliers and poor images."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.data.examples import Examples
from classifier.data.holdout import lowest_in_component
from classifier.evaluation.audit import duplicates
from classifier.evaluation.audit.thumbnails import Thumbnails, make_thumbnails, quality_problems
from classifier.inference import neighbours
from classifier.inference.heads import linear
from classifier.inference.unfamiliar import NEIGHBOUR
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs
from classifier.tasks.scoring import SUSPICION_THRESHOLD

log = logging.getLogger(__name__)
KINDS = {
    "label": "likely wrong labels",
    "duplicate": "duplicates",
    "leak": "leaks between splits",
    "outlier": "outliers",
    "quality": "poor images",
}
_FOLDS = 5
_MAX_COMPARED_PAIRS = 40_000  # plus one pair for every four images
_MAX_PAIRS_ACROSS_SPLITS = 2000  # in addition to `_MAX_COMPARED_PAIRS`
_MAX_DUPLICATE_LIST_BYTES = 200_000  # The list has to fit in a config.
_MIN_PHOTOS_FOR_STATISTICS = 20  # With fewer, wrong labels and outliers are not looked for.
_OUTLIER_DEVIATIONS = 4  # robust standard deviations above the median distance


class Finding(NamedTuple):
    """Says what may be wrong with one image."""

    kind: str  # a key of `KINDS`
    image: int  # an index into the images of all splits, concatenated
    score: float  # at most 1; higher is more certain
    other: int | None = None  # the image that this one duplicates, or whose group it shares
    note: str = ""  # the suggested label, or a description of the problem


class ImageLocation(NamedTuple):
    """Says which split an image belongs to, and where the image is in that split."""

    split: str
    examples: Examples
    row: int


class Audit:
    """Audits several splits together.

    Images are numbered through all splits in order. Without `features`, wrong labels and outliers
    are not looked for. `effort` scales the number of pairs whose pixels are compared.
    """

    def __init__(
        self,
        splits: Mapping[str, Examples],
        task: str,
        dataset: TrainDataset,
        features: np.ndarray | None,
        effort: float = 1,
    ) -> None:
        self.splits = splits
        split_sizes = [len(examples) for examples in splits.values()]
        self._split_ids = np.repeat(np.arange(len(splits)), split_sizes)
        self._split_starts = np.cumsum([0, *split_sizes])
        self._digests = np.concatenate([examples.facts["digest"] for examples in splits.values()])
        thumbnails = make_thumbnails(list(splits.values()), dataset)

        distinct, self._pairs = duplicates.exact_duplicates(self._digests)
        vectors = neighbours.narrowed(_pixel_features(thumbnails) if features is None else features)
        neighbour_ids, distances = neighbours.nearest(vectors[distinct], NEIGHBOUR)
        max_pairs = round(effort * min(2 * len(distinct), _MAX_COMPARED_PAIRS + len(distinct) // 4))
        nearest_pairs = distinct[_nearest_pairs(neighbour_ids, distances, max(max_pairs, 200))]
        across_splits = _pairs_across_splits(vectors, distinct, self._split_ids)
        candidates = np.unique(np.vstack([nearest_pairs, across_splits]), axis=0)
        self._pairs += duplicates.confirm_pairs(thumbnails, candidates)
        # All copies of a photo have one id, which is the index of the first copy.
        links = [(pair.earlier, pair.later) for pair in self._pairs]
        self._photo_ids = lowest_in_component(len(self._digests), links)

        self._task, self._thumbnails = task, thumbnails
        self._vectors = None if features is None else vectors
        self._outliers = list(_find_outliers(distinct, distances[:, -1])) if distances.size else []

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """Lists the results by kind, the likeliest first."""
        findings = [*self._find_copies(), *self._find_shared_groups()]
        for problem in quality_problems(self._thumbnails):
            findings.append(Finding("quality", problem.image, problem.severity, note=problem.name))
        if self._vectors is not None and len(set(self._photo_ids)) >= _MIN_PHOTOS_FOR_STATISTICS:
            findings += [*self._find_wrong_labels(self._task, self._vectors), *self._outliers]
        return sorted(
            findings, key=lambda finding: (list(KINDS).index(finding.kind), -finding.score)
        )

    def locate(self, image: int) -> ImageLocation:
        split_id = self._split_ids[image]
        split = list(self.splits)[split_id]
        return ImageLocation(split, self.splits[split], int(image - self._split_starts[split_id]))

    def path(self, image: int) -> str:
        location = self.locate(image)
        return location.examples.path(location.row)

    def label(self, image: int) -> str:
        location = self.locate(image)
        return location.examples.label_text(location.row)

    def describe_counts(self, kinds: Iterable[str] = KINDS) -> str:
        """Returns the number of findings of each kind, as in "duplicates: 3, outliers: 0"."""
        counts = collections.Counter(finding.kind for finding in self.findings)
        return ", ".join(f"{KINDS[kind]}: {counts[kind]:,}" for kind in kinds)

    def leaks_into(self, splits: Mapping[str, Examples]) -> list[int]:
        """Returns the digests of held-out images that copy a training image or share its group.

        `splits` holds the audited images, which may have been split differently since the audit.
        """
        train = splits["train"]
        trained_photos = self._photo_ids[np.isin(self._digests, train.facts["digest"])]
        copy_digests = self._digests[np.isin(self._photo_ids, trained_photos)]
        leaks: set[int] = set()
        for split, examples in splits.items():
            if split == "train":
                continue
            is_leak = np.isin(examples.facts["digest"], copy_digests)
            if train.groups is not None and examples.groups is not None:
                trained_groups = set(train.groups)
                is_leak |= [group in trained_groups for group in examples.groups]
            leaks.update(examples.facts["digest"][is_leak].tolist())
        return sorted(leaks)

    def sets_to_keep_together(self) -> list[list[str]]:
        """Returns the names of each photo's copies, unless all of them are identical files.

        The list is cut to a size that fits in a config.
        """
        copies_by_photo = collections.defaultdict(list)
        for image in np.flatnonzero(np.bincount(self._photo_ids)[self._photo_ids] > 1).tolist():
            copies_by_photo[self._photo_ids[image]].append(image)
        name_sets = [
            [location.examples.names[location.row] for location in map(self.locate, copies)]
            for copies in copies_by_photo.values()
            if len(set(self._digests[copies])) > 1
        ]
        byte_counts = [len(ascii(names)) + 20 * len(names) for names in name_sets]
        listed_count = int(np.sum(np.cumsum(byte_counts) <= _MAX_DUPLICATE_LIST_BYTES))
        if listed_count < len(name_sets):
            log.warning(
                f"{len(name_sets) - listed_count:,} photos may have copies in different folds, "
                "which inflates the validation score. There are too many to list in the config. "
                "Remove the copies with `classifier audit`, or set train_dataset.group_pattern."
            )
        return name_sets[:listed_count]

    def _find_copies(self) -> Iterator[Finding]:
        """Yields one duplicate or leak for every copy of a photo except the first.

        A copy is paired with its most similar copy. It is paired with the photo's first copy
        instead if the first copy is in another split, or if the most similar copy comes later.
        """
        # The other image's index is negated, so that the earliest image wins a tie.
        best_matches: dict[int, tuple[float, int]] = {}
        for earlier, later, similarity in self._pairs:
            for image, other in ((later, earlier), (earlier, later)):
                best_matches[image] = max(best_matches.get(image, (0, 0)), (similarity, -other))
        for image, (similarity, negated_index) in sorted(best_matches.items()):
            first_copy = int(self._photo_ids[image])
            if first_copy == image:
                continue
            most_similar = -negated_index
            is_leak = self._split_ids[first_copy] != self._split_ids[image]
            other = first_copy if is_leak or most_similar > image else most_similar
            note = "under two labels" if self.label(other) != self.label(image) else ""
            yield Finding("leak" if is_leak else "duplicate", image, similarity, other, note)

    def _find_shared_groups(self) -> Iterator[Finding]:
        """Yields a leak for each image whose group also appears in an earlier split."""
        first_images: dict[str, int] = {}
        for start, examples in zip(self._split_starts.tolist(), self.splits.values(), strict=False):
            if examples.groups is None:
                continue
            for image, group in enumerate(examples.groups, start):
                first_image = first_images.setdefault(group, image)
                if first_image < start:
                    yield Finding("leak", image, 0.5, first_image, f"both of the group {group}")

    def _find_wrong_labels(self, task_name: str, features: np.ndarray) -> Iterator[Finding]:
        """Yields the images whose out-of-fold prediction contradicts their label.

        Copies of a photo share a fold, so the head that predicts an image has seen neither the
        image nor its duplicates (Northcutt et al. 2021).
        """
        train = next(iter(self.splits.values()))
        labels = np.concatenate([examples.labels for examples in self.splits.values()])
        task = make_task(task_name, train.class_names)
        task = dataclasses.replace(task, statistics=task.objective.statistics_of(labels))
        photos = np.unique(self._photo_ids)
        order = np.lexsort((self._digests[photos], train.kind.strata(labels)[photos]))
        folds = np.zeros(len(labels), int)
        folds[photos[order]] = np.arange(len(photos)) % _FOLDS
        logits = linear.out_of_fold_logits(
            task.objective.head_problem(labels), features, folds[self._photo_ids]
        )
        scores, suggested = task.scoring.suspicion(Outputs(labels, logits))
        for image in np.flatnonzero(scores >= SUSPICION_THRESHOLD).tolist():
            label = train.kind.text(suggested[image], train.class_names)
            yield Finding("label", image, float(scores[image]), note=label)


def _pixel_features(thumbnails: Thumbnails) -> np.ndarray:
    """Returns a substitute for a backbone's features: 8x8 pixels, made invariant to flips."""
    count, side = thumbnails.pixels.shape[:2]
    cell_side = side // 8
    cropped = thumbnails.pixels[:, : 8 * cell_side, : 8 * cell_side]
    coarse = cropped.reshape(count, 8, cell_side, 8, -1).mean((2, 4), np.float32)
    coarse -= coarse.mean((1, 2), keepdims=True)
    flipped = coarse[:, :, ::-1]
    return np.hstack([coarse + flipped, np.abs(coarse - flipped)]).reshape(count, -1)


def _nearest_pairs(neighbour_ids: np.ndarray, distances: np.ndarray, max_pairs: int) -> np.ndarray:
    """Returns the closest distinct pairs [N, 2] of an image and one of its nearest neighbours."""
    neighbour_ids = neighbour_ids[:, : duplicates.COMPARED_NEIGHBOURS]
    distances = distances[:, : duplicates.COMPARED_NEIGHBOURS]
    image_ids = np.arange(len(neighbour_ids)).repeat(neighbour_ids.shape[1])
    pairs = np.sort(np.stack([image_ids, neighbour_ids.ravel()], 1), axis=1)
    pairs, first_indices = np.unique(pairs, axis=0, return_index=True)
    return pairs[np.argsort(distances.ravel()[first_indices], kind="stable")[:max_pairs]]


def _pairs_across_splits(
    vectors: np.ndarray, distinct: np.ndarray, split_ids: np.ndarray
) -> np.ndarray:
    """Pairs held-out images with their nearest training image, since a leak inflates a score."""
    is_trained = split_ids[distinct] == 0
    trained, held_out = distinct[is_trained], distinct[~is_trained]
    if not len(held_out):
        return np.zeros((0, 2), int)
    ids, distances = neighbours.nearest(vectors[trained], 1, vectors[held_out])
    nearest_first = np.argsort(distances[:, 0], kind="stable")[:_MAX_PAIRS_ACROSS_SPLITS]
    return np.stack([trained[ids[:, 0]], held_out], 1)[nearest_first]


def _find_outliers(images: np.ndarray, distances: np.ndarray) -> Iterator[Finding]:
    """Yields the images whose distance to their neighbours is far above the median."""
    median = np.median(distances)
    deviation = 1.48 * np.median(np.abs(distances - median))
    for index in np.flatnonzero(distances > median + _OUTLIER_DEVIATIONS * deviation + 1e-6):
        yield Finding("outlier", int(images[index]), min(float(distances[index]), 1))
