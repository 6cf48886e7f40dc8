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
from classifier.data.pipeline import Batch, Pipeline
from classifier.data.preprocess import Preprocessing
from classifier.models.factory import build_network
from classifier.models.weights import load_weights
from classifier.runs.record import Record
from classifier.runs.tensors import Tensors, inference_weights
from classifier.training import scores
from classifier.training.plan import evaluation_batch
from classifier.training.state import METRICS, logged_metrics


class Evaluator:
    def __init__(
        self, strategy: tf.distribute.Strategy, record: Record, splits: dict[str, Examples]
    ) -> None:
        self.strategy, self.record = strategy, record
        dataset = record.config.train_dataset
        self.preprocessing = Preprocessing.of(dataset)
        self.pipelines = {name: Pipeline(examples, dataset) for name, examples in splits.items()}
        self._datasets: dict[str, tf.distribute.DistributedDataset] = {}
        self._score_batch = tf.function(self._gathered_scores, autograph=False)

    @functools.cached_property
    def network(self) -> tf_keras.Model:
        with self.strategy.scope():
            model, classes = self.record.config.model, len(self.record.class_names)
            return build_network(model, self.preprocessing.shape, classes)

    def score(
        self,
        split: str,
        tensors: Tensors,
        *,
        source: str = "the checkpoint",
        max_batches: int | None = None,
        before_batch: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """The loss is plain cross-entropy, without smoothing or penalties, so runs compare."""
        load_weights(self.network, inference_weights(tensors), source)
        config, pipeline = self.record.config, self.pipelines[split]
        section = getattr(config, f"{split}_dataset")
        batch = evaluation_batch(self.record, section, self.strategy.num_replicas_in_sync)
        if split not in self._datasets:
            make = functools.partial(pipeline.for_evaluation, batch=batch)
            self._datasets[split] = self.strategy.distribute_datasets_from_function(make)
        count = len(pipeline.examples)
        if max_batches:  # counted in the run's own batches, so that other devices score the same
            count = min(
                count, max_batches * (batch if section.batch_size else self.record.global_batch)
            )
        batches, rows = iter(self._datasets[split]), []
        for _ in range(0, count, batch):
            before_batch()
            rows.append(self._score_batch(next(batches)).numpy())
        table = np.concatenate(rows)[:count]
        found = dict(
            zip(METRICS, table[:, :-1].mean(axis=0, dtype=np.float64).tolist(), strict=True)
        )
        found |= scores.by_class(pipeline.examples.labels[:count], table[:, -1].astype(np.int32))
        result = {name: found[name] for name in logged_metrics(config)}
        return (
            result
            | {"examples": count}
            | ({"partial": True} if count < len(pipeline.examples) else {})
        )

    def replica_scores(self, batch: Batch) -> tf.Tensor:
        """A row an example: its METRICS, and its predicted class."""
        logits = self.network(self.preprocessing.normalize(batch["images"]), training=False)
        logits, labels = tf.cast(logits, tf.float32), batch["labels"]
        predicted = tf.cast(tf.argmax(logits, axis=1, output_type=tf.int32), tf.float32)
        columns = [scores.cross_entropy(logits, labels), *scores.hits(logits, labels), predicted]
        return tf.stack(columns, axis=1)

    def _gathered_scores(self, batch: Batch) -> tf.Tensor:
        return self.strategy.gather(self.strategy.run(self.replica_scores, (batch,)), axis=0)
