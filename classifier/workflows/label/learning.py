"""Fits a linear head to the labels so far, and measures it on the random sample."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from classifier.inference.heads import linear
from classifier.tasks.objective import HeadProblem
from classifier.workflows.label.pile import Pile
from classifier.workflows.label.snapshot import Snapshot

Labels = tuple[str, ...]
_STRENGTH = 30.0  # So few labels are too few to choose a penalty by cross-validation.
_MAX_FITTED = 4000  # More labels would hardly change the suggestions, but would delay them.
_MAX_TAG_WEIGHT = 5
_HINTED_LABELS_PER_CLASS = 4  # From this many labels on, zero-shot answers no longer help.
_FEWEST_IN_CURVE = 10


class Head(NamedTuple):
    """Holds a fitted layer, and the classes or tags of its outputs."""

    layer: linear.LinearHead
    names: Sequence[str]
    has_tags: bool

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        logits = self.layer.logits(features)
        return expit(logits) if self.has_tags else softmax(logits, axis=1)

    def answers(self, features: np.ndarray) -> list[Labels]:
        probabilities = self.probabilities(features)
        if not self.has_tags:
            return [(self.names[index],) for index in probabilities.argmax(1).tolist()]
        return [tuple(itertools.compress(self.names, row >= 0.5)) for row in probabilities]

    def margins(self, features: np.ndarray) -> np.ndarray:
        """Returns the gap between the two likeliest classes, or the least certain tag's."""
        probabilities = self.probabilities(features)
        if self.has_tags:
            return np.abs(2 * probabilities - 1).min(1)
        second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
        return first - second


class Score(NamedTuple):
    """Holds how many of the random sample's images a head answers exactly right."""

    labels: int  # how many labels the head learnt from
    correct: int
    examples: int


@dataclasses.dataclass(frozen=True)
class Fit:
    """Holds what the model makes of one snapshot."""

    version: int = -1
    head: Head | None = None  # None until there are two classes to tell apart
    hinted_head: Head | None = None  # This also learnt from zero-shot answers, at the very start.
    hints: Mapping[int, str] = dataclasses.field(default_factory=dict)  # those answers, by row
    margins: np.ndarray | None = None  # by row; infinite for an image without features
    training: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    score: Score | None = None

    def suggestions(self, pile: Pile, rows: Sequence[int]) -> list[Labels | None]:
        head = self.hinted_head or self.head
        encoded = [row for row in rows if pile.is_encoded[row]] if head else []
        answers = {}
        if head and encoded:
            answers = dict(zip(encoded, head.answers(pile.features[encoded]), strict=True))
        return [(self.hints[row],) if row in self.hints else answers.get(row) for row in rows]


def fit(snapshot: Snapshot, pile: Pile, zero_shot: Mapping[int, str]) -> Fit:
    """Fits the model. `zero_shot` has an image-text model's answers for some rows."""
    is_encoded = pile.is_encoded.copy()
    training = _apart_from_sample(snapshot, pile, is_encoded)
    labels = {row: snapshot.entries[row].labels for row in training.tolist()}
    has_tags = snapshot.vocabulary.has_tags
    head = _fit_head(pile, labels, has_tags)

    hints = _useful_hints(snapshot, zero_shot)
    hinted_labels = {row: (name,) for row, name in hints.items() if is_encoded[row]}
    hinted_head = _fit_head(pile, hinted_labels | labels, has_tags) if hinted_labels else None
    margins = None
    if head:
        margins = np.concatenate([head.margins(part) for part in pile.feature_chunks()])
        margins[~is_encoded] = np.inf
    score = _score(head, len(training), snapshot, pile) if head else None
    return Fit(snapshot.version, head, hinted_head, hints, margins, training, score)


def needs_hints(snapshot: Snapshot) -> bool:
    """Tells whether there are so few labels that zero-shot answers are better suggestions."""
    return len(snapshot.training) < _HINTED_LABELS_PER_CLASS * len(snapshot.vocabulary.names)


def learning_curve(snapshot: Snapshot, pile: Pile, latest: Fit) -> list[Score]:
    """Scores heads on the first half, quarter and so on of the labels, and then on all of them."""
    if not latest.score:
        return []
    scores = [latest.score]
    count = len(latest.training) // 2
    while count >= _FEWEST_IN_CURVE and len(scores) < 6:
        labels = {row: snapshot.entries[row].labels for row in latest.training[:count].tolist()}
        head = _fit_head(pile, labels, snapshot.vocabulary.has_tags)
        if head and (score := _score(head, count, snapshot, pile)):
            scores.append(score)
        count //= 2
    return scores[::-1]


def _apart_from_sample(snapshot: Snapshot, pile: Pile, is_encoded: np.ndarray) -> np.ndarray:
    """Returns the training rows with features, without copies or group mates of the sample."""
    training = snapshot.training[is_encoded[snapshot.training]]
    digests = pile.facts["digest"]
    training = training[~np.isin(digests[training], digests[snapshot.sample])]
    held_groups = set(pile.groups[snapshot.sample]) - {""}
    return training[np.array([group not in held_groups for group in pile.groups[training]], bool)]


def _useful_hints(snapshot: Snapshot, zero_shot: Mapping[int, str]) -> dict[int, str]:
    vocabulary = snapshot.vocabulary
    if not needs_hints(snapshot):
        return {}
    names = {row: vocabulary.current_name(name) for row, name in zero_shot.items()}
    return {
        row: name
        for row, name in names.items()
        if snapshot.is_open[row] and name in vocabulary.names
    }


def _fit_head(pile: Pile, labels: Mapping[int, Labels], has_tags: bool) -> Head | None:
    """Fits a head in which a rare class counts as much as a common one."""
    kinds = {each: index for index, each in enumerate(sorted(set(labels.values())))}
    if len(kinds) < 2:
        return None
    strata = np.array([kinds[each] for each in labels.values()])
    chosen = linear.stratified_sample(strata, _MAX_FITTED)
    features = pile.features[np.array(list(labels))[chosen]]
    strata = strata[chosen]
    names = sorted({name for each in kinds for name in each})
    if has_tags:
        targets = np.array([[name in each for name in names] for each in kinds], np.int8)[strata]
        positives = targets.sum(0)
        weights = np.sqrt((len(targets) - positives) / positives).clip(1, _MAX_TAG_WEIGHT)
        problem = HeadProblem("sigmoids", targets, weights, strata)
    else:
        weights = len(strata) / (len(names) * np.bincount(strata))
        problem = HeadProblem("softmax", strata, weights, strata)
    layer = linear.fit_with_strength(problem, features, np.arange(len(strata)), _STRENGTH)
    return Head(layer, names, has_tags)


def _score(head: Head, label_count: int, snapshot: Snapshot, pile: Pile) -> Score | None:
    sample = snapshot.sample[pile.is_encoded[snapshot.sample]].tolist()
    if not sample:
        return None
    answers = head.answers(pile.features[sample])
    truths = (snapshot.entries[row].labels for row in sample)
    correct = sum(answer == truth for answer, truth in zip(answers, truths, strict=True))
    return Score(label_count, correct, len(sample))
