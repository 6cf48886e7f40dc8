"""Runs a converted model beside the trained one, before anything is written."""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.errors import RunError, UserError
from classifier.inference.model import Answers
from classifier.runtime.startup import native_stderr_hidden
from classifier.serving.served import ServedModel
from classifier.tasks.records import Outputs

log = logging.getLogger(__name__)
CALIBRATION_IMAGES = 200
_BATCH = 16
_TIMED_IMAGES = 3  # where the answers come from batches
_MOST_LOST = 0.01  # of the score
MOST_CHANGED = 0.03  # of the images, whose class, tags, numbers or decision may differ


class TooLossy(UserError):
    """No conversion at this precision keeps the model's answers."""


@dataclasses.dataclass(frozen=True)
class Converted:
    """Holds a model's files, and the way to run it in its own runtime."""

    files: dict[str, bytes]  # by name
    prepare: Callable[[bytes], Any]  # an image's file to the runtime's input
    run: Callable[[Any], Answers]
    tolerance: float | None = None  # of an answer, where the conversion should lose nothing
    how: str = ""
    run_files: Sequence[Callable[[list[bytes]], Answers]] = ()  # each way that takes a batch

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))


class Verifier:
    """Compares conversions with the trained model, on `examples` and then on the `extra` ones.

    With a `split` to name them by, `examples` are scored against their labels too.
    """

    def __init__(
        self,
        served: ServedModel,
        examples: Examples,
        split: str | None,
        most: int,
        extra: Examples | None = None,
    ) -> None:
        self.served, self.task, self.split = served, served.task, split
        self.examples, self.extra = examples.subset(samples.spread(examples, most)), extra

    def best_of(
        self, title: str, conversions: Iterable[Converted]
    ) -> tuple[Converted, dict[str, Any]]:
        """Returns the first that loses little, with its figures.

        If all lose over a point of the score, it is the one that changes the fewest answers. If
        even that changes too many, nothing is returned.
        """
        tried = []
        for converted in conversions:
            seconds, figures = self._measure(converted)
            size = f"{converted.size / 1e6:,.2f} MB"
            log.info(f"{title}{converted.how}: {size}, {self._in_words(seconds, figures)}.")
            is_close = figures["changed_answers"] <= MOST_CHANGED and figures["lost"] <= _MOST_LOST
            if converted.tolerance or is_close:
                return converted, figures
            tried.append((converted, figures))
        converted, figures = min(tried, key=lambda each: each[1]["changed_answers"])
        if (changed := figures["changed_answers"]) > MOST_CHANGED:
            raise TooLossy(
                f"--precision: {title} changes the answers for {changed:.1%} of "
                f"{figures['compared']:,} images, over the limit of {MOST_CHANGED:.0%}, so it was "
                "not written. Use a wider precision."
            )
        if len(tried) > 1:
            log.info(f"The one with int8{converted.how} is kept.")
        log.warning(f"{title} loses over a point of the score. Try a wider --precision.")
        return converted, figures

    def _in_words(self, seconds: float, figures: dict[str, Any]) -> str:
        text, main, show = (
            f"{1e3 * seconds:,.1f} ms an image here",
            self.task.main,
            self.task.presentation.show,
        )
        if main in figures:
            text += (
                f"; {main} {show(figures[main])} on {figures['examples']:,} {self.split} examples, "
                f"where the trained model has {show(figures[f'trained_{main}'])}"
            )
        if self.split or figures["changed_answers"]:
            changed, compared = figures["changed_answers"], figures["compared"]
            text += f"; the answers for {round(changed * compared):,} of {compared:,} images differ"
        return text

    def _measure(self, converted: Converted) -> tuple[float, dict[str, Any]]:
        """Returns the seconds that a conversion takes for one image, and its figures."""
        task, name, rows, times = self.task, self.task.answer_name, [], []
        with quietly():
            alone = (file for batch in self._batches() for file in batch)
            for file in itertools.islice(alone, _TIMED_IMAGES if converted.run_files else None):
                given, began = converted.prepare(file), time.perf_counter()
                rows.append(converted.run(given))
                times.append(time.perf_counter() - began)
            ways = [_joined(list(map(run, self._batches()))) for run in converted.run_files]
        ways, expected = ways or [_joined(rows)], self._expected
        found = ways[0]
        difference = float(np.max([task.distance(way[name], expected[name]) for way in ways]))
        if not difference <= (converted.tolerance or np.finfo("f4").max):
            raise RunError(
                f"the export's answers differ from the model's by {difference:.2g}, so it was not "
                "written. Is a layer random outside of training, or does it keep state in Python?"
            )
        # An export that has only probabilities leaves it to its caller to take the likeliest.
        is_changed = task.differs(task.decide(found[name]) | found, expected)
        figures: dict[str, Any] = {"examples": len(self.examples), "compared": len(is_changed)}
        figures |= {"largest_difference": difference, "outputs": sorted(found), "split": self.split}
        if "decision_id" in expected:
            has_other_decision = found["decision_id"] != expected["decision_id"]
            figures["changed_decisions"] = float(has_other_decision.mean())
            is_changed |= has_other_decision
        figures |= {"changed_answers": float(is_changed.mean()), "lost": 0.0}
        if self.split:
            labels = self.examples.labels
            own, trained = (
                task.scoring.metrics(Outputs(labels, task.logits_of(x[name][: len(labels)])))
                for x in (found, expected)
            )
            figures |= {task.main: own[task.main], f"trained_{task.main}": trained[task.main]}
            figures["lost"] = task.scoring.skill(trained) - task.scoring.skill(own)
        return float(np.median(times)), figures

    def _batches(self) -> Iterator[list[bytes]]:
        yield from files_of(self.examples)
        if self.extra:
            yield from files_of(self.extra)

    @functools.cached_property
    def _expected(self) -> Answers:
        """Of the Keras model, given what evaluation makes of the files: not by any signature."""
        outputs, resize = self.served.outputs, self.served.preprocessing.from_bytes
        if (
            self.extra or len(self.examples) > _BATCH
        ):  # for fewer, tracing takes longer than it saves
            is_users = bool(self.served.spec.config.model.import_path)
            outputs, resize = tf.function(outputs, autograph=is_users), tf.function(resize)
        resized = ([resize(tf.constant(file)) for file in files] for files in self._batches())
        batches = (outputs(tf.stack(images)) for images in resized)
        return _joined([{key: x.numpy() for key, x in batch.items()} for batch in batches])


def files_of(examples: Examples, most: int | None = None) -> Iterator[list[bytes]]:
    """In batches."""
    chosen = samples.spread(examples, most or len(examples))
    for ids in np.split(chosen, range(_BATCH, len(chosen), _BATCH)):
        yield samples.files_of(examples, ids)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The converters print much, also when all is well."""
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


def _joined(batches: list[Answers]) -> Answers:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
