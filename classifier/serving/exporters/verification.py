"""Compares a converted model's answers with the trained model's, before anything is written."""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.errors import RunError, UserError, argument
from classifier.inference.exported_files import Answers
from classifier.runtime.startup import native_stderr_hidden
from classifier.serving.served import ServedModel
from classifier.tasks.records import Outputs, Scores

log = logging.getLogger(__name__)
CALIBRATION_IMAGES = 200
_BATCH_SIZE = 16
_TIMED_IMAGES = 3  # run one at a time for timing, when `batch_runners` give the answers
_MAX_SKILL_LOSS = 0.01  # the allowed drop in `Scoring.skill`
_MAX_CHANGED_FRACTION = 0.03  # of the images, whose class, tags, values or decision may change


class TooLossy(UserError):
    """Signals that every conversion at this precision changes too many of the model's answers."""


@dataclasses.dataclass(frozen=True)
class Converted:
    """Holds a converted model's files, and functions that run the model in its own runtime."""

    files: dict[str, bytes]  # keyed by file name
    prepare: Callable[[bytes], Any]  # turns one encoded image into the input of `run`
    run: Callable[[Any], Answers]
    tolerance: float | None = None  # a lossless conversion's limit on `Task.max_difference`
    quantization: str = ""  # what is stored as int8, such as "weights"
    # Each of these answers a batch of encoded images. If there are any, `run` is only timed.
    batch_runners: Sequence[Callable[[list[bytes]], Answers]] = ()

    @property
    def size(self) -> int:
        """Returns the total size of the files, in bytes."""
        return sum(map(len, self.files.values()))


class Verified(NamedTuple):
    """Holds a conversion, and the results of comparing it with the trained model."""

    converted: Converted
    check: dict[str, Any]  # stored as `check` in the export's `classifier.json`


class _Measurement(NamedTuple):
    """Holds a conversion's speed, and the results of comparing it with the trained model."""

    seconds_per_image: float
    check: dict[str, Any]


