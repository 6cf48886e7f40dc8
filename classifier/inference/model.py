"""`Model`: a network and its decisions. Its answers are the ones that ship."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from classifier.config.tasks import TASKS
from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.images.resizer import Resizer
from classifier.errors import UserError
from classifier.inference import drift, unfamiliar
from classifier.inference.decisions import Decisions, model_warnings
from classifier.inference.encoder import Encoder, allocate_rows, max_images_with_tokens, pooled
from classifier.inference.engines import Engine, choose_engine
from classifier.inference.exported_files import Answers
from classifier.inference.heads.fitting import logits_from_weights
from classifier.inference.heads.linear import LinearHead
from classifier.inference.neighbours import unit
from classifier.inference.network import LazyNetwork, sha256_of
from classifier.inference.out_of_fold import OutOfFold
from classifier.inference.rounding import recorded_precision
from classifier.models.records import POOLED, NetworkOutputs, WeightsSource
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.console import progress_bar
from classifier.runtime.hardware import allotted_cpus, usable_cpus
from classifier.tasks.base import Task, task_of
from classifier.tasks.records import Outputs

BATCH_SIZE = 16


class ModelSource(NamedTuple):
    """Says where a model was opened from."""

    path: str  # of the checkpoint, the export or the published model
    step: int | None = None
    run: RunDirectory | None = None  # only if the model was opened as a run
    search: RunDirectory | None = None  # the `auto/` folder, for the best model of a search so far
    digest: str | None = None  # a hash of the weights, or of the file that holds them
    about: Mapping[str, Any] = {}  # the description of an export of this very model, if any
    file_bytes: int | None = None  # the size of an ONNX or LiteRT file; None for other models


class AnsweredSplit(NamedTuple):
    """Holds one split's examples, the network's outputs for them, and the model's answers."""

    split: str
    examples: Examples
    outputs: Outputs
    decided: Answers
    is_out_of_fold: bool = False  # True if each image was answered by a head that never saw it
    distances: np.ndarray | None = None  # from the bank of `decision.unfamiliar`

    def drift_reference(self, task: Task, preprocessing: Preprocessing) -> drift.Reference:
        """Describes these held-out images, so that `predict` can tell when others differ."""
        answered = self.examples.subset(np.arange(len(self.outputs.labels)))
        measures = drift.measures_of_answers(task, self.decided, self.distances)
        return drift.make_reference(answered, measures, preprocessing)


