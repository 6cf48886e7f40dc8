"""Scores the model as it is exported, with its decisions applied, and lists the caveats.

`evaluate`, the report, the model card and `summary.json` all take their figures from here.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from classifier.data import manifest
from classifier.evaluation.scores import score
from classifier.inference.decisions import Decisions, model_warnings
from classifier.inference.model import AnsweredSplit
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task
from classifier.tasks.records import Scores

_NO_DIGESTS = np.zeros(0, np.uint64)


class SeenImages(NamedTuple):
    """Holds the digests of the images that a model was trained or validated on."""

    trained: np.ndarray = _NO_DIGESTS
    near_copies: np.ndarray = _NO_DIGESTS  # other images that an audit linked to training images
    validated: np.ndarray = _NO_DIGESTS

    @classmethod
    def by(cls, run: RunDirectory) -> "SeenImages":
        """Reads the digests from a run's manifests and its record of leaks."""
        trained, validated = (
            manifest.known_facts([run.manifest(split)])["digest"]
            for split in ("train", "validation")
        )
        return cls(trained, np.array(run.leaks(), np.uint64), np.setdiff1d(validated, trained))


def shipped_scores(
    spec: RunSpec,
    decisions: Decisions,
    answered: AnsweredSplit,
    seen: SeenImages,
    metrics: Sequence[str],
) -> Scores:
    """Returns the named metrics, the outcome of the decisions, and a list of `warnings`.

    If some examples leak from the training data, the scores of the other examples are given under
    `without_leaks`.
    """
    task = decisions.task
    split, examples, outputs, decided, is_out_of_fold, _ = answered
    if is_out_of_fold:  # Each image was answered by a head that had not seen the image's fold.
        seen = SeenImages()
    count = len(outputs.labels)
    digests = examples.facts["digest"][:count]
    is_trained = np.isin(digests, seen.trained)
    is_leak = is_trained | np.isin(digests, seen.near_copies)
    validated = count if split == "validation" else int(np.isin(digests, seen.validated).sum())
    scores = score(task, outputs, examples, metrics)
    if is_out_of_fold:
        scores["out_of_fold"] = True
    are_mostly_seen = 2 * (validated + is_trained.sum()) > count
    scores |= decisions.scores(outputs.labels, decided, was_fitted_to_these=bool(are_mostly_seen))
    if is_leak.any():
        clean = np.flatnonzero(~is_leak)
        clean_scores = {"examples": 0}
        if len(clean):
            clean_scores = score(task, outputs.subset(clean), examples.subset(clean), metrics)
        scores |= {"trained_on": int(is_trained.sum()), "without_leaks": clean_scores}
    warnings = [*model_warnings(spec, task), *_leak_warnings(task, split, scores)]
    if validated and split != "validation":
        warnings.append(
            f"{validated:,} of these {count:,} images are in the run's validation data, which was "
            "used to select the model and to fit its decisions. So the score is optimistic."
        )
    corrected = 0 if examples.is_corrected is None else int(examples.is_corrected[:count].sum())
    if corrected:
        scores["corrected_labels"] = corrected
    if split == "test":
        warnings += _correction_warnings(corrected, examples.left_out)
    warnings += task.presentation.reliability_warnings(split, scores)
    return scores | {"warnings": warnings}


def warnings_of(spec: RunSpec, task: Task, split: str, scores: Scores) -> list[str]:
    """Returns the warnings in `scores`, or derives them if the scores were stored without any."""
    if "warnings" in scores:
        return list(scores["warnings"])
    return [*model_warnings(spec, task), *task.presentation.reliability_warnings(split, scores)]


def describe_scores(task: Task, scores: Scores) -> Iterator[str]:
    """Yields sentences that state the score without leaks, and the outcome of the decisions."""
    presentation = task.presentation
    clean_scores = scores.get("without_leaks")
    if clean_scores and clean_scores["examples"]:
        leaks = scores["examples"] - clean_scores["examples"]
        yield (
            f"Without the {leaks:,} images that leak from the training data, the {task.main} is "
            f"{presentation.show(clean_scores[task.main])} "
            f"({presentation.describe_sample(clean_scores)})."
        )
    decision = scores.get("decision")
    if not decision:
        return
    text = f"The model answers {decision['answered']:.1%} of the images"
    if (accepted_score := decision.get(task.main)) is not None:
        text += f", with {task.main} {presentation.show(accepted_score)}"
    # A share of zero is left out, since it would suggest a check that the model may not have.
    for verdict in ("unsure", "unfamiliar"):
        if decision[verdict]:
            text += f"; {decision[verdict]:.1%} are {verdict}"
    yield f"{text}."
    for name, outcome in decision["targets"].items():
        if outcome["value"] is not None:
            yield _describe_target(name, outcome)


def _describe_target(name: str, outcome: Scores) -> str:
    """States whether one precision or recall target held, and what it cost in false positives."""
    text = f"The target of {outcome['target']:g} for {name}"
    value = f"{outcome['value']:.2%}"
    if outcome["held"] is None:
        text += f" was fitted using these images, so the {value} here is not an independent test."
    else:
        text += f" {'held' if outcome['held'] else 'did not hold'}: {value}."
    if (rate := outcome.get("false_positive_rate")) is None:
        return text
    return (
        f"{text} {outcome['false_positives']:,} of the {outcome['negatives']:,} other images get "
        f"that answer too, a false-positive rate of {rate:.2%}."
    )


def _leak_warnings(task: Task, split: str, scores: Scores) -> Iterator[str]:
    """Yields a warning if some of the scored images leak from the training data."""
    clean_scores = scores.get("without_leaks")
    if not clean_scores:
        return
    count = scores["examples"]
    trained = scores["trained_on"]
    clean = clean_scores["examples"]
    near_duplicates = count - clean - trained
    leaks = []
    if trained:
        leaks.append(f"{trained:,} of these {count:,} images were trained on")
    if near_duplicates:
        leaks.append(
            f"{near_duplicates:,} of these {count:,} {split} images are near-duplicates of "
            "training images, or share a group with them"
        )
    text = f"{', and '.join(leaks)}, so the score is optimistic."
    if clean:
        clean_score = task.presentation.show(clean_scores[task.main])
        text += f" On the other {clean:,}, the {task.main} is {clean_score}."
    yield text


def _correction_warnings(relabelled: int, left_out: int) -> Iterator[str]:
    """Yields a warning if `train_dataset.corrections` changed the test data."""
    effects = []
    if relabelled:
        effects.append(f"changed the labels of {relabelled:,} of these test images")
    if left_out:
        effects.append(f"left out {left_out:,} of the test images")
    if effects:
        yield (
            f"train_dataset.corrections {', and '.join(effects)}. This score cannot be compared "
            "with a score on the original test data."
        )
