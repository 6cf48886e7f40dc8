"""The scores of the model that ships: of its answers after the decisions, with their caveats.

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

_NONE = np.zeros(0, np.uint64)


class Seen(NamedTuple):
    """Holds the digests of the images that played a part in making a model."""

    trained: np.ndarray = _NONE
    near_copies: np.ndarray = _NONE  # other images, which an audit linked to those
    validated: np.ndarray = _NONE

    @classmethod
    def by(cls, run: RunDirectory) -> "Seen":
        trained, validated = (
            manifest.known_facts([run.manifest(split)])["digest"]
            for split in ("train", "validation")
        )
        return cls(trained, np.array(run.leaks(), np.uint64), validated)


def shipped_scores(
    spec: RunSpec, decisions: Decisions, answered: AnsweredSplit, seen: Seen, metrics: Sequence[str]
) -> Scores:
    """Returns those metrics, the decisions' outcome, any leaks, and a list of `warnings`."""
    task, (split, examples, outputs, decided) = decisions.task, answered
    count = len(outputs.labels)
    digests = examples.facts["digest"][:count]
    is_trained = np.isin(digests, seen.trained)
    is_leak = is_trained | np.isin(digests, seen.near_copies)
    validated = count if split == "validation" else int(np.isin(digests, seen.validated).sum())
    scores = score(task, outputs, examples, metrics)
    are_mostly_seen = 2 * (validated + is_trained.sum()) > count
    scores |= decisions.scores(outputs.labels, decided, was_fitted_to_these=bool(are_mostly_seen))
    if is_leak.any():
        clean, rest = np.flatnonzero(~is_leak), {"examples": 0}
        if len(clean):
            rest = score(task, outputs.subset(clean), examples.subset(clean), metrics)
        scores |= {"trained_on": int(is_trained.sum()), "without_leaks": rest}
    warnings = [*model_warnings(spec, task), *_leak_warnings(task, split, scores)]
    if validated and split != "validation":
        warnings.append(
            f"{validated:,} of these {count:,} images are in the run's validation data, by which "
            "the model was chosen and its decisions were fitted. That flatters the score."
        )
    if examples.is_corrected is not None and (changed := int(examples.is_corrected[:count].sum())):
        scores["corrected_labels"] = changed
    if split == "test":
        warnings += _correction_warnings(scores.get("corrected_labels", 0), examples.left_out)
    return scores | {"warnings": [*warnings, *task.presentation.doubts(split, scores)]}


def warnings_of(spec: RunSpec, task: Task, split: str, scores: Scores) -> list[str]:
    """Returns the warnings about any scores, including those that were stored without them."""
    if "warnings" in scores:
        return list(scores["warnings"])
    return [*model_warnings(spec, task), *task.presentation.doubts(split, scores)]


def describe_scores(task: Task, scores: Scores) -> Iterator[str]:
    """Puts the score without leaks, and the decisions' outcome, into sentences."""
    if (rest := scores.get("without_leaks")) and rest["examples"]:
        leaks = scores["examples"] - rest["examples"]
        yield (
            f"Without the {leaks:,} that leak from the training data, the {task.main} is "
            f"{task.presentation.show(rest[task.main])} "
            f"({task.presentation.describe_sample(rest)})."
        )
    if not (found := scores.get("decision")):
        return
    text = f"It answers {found['answered']:.1%} of them"
    if (accepted := found.get(task.main)) is not None:
        text += f", with {task.main} {task.presentation.show(accepted)}"
    yield f"{text}; {found['unsure']:.1%} are unsure, and {found['unfamiliar']:.1%} unfamiliar."
    for name, each in found["targets"].items():
        if each["value"] is not None:
            yield _describe_target(name, each)


def _describe_target(name: str, outcome: Scores) -> str:
    text, value = f"The target of {outcome['target']:g} for {name}", f"{outcome['value']:.2%}"
    if outcome["held"] is None:
        text += f" was fitted with these images' help, so its {value} here is no test of it."
    else:
        text += f" {'held' if outcome['held'] else 'did not hold'}: {value}."
    if (rate := outcome.get("false_positive_rate")) is None:
        return text
    return (
        f"{text} {outcome['false_positives']:,} of the {outcome['negatives']:,} other images get "
        f"that answer too, a false-positive rate of {rate:.2%}."
    )


def _leak_warnings(task: Task, split: str, scores: Scores) -> Iterator[str]:
    if not (rest := scores.get("without_leaks")):
        return
    count, trained = scores["examples"], scores["trained_on"]
    kinds = [f"{trained:,} of these {count:,} were trained on"] if trained else []
    if near := count - rest["examples"] - trained:
        kinds.append(
            f"{near:,} of these {count:,} {split} images are near-duplicates of training images, "
            "or share a group with them"
        )
    text = f"{', and '.join(kinds)}, which flatters the score."
    if rest["examples"]:
        text += (
            f" On the other {rest['examples']:,}, it is {task.presentation.show(rest[task.main])}."
        )
    yield text


def _correction_warnings(changed: int, left_out: int) -> Iterator[str]:
    effects = [f"changed the labels of {changed:,} of these test images"] if changed else []
    if left_out:
        effects.append(f"left out {left_out:,} of the test images")
    if effects:
        yield (
            f"train_dataset.corrections {', and '.join(effects)}. The score cannot be compared "
            "with one on the original test data."
        )