class Model:
    """Answers for images, in the same way whether it is a run, an export or a published model."""

    no_classes_reason: str | None = None  # set for a published backbone, which has only features
    _is_copy = False  # True for a model that was pickled

    def __init__(
        self, spec: RunSpec, network: LazyNetwork, decisions: Decisions, source: ModelSource
    ) -> None:
        self.spec, self._network, self.decisions, self.source = spec, network, decisions, source
        self.preprocessing = network.preprocessing

    @classmethod
    def of_checkpoint(
        cls,
        spec: RunSpec,
        checkpoint: Checkpoint,
        decisions: Decisions | None = None,
        run: RunDirectory | None = None,
    ) -> Model:
        """Returns a checkpoint's model. Only with its `run` is the network's conversion cached."""
        task, digest = task_of(spec), checkpoint.digest if run else None
        weights = WeightsSource(checkpoint.path, lambda: checkpoint.weights, digest)
        network = LazyNetwork(spec.config, task.width, weights)
        source = ModelSource(checkpoint.path, checkpoint.step, run, digest=digest)
        return cls(spec, network, decisions or Decisions(task), source)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the weights themselves, and leaves out the engine."""
        state = {k: v for k, v in vars(self).items() if k not in ("engine", "_resizer")}
        return state | self._portable_networks() | {"_is_copy": True}

    def _portable_networks(self) -> dict[str, LazyNetwork | None]:
        return {"_network": self._network.portable()}

    @property
    def network(self) -> LazyNetwork:
        return self._network

    @property
    def identity(self) -> str:
        """Returns a hash of all that decides the answers, wherever the model is stored."""
        decisions = self.decisions.describe()
        pixels = repr(self.preprocessing), self.spec.config.model.average_flips
        return sha256_of([self.source.digest, list(self.task.class_names), decisions, pixels])

    @property
    def weight_bytes(self) -> int:
        """Returns the size of an ONNX or LiteRT file, or else of the network's weights."""
        return sum(weight.nbytes for weight in self.network.read_weights().values())

    @property
    def task(self) -> Task:
        return self.decisions.task

    @property
    def warnings(self) -> list[str]:
        return model_warnings(self.spec, self.task)

    def require_classes(self) -> None:
        if self.no_classes_reason:
            raise UserError(self.no_classes_reason)

    def require_features(self) -> None:
        if not self.network.has_features:
            raise UserError(
                "model.name: has no features. That takes a graph that ends in a dense layer."
            )

    def answer(self, files: list[bytes]) -> Answers:
        """Returns the SavedModel's outputs for encoded images."""
        return self._answer_resized(self._resize(files))[0]

    def answer_and_measure(self, files: list[bytes]) -> tuple[Answers, drift.Measures]:
        """Returns the result of `answer`, and the measures by which drift is detected."""
        images = self._resize(files)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # This leaves no core idle.
            of_pixels = pool.submit(drift.measures_of_pixels, images)
            answers, distances = self._answer_resized(images)
        measures = drift.measures_of_answers(self.task, answers, distances)
        return answers, measures | of_pixels.result()

    def embed(self, files: list[bytes]) -> np.ndarray:
        """Returns the features [N, width] of encoded images."""
        return np.asarray(self.engine.outputs(self._resize(files)).features)

    def answer_split(self, split: str, examples: Examples) -> AnsweredSplit:
        """Answers for labelled examples. Of the validation split, `evaluation.steps` are taken."""
        scored = self._scored_part(split, examples)
        logits, features = self._run_examples(split, scored, self.decisions.bank is not None)
        distances = self.decisions.distances(lambda: features)
        decided = self.decisions.of_split(logits, distances)
        outputs = Outputs(scored.labels, logits)
        return AnsweredSplit(split, examples, outputs, decided, distances=distances)

    def answer_out_of_fold(self, examples: Examples, stored: OutOfFold) -> AnsweredSplit:
        """Applies the decisions to the out-of-fold outputs of the run's own training images."""
        examples, stored = stored.of(examples)
        decided = self.decisions.of_split(stored.logits, stored.distances)
        outputs = Outputs(examples.labels, stored.logits)
        distances = None if self.decisions.bank is None else stored.distances
        return AnsweredSplit("validation", examples, outputs, decided, True, distances)

    def fit_decisions(
        self, validation: Examples, train: Callable[[], Examples], stored: OutOfFold | None = None
    ) -> Decisions:
        """Returns the config's decisions, fitted to the validation outputs or to `stored`."""
        if stored:
            validation, stored = stored.of(validation)
            outputs = Outputs(validation.labels, stored.logits)
            return fit_decisions(self.spec, self.network, outputs, stored, train)
        scored = self._scored_part("validation", validation)
        needs_features = bool(self.spec.config.decision.unfamiliar)
        logits, features = self._run_examples("validation", scored, needs_features)
        outputs = Outputs(scored.labels, logits)
        return fit_decisions(self.spec, self.network, outputs, lambda: np.asarray(features), train)

    @functools.cached_property
    def engine(self) -> Engine:
        return choose_engine(self.network)

    @functools.cached_property
    def _resizer(self) -> Resizer:
        return Resizer(self.preprocessing)

    @property
    def _cpus(self) -> int:
        return allotted_cpus() if self._is_copy else usable_cpus()

    def _resize(self, files: list[bytes]) -> np.ndarray:
        with concurrent.futures.ThreadPoolExecutor(self._cpus) as pool:
            return np.stack(list(pool.map(self._resizer.from_bytes, files)))

    def _answer_resized(self, images: np.ndarray) -> tuple[Answers, np.ndarray | None]:
        """Returns the answers, and the images' distances from the bank if there is one."""
        logits, features = self._run(images)
        distances = self.decisions.distances(lambda: features)
        return self.decisions.with_texts(self.decisions.decide(logits, distances)), distances

    def _run(self, images: np.ndarray) -> NetworkOutputs:
        outputs = self.engine.outputs(images)
        if not self.spec.config.model.average_flips:
            return outputs
        mirrored = self.engine.outputs(np.ascontiguousarray(images[:, :, ::-1]))
        return outputs._replace(logits=(outputs.logits + mirrored.logits) / 2)

    def _run_examples(self, split: str, examples: Examples, needs_features: bool) -> NetworkOutputs:
        if outputs := self._run_head_on_frozen_backbone(split, examples):
            return outputs
        images = samples.resized_batches(examples, self.preprocessing, BATCH_SIZE)
        return _collect(map(self._run, images), len(examples), needs_features)

    def _run_head_on_frozen_backbone(self, split: str, examples: Examples) -> NetworkOutputs | None:
        """Answers from the feature cache, which training has filled. Returns None if it cannot."""
        model, network = self.spec.config.model, self.network
        if not model.finetune.freeze_backbone or model.average_flips:
            return None
        linear_names = network.facts.linear_head
        has_known_head = linear_names or model.states("head")
        if not has_known_head or len(examples) > max_images_with_tokens(network):
            return None
        weights = network.read_weights()
        features = Encoder(network).encode_for_heads(examples, split)
        if linear_names:  # A user's own model has its own names for the two weights.
            logits = LinearHead(*(weights[name] for name in linear_names)).logits(features[POOLED])
        else:
            link = TASKS[self.task.name].link
            logits = logits_from_weights(weights, model.head, link, features)
        return NetworkOutputs(logits, features[POOLED])

    def _scored_part(self, split: str, examples: Examples) -> Examples:
        config = self.spec.config
        if split != "validation" or not config.evaluation.steps:
            return examples
        batch_size = config.validation_dataset.batch_size or self.spec.global_batch
        return examples.subset(np.arange(min(config.evaluation.steps * batch_size, len(examples))))


