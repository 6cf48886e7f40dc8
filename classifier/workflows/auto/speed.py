"""How fast this machine is, from a moment of each kind of work."""

import functools
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.data import samples
from classifier.data.batching.pipeline import Pipeline
from classifier.data.examples import Examples
from classifier.inference.encoder import Encoder
from classifier.inference.engines import batch_size_for
from classifier.inference.network import LazyNetwork
from classifier.planning.plan import Plan, make_plan, network_of
from classifier.runtime import private
from classifier.training.trainer import compile_learner

_MOMENT = 0.3  # seconds
_USUAL_TRACING = 0.1  # seconds, on the machine where the fixed costs of stages were measured


class Speed:
    """Measures seconds an image. A config's weights play no part, and are not fetched."""

    def __init__(
        self, strategy: tf.distribute.Strategy, examples: Examples, precision: str
    ) -> None:
        self.strategy, self.precision = strategy, precision
        spread = np.linspace(0, len(examples) - 1, 64).astype(int)
        self._sample = examples.subset(
            np.concatenate([each[:1] for each in examples.members()] + [spread])
        )

    @functools.cached_property
    def slowness(self) -> float:
        """Of building, tracing and exporting models, which is Python's work."""

        def chain(x: tf.Tensor) -> tf.Tensor:
            return functools.reduce(lambda y, _: tf.nn.relu(y + 1), range(100), x)

        def trace() -> None:
            tf.function(chain, autograph=False).get_concrete_function(tf.TensorSpec([1]))

        return _seconds(trace, 0.3) / _USUAL_TRACING

    def decoding(self, config: ExperimentConfig) -> float:
        preprocessing = self._plan(config).preprocessing
        sample = self._sample.subset(np.resize(np.arange(len(self._sample)), 4096))
        batches = samples.resized_batches(sample, preprocessing, 8)
        return _seconds(lambda: next(batches, None), 0.2) / 8

    def forward(self, config: ExperimentConfig, precision: str) -> float:
        plan = self._plan(config)
        encoder = Encoder(LazyNetwork.of_keras(plan.config, network_of(plan.spec)), precision)
        shape = (4 * encoder.batch_size, *plan.preprocessing.shape)
        pixels = np.zeros(shape, plan.preprocessing.dtype)
        return _seconds(lambda: encoder.encode_pixels(pixels)) / len(pixels)

    def scoring(self, config: ExperimentConfig) -> float:
        """As a run evaluates: in TensorFlow, which on a CPU is slower than `forward`."""
        plan = self._plan(config)
        infer = tf.function(network_of(plan.spec).infer, autograph=False)
        images = tf.zeros((2 * batch_size_for(plan.preprocessing), *plan.preprocessing.shape))
        return _seconds(lambda: infer(images).numpy()) / len(images)

    def training(self, config: ExperimentConfig) -> float:
        plan = self._plan(config)
        learner = compile_learner(self.strategy, plan, self.precision)
        pipeline, batch = Pipeline(self._sample, plan.config.train_dataset), plan.spec.global_batch
        make = functools.partial(pipeline.for_training, seed=0, batch=batch, first_step=0)
        with private.parallel_iterators():
            batches = iter(self.strategy.distribute_datasets_from_function(make))
        learner.prepare_for(0)
        with self.strategy.scope():
            step = learner.make_train_function()
            return _seconds(lambda: step(batches)["loss"].numpy(), 6 * _MOMENT) / batch

    def _plan(self, config: ExperimentConfig) -> Plan:
        config = config.replace(evaluation=None, decision=None)
        splits = {"train": self._sample, "validation": self._sample}
        return make_plan(config, splits, self.strategy.num_replicas_in_sync, None)


def _seconds(work: Callable[[], object], moment: float = _MOMENT) -> float:
    """The mean of some calls. The first two, which trace and warm up, don't count."""
    work(), work()
    began, calls = time.monotonic(), 0
    while calls < 2 or time.monotonic() - began < moment:
        work()
        calls += 1
    return (time.monotonic() - began) / calls