class Verifier:
    """Compares conversions with the trained model, on `examples` and then on `extra_examples`.

    At most `max_examples` of `examples` are used. If `split` names their split, they are also
    scored against their labels.
    """

    def __init__(
        self,
        served: ServedModel,
        examples: Examples,
        split: str | None,
        max_examples: int,
        extra_examples: Examples | None = None,
    ) -> None:
        self.served = served
        self.task = served.task
        self.split = split
        self.examples = examples.subset(samples.spread(examples, max_examples))
        self.extra_examples = extra_examples

    def best_of(self, title: str, conversions: Iterable[Converted]) -> Verified:
        """Returns the first conversion that keeps both the model's answers and its score.

        If there is none, it returns the conversion that changes the fewest answers, with a warning
        about the score. If even that conversion changes too many answers, it raises `TooLossy`.
        """
        rejected = []
        for converted in conversions:
            seconds_per_image, check = self._measure(converted)
            name = f"{title} {converted.quantization}".rstrip()
            size = f"{converted.size / 1e6:,.2f} MB"
            log.info(f"{name}: {size}, {self._describe(seconds_per_image, check)}.")
            keeps_answers = check["changed_answers"] <= _MAX_CHANGED_FRACTION
            if converted.tolerance or (keeps_answers and check["lost"] <= _MAX_SKILL_LOSS):
                return Verified(converted, check)
            rejected.append(Verified(converted, check))
        best = min(rejected, key=lambda candidate: candidate.check["changed_answers"])
        changed = best.check["changed_answers"]
        if changed > _MAX_CHANGED_FRACTION:
            raise TooLossy(
                f"{argument('precision')}: {title} changes the answers for {changed:.1%} of "
                f"{best.check['compared']:,} images, which is over the limit of "
                f"{_MAX_CHANGED_FRACTION:.0%}, so the export was not written. Use a higher "
                "precision."
            )
        if len(rejected) > 1:
            log.info(f"Keeping the conversion with int8 {best.converted.quantization}.")
        log.warning(
            f"{title} lowers the score by more than one percentage point. Try a higher "
            f"{argument('precision')}."
        )
        return best

    def _describe(self, seconds_per_image: float, check: dict[str, Any]) -> str:
        """Returns a log line with an export's speed, its score, and how many answers differ."""
        metric = self.task.main
        show = self.task.presentation.show
        text = f"{1e3 * seconds_per_image:,.1f} ms per image on this machine"
        if metric in check:
            text += (
                f"; {metric} {show(check[metric])} on {check['examples']:,} {self.split} examples, "
                f"where the trained model has {show(check[f'trained_{metric}'])}"
            )
        if self.split or check["changed_answers"]:
            compared = check["compared"]
            changed = round(check["changed_answers"] * compared)
            text += f"; the answers for {changed:,} of {compared:,} images differ"
        return text

    def _measure(self, converted: Converted) -> _Measurement:
        """Runs and times a conversion. Raises a RunError if it exceeds its tolerance."""
        rows = []
        durations = []
        with quietly():
            files = (file for batch in self._batches() for file in batch)
            for file in itertools.islice(files, _TIMED_IMAGES if converted.batch_runners else None):
                model_input = converted.prepare(file)
                start = time.perf_counter()
                rows.append(converted.run(model_input))
                durations.append(time.perf_counter() - start)
            results = [
                _concatenate(list(map(run, self._batches()))) for run in converted.batch_runners
            ]
        results = results or [_concatenate(rows)]
        name = self.task.answer_name
        expected = self._expected[name]
        differences = [self.task.max_difference(result[name], expected) for result in results]
        difference = float(np.max(differences))
        # The negated comparison also catches NaN.
        if not difference <= (converted.tolerance or np.finfo("f4").max):
            raise RunError(
                f"the export's answers differ from the model's by {difference:.2g}, so the export "
                "was not written. Check for a layer that is random outside of training, or that "
                "keeps state in Python."
            )
        return _Measurement(float(np.median(durations)), self._compare(results[0], difference))

    def _compare(self, actual: Answers, largest_difference: float) -> dict[str, Any]:
        """Counts the answers that a conversion changes, and scores it if there is a `split`."""
        task = self.task
        expected = self._expected
        # If an export has only probabilities, its callers take the likeliest class themselves.
        is_changed = task.answers_differ(task.decide(actual[task.answer_name]) | actual, expected)
        check: dict[str, Any] = {
            "examples": len(self.examples),
            "compared": len(is_changed),
            "largest_difference": largest_difference,
            "outputs": sorted(actual),
            "split": self.split,
        }
        if "decision_id" in expected:
            is_decision_changed = actual["decision_id"] != expected["decision_id"]
            check["changed_decisions"] = float(is_decision_changed.mean())
            is_changed |= is_decision_changed
        check["changed_answers"] = float(is_changed.mean())
        check["lost"] = 0.0
        if self.split:
            exported_scores = self._score(actual)
            trained_scores = self._score(expected)
            check[task.main] = exported_scores[task.main]
            check[f"trained_{task.main}"] = trained_scores[task.main]
            check["lost"] = task.scoring.skill(trained_scores) - task.scoring.skill(exported_scores)
        return check

    def _score(self, answers: Answers) -> Scores:
        """Scores the answers for `examples`, and ignores the answers for `extra_examples`."""
        labels = self.examples.labels
        logits = self.task.logits_of(answers[self.task.answer_name][: len(labels)])
        return self.task.scoring.metrics(Outputs(labels, logits))

    def _batches(self) -> Iterator[list[bytes]]:
        yield from file_batches(self.examples)
        if self.extra_examples:
            yield from file_batches(self.extra_examples)

    @functools.cached_property
    def _expected(self) -> Answers:
        """Returns the Keras model's answers, with the images preprocessed as in evaluation.

        No serving signature is used here, so that a fault in a signature shows up as a difference.
        """
        run = self.served.outputs
        resize = self.served.preprocessing.from_bytes
        # For a single batch, tracing would take longer than it saves.
        if self.extra_examples or len(self.examples) > _BATCH_SIZE:
            run = tf.function(run, autograph=self.served.needs_autograph)
            resize = tf.function(resize)
        batches = []
        for files in self._batches():
            outputs = run(tf.stack([resize(tf.constant(file)) for file in files]))
            batches.append({name: values.numpy() for name, values in outputs.items()})
        return _concatenate(batches)


def file_batches(examples: Examples, max_examples: int | None = None) -> Iterator[list[bytes]]:
    """Yields batches of encoded images: all of the examples, or an evenly spread sample."""
    indices = samples.spread(examples, max_examples or len(examples))
    for batch in np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE)):
        yield samples.files_of(examples, batch)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences all output, logs and warnings. The converters print a lot even when they succeed."""
    with (
        native_stderr_hidden(),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        level = logging.root.manager.disable
        logging.disable()
        try:
            yield
        finally:
            logging.disable(level)


def _concatenate(batches: list[Answers]) -> Answers:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
