"""Exact evaluation: every example once, whatever the batch and the number of replicas.

It has a float32 copy of the model of its own. So training's weights are never touched, and the
score is that of the model which is exported.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.data.examples import Examples
from classifier.data.pipeline import CACHE_BYTES, Batch, Pipeline
from classifier.data.preprocess import Preprocessing
from classifier.models import parts
from classifier.models.factory import build_network, inference_logits
from classifier.models.weights import load_weights
from classifier.reports.figures import Predictions, class_means
from classifier.runs.record import Record
from classifier.runs.tensors import Tensors, inference_weights
from classifier.runtime import private
from classifier.training import scores
from classifier.training.environment_scores import by_environment
from classifier.training.plan import evaluation_batch
from classifier.training.state import logged_metrics


class Evaluator:
    def __init__(
        self, strategy: tf.distribute.Strategy, record: Record, splits: dict[str, Examples]
    ) -> None:
        self.strategy, self.record = strategy, record
        dataset = record.config.train_dataset
        self.preprocessing = Preprocessing.of(dataset)
        self.pipelines: dict[str, Pipeline] = {}
        for name, examples in splits.items():
            cache = getattr(record.config, f"{name}_dataset").cache
            options = dataset if cache is None else dataset.replace(cache=cache)
            self.pipelines[name] = Pipeline(examples, options)
        self._datasets: dict[str, tf.distribute.DistributedDataset] = {}
        self._scores = self._on_replicas(self.replica_scores)

    @functools.cached_property
    def network(self) -> tf_keras.Model:
        with self.strategy.scope():
            model, classes = self.record.config.model, len(self.record.class_names)
            return build_network(model, self.preprocessing.shape, classes)

    @functools.cached_property
    def halves(self) -> tuple[tf_keras.Model, tf_keras.Model] | None:
        with tf.init_scope():
            return parts.split(self.network)

    def can_keep_features(self) -> bool:
        """Whether each example's features stay the same throughout, and fit in memory."""
        config = self.record.config
        is_fixed = config.train_dataset.augmenter.name == "none" and not config.model.average_flips
        if not (config.model.finetune.freeze_backbone and is_fixed and self.halves):
            return False
        size = 4 * np.prod(self.halves[0].output_shape[1:])
        return sum(len(p.examples) for p in self.pipelines.values()) * size <= CACHE_BYTES

    def keep_features(self, tensors: Tensors) -> None:
        """From here on, the training and validation batches hold features."""
        load_weights(self.network, inference_weights(tensors), "the backbone")
        assert self.halves
        backbone, normalize = self.halves[0], self.preprocessing.normalize
        compute = self._on_replicas(lambda b: backbone(normalize(b["images"]), training=False))
        for split in sorted({"train", "validation"} & set(self.pipelines)):
            pipeline = self.pipelines[split]
            streamed = Pipeline(pipeline.examples, pipeline.options.replace(cache=False))
            # In the run's own batches, so that no free key changes a bit of them.
            batch = self.record.part_size * self.strategy.num_replicas_in_sync
            batches = self._distributed(streamed, batch)
            rows = _rows(compute, batches, batch, len(pipeline.examples), lambda: None)
            with tf.device("CPU"):
                pipeline.features = tf.constant(rows)

    def forget_features(self) -> None:
        for split, pipeline in self.pipelines.items():
            if pipeline.features is not None:
                pipeline.features = None
                self._datasets.pop(split, None)

    def predict(
        self,
        split: str,
        tensors: Tensors,
        *,
        source: str = "the checkpoint",
        before_batch: Callable[[], None] = lambda: None,
    ) -> Predictions:
        load_weights(self.network, inference_weights(tensors), source)
        config, pipeline = self.record.config, self.pipelines[split]
        section = config.test_dataset if split == "test" else config.validation_dataset
        batch = evaluation_batch(self.record, section, self.strategy.num_replicas_in_sync)
        if split not in self._datasets:
            self._datasets[split] = self._distributed(pipeline, batch)
        count = len(pipeline.examples)
        if split == "validation" and (steps := config.evaluation.steps):
            # Counted in the run's own batches, so that other devices score the same.
            count = min(count, steps * (batch if section.batch_size else self.record.global_batch))
        table = _rows(self._scores, self._datasets[split], batch, count, before_batch)
        losses, in_top_5, predicted, confidence = table.T
        labels = pipeline.examples.labels[:count]
        return Predictions(labels, predicted.astype(np.int32), confidence, losses, in_top_5)

    def score(self, split: str, found: Predictions) -> dict[str, Any]:
        """The loss is plain cross-entropy, without smoothing or penalties, so runs compare."""
        examples = self.pipelines[split].examples
        result = self._figures(found) | {"examples": len(found.labels)}
        result |= by_environment(found, examples, self._figures)
        return result | ({"partial": True} if len(found.labels) < len(examples) else {})

    def _figures(self, found: Predictions) -> dict[str, float]:
        figures = class_means(found) | {
            "loss": float(found.losses.mean(dtype=np.float64)),
            "accuracy": float(found.is_right.mean()),
            "top_5": float(found.in_top_5.mean(dtype=np.float64)),
        }
        return {name: figures[name] for name in logged_metrics(self.record.config)}

    def replica_scores(self, batch: Batch) -> tf.Tensor:
        """A row an example: its loss, whether it is in the top 5, its class, and how surely."""
        if "features" in batch and self.halves:
            logits = self.halves[1](batch["features"], training=False)
        else:
            images = self.preprocessing.normalize(batch["images"])
            logits = inference_logits(self.network, images, self.record.config.model)
        logits, labels = tf.cast(logits, tf.float32), batch["labels"]
        columns = [
            scores.cross_entropy(logits, tf.one_hot(labels, logits.shape[1])),
            scores.hits(logits, labels)[1],
            tf.cast(tf.argmax(logits, axis=1, output_type=tf.int32), tf.float32),
            tf.reduce_max(tf.nn.softmax(logits), axis=1),
        ]
        return tf.stack(columns, axis=1)

    def _distributed(self, pipeline: Pipeline, batch: int) -> tf.distribute.DistributedDataset:
        make = functools.partial(pipeline.for_evaluation, batch=batch)
        return self.strategy.distribute_datasets_from_function(make)

    def _on_replicas(self, function: Callable[[Batch], tf.Tensor]) -> Callable[[Batch], tf.Tensor]:
        def gathered(batch: Batch) -> tf.Tensor:
            return self.strategy.gather(self.strategy.run(function, (batch,)), axis=0)

        # Only a user's layer may use `if` on a tensor.
        return tf.function(gathered, autograph=bool(self.record.config.model.import_path))


def _rows(
    compute: Callable[[Batch], tf.Tensor],
    dataset: tf.distribute.DistributedDataset,
    batch: int,
    count: int,
    before_batch: Callable[[], None],
) -> np.ndarray:
    with private.parallel_iterators():
        batches, rows = iter(dataset), []
    for _ in range(0, count, batch):
        before_batch()
        rows.append(compute(next(batches)).numpy())
    return np.concatenate(rows)[:count]