def fit_decisions(
    spec: RunSpec,
    network: LazyNetwork,
    validation: Outputs,
    validation_features: Callable[[], np.ndarray] | OutOfFold,
    train: Callable[[], Examples],
) -> Decisions:
    """Fits a run's decisions. Only `decision.unfamiliar` needs the last two arguments."""

    def guard() -> tuple[np.ndarray, np.ndarray]:
        examples = train()
        size = unfamiliar.bank_size(network.facts.shapes[POOLED][-1], network.facts.parameters)
        sample = examples.subset(unfamiliar.balanced_sample(examples, size))
        bank = unit(pooled(Encoder(network, recorded_precision(spec)).encode(sample, "train")))
        if isinstance(validation_features, OutOfFold):
            return bank, validation_features.distances
        return bank, unfamiliar.distances_of_split(bank, validation_features())

    return Decisions.fit(task_of(spec), spec.config.decision, validation, guard)


def _collect(batches: Iterable[NetworkOutputs], count: int, keeps_features: bool) -> NetworkOutputs:
    """Joins the batches' outputs, on disk if they are large."""
    columns, done = list[np.ndarray](), 0
    with progress_bar("Scoring", count, "images", 0) as show:
        for batch in batches:
            parts = [np.asarray(part) for part in (batch if keeps_features else batch[:1])]
            columns = columns or [allocate_rows(count, part.shape[1:]) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[done : done + len(part)] = part
            done += len(batch.logits)
            show(done)
    return NetworkOutputs(columns[0], columns[1] if keeps_features else None)
