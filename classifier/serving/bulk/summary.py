"""Sums up a job's answers: the classes, the refusals, and any drift from the training data."""

import collections
import functools
from collections.abc import Iterator

from classifier.inference import drift
from classifier.inference.decisions import VERDICTS
from classifier.inference.model import Model
from classifier.serving.batches import MEASURES, Result
from classifier.text import count_images

_MAX_LISTED_CLASSES = 100


class Summary:
    """Counts results one by one. Its memory does not grow with their number."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._monitor = drift.DriftMonitor(drift.stored_reference(model.source.about))
        self._verdicts = collections.Counter[str]()
        self._names = collections.Counter[str]()

    def add(self, result: Result) -> None:
        """Takes in the result of one readable image."""
        verdict = result.get("decision", "accepted")
        self._verdicts[verdict] += 1
        if verdict == "accepted":
            self._names.update(self._model.task.presentation.names_in(result))
        self._monitor.add(result[MEASURES])

    def lines(self) -> Iterator[str]:
        task, total = self._model.task, self._verdicts.total()
        yield f"Scored {count_images(total)}."
        if task.presentation.has_names:
            names = sorted(task.class_names, key=lambda name: -self._names[name])
            listed, rest = names[:_MAX_LISTED_CLASSES], names[_MAX_LISTED_CLASSES:]
            width = min(max(map(len, listed)), 30)
            for name in listed:
                count = self._names[name]
                yield f"  {name:{width}}  {count:>{len(f'{total:,}')},}  {count / total:6.1%}"
            if rest:
                count = sum(self._names[name] for name in rest)
                yield f"  The other {len(rest):,} names were given {count:,} times."
        if self._model.decisions.options.is_stated:
            refused = total - self._verdicts["accepted"]
            counts = ", ".join(f"{self._verdicts[name]:,} {name}" for name in VERDICTS[1:])
            yield f"The model refused {refused / total:.1%} of the images: {counts}."
        if not self._monitor.reference:
            yield f"Drift was not checked, since {self._why_unchecked()}"
        elif not self.drift_warning:
            yield "No drift from the model's held-out images was found."

    @functools.cached_property
    def drift_warning(self) -> str | None:
        """Returns the warning, if any. Read it only after the last result was added."""
        findings = "; ".join(self._monitor.findings())
        if not findings:
            return None
        return (
            f"these images have drifted from the training data: {findings}. The model's scores "
            "may not hold for them. Label a random sample of them, and run `classifier evaluate` "
            "on it."
        )

    def _why_unchecked(self) -> str:
        source = self._model.source
        if "drift" in source.about:
            return f"that takes a model with {drift.MIN_REFERENCE_IMAGES} or more held-out images."
        if source.run or source.about:
            return "its export does not describe its data. Run `classifier export` on the run."
        return "the model's training data is not known."
