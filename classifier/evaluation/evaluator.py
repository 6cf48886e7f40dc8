"""Evaluates during training. Each example counts once, for any batch size or number of replicas.

The evaluator has its own float32 copy of the model. So it never touches the weights that are being
trained, and its scores are those of the model that will be exported.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from classifier.data.batching.pipeline import Batch, Pipeline
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.inference.decisions import Decisions
from classifier.inference.encoder import (
    Encoder,
    JoinedFeatures,
    allocate_rows,
    max_images_with_tokens,
    pooled,
)
from classifier.inference.model import fit_decisions
from classifier.inference.network import LazyNetwork
from classifier.inference.out_of_fold import OutOfFold
from classifier.inference.rounding import recorded_precision
from classifier.models.network import Network
from classifier.models.records import POOLED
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
        self.strategy = strategy
        self.spec = spec
        self.pipelines = pipelines
        self.preprocessing = in_tensorflow(spec.config.train_dataset)
        self.out_of_fold: OutOfFold | None = None  # stands in for the validation split's outputs
        self._datasets: dict[str, tf.distribute.DistributedDataset] = {}
        self._gathered_logits = self._on_replicas(self.replica_logits)

    @functools.cached_property
    def network(self) -> Network:
        """Returns the float32 copy of the network, which is built on the strategy's replicas."""
        with self.strategy.scope():
            return network_of(self.spec)

    @functools.cached_property
    def local_network(self) -> Network:
        """Returns a copy of the network that this process can run without the other workers."""
        return self.network if private.is_default_strategy(self.strategy) else network_of(self.spec)

    @property
    def can_score_features(self) -> bool:
        """Tells whether logits can be computed from stored features instead of from images.

        It is False on a TPU, where running the whole network is faster.
        """
        if self.spec.config.model.average_flips or device_type(self.strategy) == "TPU":
            return False
        return self.network.features is not None

    def can_cache_features(self) -> bool:
        """Tells whether each example's features stay the same throughout training."""
        config = self.spec.config
        is_fixed = (
            config.model.finetune.freeze_backbone and config.train_dataset.augmenter.name == "none"
        )
        return is_fixed and self.can_score_features

    def cache_features(self, weights: Tensors, splits: Iterable[str]) -> None:
        """Computes the splits' features, so that their batches now hold features, not images.

        A split whose tokens would be over their size limit keeps its images.
        """
        network = self._for_encoding(weights)
        for split in splits:
            pipeline = self.pipelines[split]
            has_too_many = len(pipeline.examples) > max_images_with_tokens(network)
            if has_too_many or self.is_out_of_fold(split):
                continue
            precision = recorded_precision(self.spec) if split == "train" else "float32"
            features = Encoder(network, precision).encode_for_heads(pipeline.examples, split)
            pipeline.features = JoinedFeatures(features)
            self._datasets.pop(split, None)

    def distances(self, split: str, weights: Tensors, decisions: Decisions) -> np.ndarray | None:
        """Returns a split's distances from the bank of `decisions`, or None if there is no bank."""
        if self.out_of_fold and self.is_out_of_fold(split):
            return self.out_of_fold.distances
        return decisions.distances(lambda: self.features(split, weights))

    def features(self, split: str, weights: Tensors) -> np.ndarray:
        """Returns a split's pooled features under `weights`.

        Features from `cache_features` are reused, so they must come from the same weights.
        """
        pipeline = self.pipelines[split]
        if isinstance(pipeline.features, JoinedFeatures):
            return pooled(pipeline.features.features[POOLED])
        return pooled(Encoder(self._for_encoding(weights)).encode(pipeline.examples, split))

    def decisions(self, weights: Tensors, validation: Outputs) -> Decisions:
        """Fits the config's decisions to the validation outputs that `weights` gave."""
        return fit_decisions(
            self.spec,
            self._for_encoding(weights),
            validation,
            self.out_of_fold or (lambda: self.features("validation", weights)),
            lambda: self.pipelines["train"].examples,
        )

    def drop_cached_features(self, splits: Iterable[str]) -> None:
        """Undoes `cache_features`, so that the splits' batches hold images again."""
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
        """Runs `weights` over a split, and returns each example's label and logits.

        `source` names the weights in an error message. `before_batch` is called with the number of
        examples done so far. `evaluation.steps` may limit how much validation data is used.
        """
        config = self.spec.config
        pipeline = self.pipelines[split]
        if self.out_of_fold and self.is_out_of_fold(split):
            return Outputs(pipeline.examples.labels, self.out_of_fold.logits)
        load_weights(self.network, weights, source)
        section = config.test_dataset if split == "test" else config.validation_dataset
        batch_size = evaluation_batch(self.spec, section, self.strategy.num_replicas_in_sync)
        if split not in self._datasets:
            self._datasets[split] = self._distributed(pipeline, batch_size)
        count = len(pipeline.examples)
        if split == "validation" and (steps := config.evaluation.steps):
            # Steps are counted in the run's own batch size, so every device scores the same data.
            count = min(
                count, steps * (batch_size if section.batch_size else self.spec.global_batch)
            )
        dataset = self._datasets[split]
        logits = _collect_logits(self._gathered_logits, dataset, batch_size, count, before_batch)
        return Outputs(pipeline.examples.labels[:count], logits)

    def replica_logits(self, batch: Batch) -> tf.Tensor:
        """Returns the float32 logits for one replica's batch of images or of features."""
        if "features" in batch:
            return self.network.logits_of_features(batch["features"])
        images = self.preprocessing.normalize(batch["images"])
        return self.network.infer(images, self.spec.config.model.average_flips)

    def loaded(self, weights: Tensors) -> Network:
        """Loads `weights` into `local_network`, and returns that network."""
        load_weights(self.local_network, weights, "the backbone")
        return self.local_network

    def is_out_of_fold(self, split: str) -> bool:
        return split == "validation" and self.spec.is_cross_validated

    def _for_encoding(self, weights: Tensors) -> LazyNetwork:
        return LazyNetwork.of_keras(self.spec.config, self.loaded(weights))

    def _distributed(self, pipeline: Pipeline, batch_size: int) -> tf.distribute.DistributedDataset:
        make_dataset = functools.partial(pipeline.for_evaluation, batch=batch_size)
        return self.strategy.distribute_datasets_from_function(make_dataset)

    def _on_replicas(self, function: Callable[[Batch], tf.Tensor]) -> Callable[[Batch], tf.Tensor]:
        """Compiles `function` to run on every replica and concatenate the replicas' results."""

        def gathered(batch: Batch) -> tf.Tensor:
            return self.strategy.gather(self.strategy.run(function, (batch,)), axis=0)

        # AutoGraph is needed only for a user's own model, which may use `if` on a tensor.
        return tf.function(gathered, autograph=bool(self.spec.config.model.import_path))


def _collect_logits(
    compute: Callable[[Batch], tf.Tensor],
    dataset: tf.distribute.DistributedDataset,
    batch_size: int,
    count: int,
    before_batch: Callable[[int], None],
) -> np.ndarray:
    """Returns the logits of the first `count` examples, without the last batch's padding."""
    with private.parallel_iterators():
        batches = iter(dataset)
    for done in range(0, count, batch_size):
        before_batch(done)
        batch_logits = compute(next(batches)).numpy()
        if done == 0:
            logits = allocate_rows(count, batch_logits.shape[1:])
        logits[done : done + batch_size] = batch_logits[: count - done]
    return logits
