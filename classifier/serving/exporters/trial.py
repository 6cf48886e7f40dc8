"""Runs a converted model beside the trained one, before anything is written."""

import contextlib
import dataclasses
import functools
import io
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.errors import RunError
from classifier.runtime.startup import native_stderr_hidden
from classifier.serving.served import ServedModel
from classifier.tasks.base import Outputs

log = logging.getLogger(__name__)
CALIBRATION_IMAGES = 200
_BATCH = 16
_TIMED_IMAGES = 3  # where the answers come from batches
_MOST_LOST = 0.01  # of the score
_MOST_CHANGED = 0.03  # of the decisions
Answers = dict[str, np.ndarray]  # a batch's outputs, named as `ServedModel.outputs` names them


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


class Trial:
    """Compares conversions with the trained model. Without a `split`, it gives no scores."""

    def __init__(
        self, served: ServedModel, examples: Examples, split: str | None, most: int
    ) -> None:
        self.served, self.task, self.split = served, served.task, split
        self.examples = examples.subset(samples.spread(examples, most))

    def best_of(
        self, title: str, conversions: Iterable[Converted]
    ) -> tuple[Converted, dict[str, Any]]:
        """The first that loses little, or else the one that loses least; and its figures."""
        tried = []
        for converted in conversions:
            harm, seconds, figures = self._measure(converted)
            size = f"{converted.size / 1e6:,.2f} MB"
            log.info(f"{title}{converted.how}: {size}, {self._in_words(seconds, figures)}.")
            tried.append((harm, converted, figures))
            if harm <= 1:
                break
        harm, converted, figures = min(tried, key=lambda each: each[0])
        if len(tried) > 1:
            log.info(f"The one with int8{converted.how} is kept.")
        if harm > 1:
            is_changed = figures.get("changed_decisions", 0) > _MOST_CHANGED
            why = "changes decisions" if is_changed else "loses over a point"
            log.warning(f"{title} {why}. Try a wider --precision.")
        return converted, figures

    def _in_words(self, seconds: float, figures: dict[str, Any]) -> str:
        text, main, show = f"{1e3 * seconds:,.1f} ms an image here", self.task.main, self.task.show
        if main in figures:
            text += (
                f"; {main} {show(figures[main])} on {figures['examples']:,} {self.split} examples, "
                f"where the trained model has {show(figures[f'trained_{main}'])}"
            )
        changed = figures.get("changed_decisions")
        return f"{text}; {changed:.1%} of the decisions differ" if changed else text

    def _measure(self, converted: Converted) -> tuple[float, float, dict[str, Any]]:
        """Its harm, where 1 is the most that is acceptable; its seconds an image; its figures."""
        task, name, rows, times = self.task, self.task.answer_name, [], []
        with quietly():
            alone = files_of(self.examples, _TIMED_IMAGES if converted.run_files else None)
            for file in (file for batch in alone for file in batch):
                given, began = converted.prepare(file), time.perf_counter()
                rows.append(converted.run(given))
                times.append(time.perf_counter() - began)
            ways = [_joined(list(map(run, files_of(self.examples)))) for run in converted.run_files]
        ways, expected = ways or [_joined(rows)], self._expected
        found = ways[0]
        difference = float(np.max([task.distance(way[name], expected[name]) for way in ways]))
        if not difference <= (converted.tolerance or np.finfo("f4").max):
            raise RunError(
                f"the export's answers differ from the model's by {difference:.2g}, so it was not "
                "written. Is a layer random outside of training, or does it keep state in Python?"
            )
        figures: dict[str, Any] = {"examples": len(self.examples), "largest_difference": difference}
        figures |= {"outputs": sorted(found), "split": self.split}
        harm = 0.0
        if "decision_id" in expected:
            figures["changed_decisions"] = changed = float(
                np.mean(found["decision_id"] != expected["decision_id"])
            )
            harm = changed / _MOST_CHANGED
        if self.split:
            own, trained = (
                task.metrics(Outputs(self.examples.labels, task.logits_of(x[name])))
                for x in (found, expected)
            )
            figures |= {task.main: own[task.main], f"trained_{task.main}": trained[task.main]}
            harm = max(harm, (task.skill(trained) - task.skill(own)) / _MOST_LOST)
        return 0 if converted.tolerance else harm, float(np.median(times)), figures

    @functools.cached_property
    def _expected(self) -> Answers:
        """Of the Keras model, given what evaluation makes of the files: not by any signature."""
        outputs, resize = self.served.outputs, self.served.preprocessing.from_bytes
        if len(self.examples) > _BATCH:  # for fewer, tracing takes longer than it saves
            is_users = bool(self.served.spec.config.model.import_path)
            outputs, resize = tf.function(outputs, autograph=is_users), tf.function(resize)
        resized = (
            [resize(tf.constant(file)) for file in files] for files in files_of(self.examples)
        )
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
