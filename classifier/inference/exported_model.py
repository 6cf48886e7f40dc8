"""`ExportedModel`: a `Model` whose answers come from one of the runners in `exported_files`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.errors import UserError
from classifier.inference import drift
from classifier.inference.decisions import Decisions
from classifier.inference.exported_files import Answers
from classifier.inference.model import BATCH_SIZE, AnsweredSplit, Model, ModelSource
from classifier.inference.network import LazyNetwork
from classifier.runs.export_folder import VARIABLES
from classifier.runs.spec import RunSpec
from classifier.runtime.console import progress_bar
from classifier.runtime.files import files_at
from classifier.tasks.records import Outputs


class ExportedModel(Model):
    """Answers through an export's own runtime: ONNX, LiteRT, or a SavedModel without a graph."""

    def __init__(
        self,
        spec: RunSpec,
        network: LazyNetwork | None,
        decisions: Decisions,
        source: ModelSource,
        preprocessing: Preprocessing,
        runner: Callable[[list[bytes], int], Answers],
    ) -> None:
        """`network` is None if it cannot be rebuilt. `runner` takes files and a thread count."""
        self.spec, self._rebuilt, self.decisions, self.source = spec, network, decisions, source
        self.preprocessing, self._runner = preprocessing, runner

    def _portable_networks(self) -> dict[str, LazyNetwork | None]:
        return {"_rebuilt": self._rebuilt and self._rebuilt.portable()}

    @property
    def weight_bytes(self) -> int:
        if self.source.file_bytes:
            return self.source.file_bytes
        variables = f"{self.source.path}/{VARIABLES}"
        entry = files_at(variables).entry(variables)
        return entry.size if entry else 0

    @property
    def network(self) -> LazyNetwork:
        if self._rebuilt is None:
            reason = "an older export, or one of your own model function"
            if self.source.file_bytes:
                reason = "an ONNX or LiteRT file"
            raise UserError(
                f"{self.source.path}: has no features or heatmaps, since it is {reason}. Name its "
                "run."
            )
        return self._rebuilt

    def answer(self, files: list[bytes]) -> Answers:
        return self._runner(files, self._cpus)

    def answer_and_measure(self, files: list[bytes]) -> tuple[Answers, drift.Measures]:
        answers = self.answer(files)
        measures = drift.measures_of_answers(self.task, answers, distances=None)
        return answers, measures | drift.measures_of_pixels(self._resize(files))

    def answer_split(self, split: str, examples: Examples) -> AnsweredSplit:
        starts = range(BATCH_SIZE, len(examples), BATCH_SIZE)
        batches = []
        with progress_bar("Scoring", len(examples), "images", 0) as show:
            for ids in np.split(np.arange(len(examples)), starts):
                batches.append(self.answer(samples.files_of(examples, ids)))
                show(int(ids[-1]) + 1)
        decided = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
        logits = self.task.logits_of(decided[self.task.answer_name])
        return AnsweredSplit(split, examples, Outputs(examples.labels, logits), decided)
