"""Measures this machine's speed by briefly timing each kind of work."""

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

_TIMING_SECONDS = 0.3  # how long one measurement usually lasts
_REFERENCE_TRACE_SECONDS = 0.1  # on the machine where the stages' fixed costs were measured


class Speed:
    """Measures seconds per image. Pretrained weights do not affect that, so none are fetched."""

    def __init__(
        self, strategy: tf.distribute.Strategy, examples: Examples, precision: str
    ) -> None:
        self.strategy = strategy
        self.precision = precision
        one_per_environment = [members[:1] for members in examples.members()]
        evenly_spaced = np.linspace(0, len(examples) - 1, 64).astype(int)
        self._sample = examples.subset(np.concatenate([*one_per_environment, evenly_spaced]))

    @functools.cached_property
    def slowness(self) -> float:
        """Returns how many times slower than the reference machine this one traces a graph.

        Building, tracing and exporting models all run in Python, so they all scale by this factor.
        """

        def chain(x: tf.Tensor) -> tf.Tensor:
            return functools.reduce(lambda y, _: tf.nn.relu(y + 1), range(100), x)

        def trace() -> None:
            tf.function(chain, autograph=False).get_concrete_function(tf.TensorSpec([1]))

        return _seconds_per_call(trace, 0.3) / _REFERENCE_TRACE_SECONDS

    def decoding(self, config: ExperimentConfig) -> float:
        """Returns the seconds to decode and resize one image."""
        preprocessing = self._plan(config).preprocessing
        sample = self._sample.subset(np.resize(np.arange(len(self._sample)), 4096))
        batches = samples.resized_batches(sample, preprocessing, 8)
        return _seconds_per_call(lambda: next(batches, None), 0.2) / 8

    def forward(self, config: ExperimentConfig, precision: str) -> float:
        """Returns the seconds to compute one image's features with an `Encoder`."""
        plan = self._plan(config)
        encoder = Encoder(LazyNetwork.of_keras(plan.config, network_of(plan.spec)), precision)
        shape = (4 * encoder.batch_size, *plan.preprocessing.shape)
        pixels = np.zeros(shape, plan.preprocessing.dtype)
        return _seconds_per_call(lambda: encoder.encode_pixels(pixels)) / len(pixels)

    def scoring(self, config: ExperimentConfig) -> float:
        """Returns the seconds to evaluate one image in TensorFlow, as a training run does.

        On a CPU, that is slower than `forward`.
        """
        plan = self._plan(config)
        infer = tf.function(network_of(plan.spec).infer, autograph=False)
        images = tf.zeros((2 * batch_size_for(plan.preprocessing), *plan.preprocessing.shape))
        return _seconds_per_call(lambda: infer(images).numpy()) / len(images)

    def training(self, config: ExperimentConfig) -> float:
        """Returns the seconds per image of a training step, including its input pipeline."""
        plan = self._plan(config)
        learner = compile_learner(self.strategy, plan, self.precision)
        pipeline = Pipeline(self._sample, plan.config.train_dataset)
        batch = plan.spec.global_batch
        make_dataset = functools.partial(pipeline.for_training, seed=0, batch=batch, first_step=0)
        with private.parallel_iterators():
            batches = iter(self.strategy.distribute_datasets_from_function(make_dataset))
        learner.prepare_for(0)
        with self.strategy.scope():
            step = learner.make_train_function()
            return (
                _seconds_per_call(lambda: step(batches)["loss"].numpy(), 6 * _TIMING_SECONDS)
                / batch
            )

    def _plan(self, config: ExperimentConfig) -> Plan:
        config = config.replace(evaluation=None, decision=None)
        splits = {"train": self._sample, "validation": self._sample}
        return make_plan(config, splits, self.strategy.num_replicas_in_sync, None)


def _seconds_per_call(work: Callable[[], object], duration: float = _TIMING_SECONDS) -> float:
    """Calls `work` repeatedly for about `duration` seconds, and returns the mean time of a call."""
    for _ in range(2):  # The first calls trace and warm up, so they are not timed.
        work()
    began = time.monotonic()
    calls = 0
    while calls < 2 or time.monotonic() - began < duration:
        work()
        calls += 1
    return (time.monotonic() - began) / calls
