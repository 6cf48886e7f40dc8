"""Exact evaluation: every example once, whatever the batch and the number of replicas.

It has a float32 copy of the model of its own. So training's weights are never touched, and the
score is that of the model which is exported.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from classifier.data.batching.pipeline import Batch, Pipeline
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.inference.decisions import Decisions
from classifier.inference.encoder import Encoder, allocate_rows, pooled
from classifier.inference.model import fit_decisions
from classifier.inference.network import LazyNetwork
from classifier.inference.rounding import recorded_precision
from classifier.models.network import Network
from classifier.models.weights import load_weights
from classifier.planning.plan import evaluation_batch, network_of
from classifier.runs.spec import RunSpec
from classifier.runs.tensors import Tensors
from classifier.runtime import private
from classifier.runtime.hardware import device_type
from classifier.tasks.records import Outputs


class Evaluator:
    """Runs given weights over the splits of a run, and returns each example's outputs."""

    def __init__(
        self, strategy: tf.distribute.Strategy, spec: RunSpec, pipelines: dict[str, Pipeline]
    ) -> None:
        self.strategy, self.spec, self.pipelines = strategy, spec, pipelines
        self.preprocessing = in_tensorflow(spec.config.train_dataset)
        self._datasets: dict[str, tf.distribute.DistributedDataset] = {}
        self._logits = self._on_replicas(self.replica_logits)

    @functools.cached_property
    def network(self) -> Network:
        with self.strategy.scope():
            return network_of(self.spec)

    @functools.cached_property
    def local_network(self) -> Network:
        """One that this process can run by itself."""
        return self.network if private.is_default_strategy(self.strategy) else network_of(self.spec)

    @property
    def can_score_features(self) -> bool:
        """Whether an example's logits follow from its features. A TPU is quicker without."""
        if self.spec.config.model.average_flips or device_type(self.strategy) == "TPU":
            return False
        return self.network.features is not None

    def can_keep_features(self) -> bool:
        """Whether each example's features stay the same throughout."""
        model, augmenter = self.spec.config.model, self.spec.config.train_dataset.augmenter
        is_fixed = model.finetune.freeze_backbone and augmenter.name == "none"
        return is_fixed and self.can_score_features

    def keep_features(self, weights: Tensors, splits: Iterable[str]) -> None:
        """From here on, those splits' batches hold features in place of images."""
        network = self._for_encoding(weights)
        for split in splits:
            pipeline = self.pipelines[split]
            chosen = recorded_precision(self.spec) if split == "train" else "float32"
            pipeline.features = Encoder(network, chosen).encode(pipeline.examples, split)
            self._datasets.pop(split, None)

    def features(self, split: str, weights: Tensors) -> np.ndarray:
        """Pooled. Those that are kept have to be of these weights."""
        pipeline = self.pipelines[split]
        if pipeline.features is not None:
            return pooled(pipeline.features)
        return pooled(Encoder(self._for_encoding(weights)).encode(pipeline.examples, split))

    def decisions(self, weights: Tensors, validation: Outputs) -> Decisions:
        return fit_decisions(
            self.spec,
            self._for_encoding(weights),
            validation,
            lambda: self.features("validation", weights),
            lambda: self.pipelines["train"].examples,
        )

    def forget_features(self, splits: Iterable[str]) -> None:
        for split in splits:
            if self.pipelines[split].features is not None:
                self.pipelines[split].features = None
                self._datasets.pop(split, None)

    def outputs(
        self,
        split: str,
        weights: Tensors,
        source: str = "the checkpoint",
        before_batch: Callable[[int], None] = lambda done: None,
    ) -> Outputs:
        load_weights(self.network, weights, source)
        config, pipeline = self.spec.config, self.pipelines[split]
        section = config.test_dataset if split == "test" else config.validation_dataset
        batch = evaluation_batch(self.spec, section, self.strategy.num_replicas_in_sync)
        if split not in self._datasets:
            self._datasets[split] = self._distributed(pipeline, batch)
        count = len(pipeline.examples)
        if split == "validation" and (steps := config.evaluation.steps):
            # Counted in the run's own batches, so that other devices score the same.
            count = min(count, steps * (batch if section.batch_size else self.spec.global_batch))
        logits = _rows(self._logits, self._datasets[split], batch, count, before_batch)
        return Outputs(pipeline.examples.labels[:count], logits)

    def replica_logits(self, batch: Batch) -> tf.Tensor:
        if "features" in batch:
            return tf.cast(self.network.halves[1](batch["features"], training=False), tf.float32)
        images = self.preprocessing.normalize(batch["images"])
        return self.network.infer(images, self.spec.config.model.average_flips)

    def loaded(self, weights: Tensors) -> Network:
        load_weights(self.local_network, weights, "the backbone")
        return self.local_network

    def _for_encoding(self, weights: Tensors) -> LazyNetwork:
        return LazyNetwork.of_keras(self.spec.config, self.loaded(weights))

    def _distributed(self, pipeline: Pipeline, batch: int) -> tf.distribute.DistributedDataset:
        make = functools.partial(pipeline.for_evaluation, batch=batch)
        return self.strategy.distribute_datasets_from_function(make)

    def _on_replicas(self, function: Callable[[Batch], tf.Tensor]) -> Callable[[Batch], tf.Tensor]:
        def gathered(batch: Batch) -> tf.Tensor:
            return self.strategy.gather(self.strategy.run(function, (batch,)), axis=0)

        # Only a user's layer may use `if` on a tensor.
        return tf.function(gathered, autograph=bool(self.spec.config.model.import_path))


def _rows(
    compute: Callable[[Batch], tf.Tensor],
    dataset: tf.distribute.DistributedDataset,
    batch: int,
    count: int,
    before_batch: Callable[[int], None],
) -> np.ndarray:
    with private.parallel_iterators():
        batches = iter(dataset)
    for done in range(0, count, batch):
        before_batch(done)
        found = compute(next(batches)).numpy()
        if not done:
            rows = allocate_rows(count, found.shape[1:])
        rows[done : done + batch] = found[: count - done]
    return rows
