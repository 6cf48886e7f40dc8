import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from classifier.config.dataset import BasicAugmentation
from classifier.data import folder, manifest
from classifier.data.order import training_order
from classifier.data.pipeline import Pipeline
from classifier.data.preprocess import Preprocessing
from support import write_photos


def order(seed, count, batch, first, steps):
    pairs = training_order(seed, count, batch, first).take(steps).as_numpy_iterator()
    return [(int(step), examples.tolist()) for step, examples in pairs]


@given(st.integers(0, 2**32 - 1), st.integers(1, 9), st.integers(0, 40), st.integers(0, 30))
def test_a_pass_has_no_example_twice_and_a_resume_is_a_seek(seed, batch, more, first):
    count = batch + more
    steps = count // batch
    whole = order(seed, count, batch, 0, first + 2 * steps)
    for start in (0, steps):
        seen = [example for _, examples in whole[start : start + steps] for example in examples]
        assert len(set(seen) & set(range(count))) == steps * batch
    assert order(seed, count, batch, first, steps) == whole[first : first + steps]


def test_a_seek_needs_none_of_the_steps_before_it():
    assert order(0, 100, 10, 2 * 10**9 + 3, 1)[0][0] == 2 * 10**9 + 3


def test_each_pass_and_seed_has_an_unrelated_order():
    passes = [examples for seed in (0, 1) for _, examples in order(seed, 2000, 2000, 0, 2)]
    correlations = np.corrcoef([range(2000), *passes]) - np.eye(5)
    assert np.abs(correlations).max() < 0.08


@pytest.mark.parametrize(
    ("workers", "replicas", "cache"), [(1, 1, False), (1, 4, True), (2, 4, False)]
)
def test_a_global_batch_depends_on_neither_the_devices_nor_the_cache(workers, replicas, cache):
    examples = folder.read(str(write_photos("photos")), manifest.known_facts([]))

    def global_batch(workers, replicas, cache):
        pipeline = Pipeline(examples, Preprocessing((8, 6, 3), (0,), (1,)), cache)
        options = {"seed": 1, "batch": 8, "first_step": 5, "augmenter": BasicAugmentation()}
        shares = [
            share
            for worker in range(workers)
            for share in pipeline.for_training(
                tf.distribute.InputContext(workers, worker, replicas), **options
            ).take(replicas // workers)
        ]
        return {key: np.concatenate([share[key] for share in shares]) for key in shares[0]}

    np.testing.assert_equal(global_batch(workers, replicas, cache), global_batch(1, 1, True))
