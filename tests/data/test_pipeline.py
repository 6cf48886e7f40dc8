import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from classifier.config.dataset import TrainDataset
from classifier.data.batching.order import Order
from classifier.data.batching.pipeline import Pipeline
from classifier.data.sources import embedded
from classifier.data.sources.shards import BLOCK
from datasets import write_records
from support import load, write_photos


def steps_of(order, first, count):
    pairs = order.windows(first).unbatch().take(count).as_numpy_iterator()
    return [(int(step), examples.tolist()) for step, examples in pairs]


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**32 - 1),
    batch=st.integers(1, 200),
    more=st.integers(0, 1500),
    first=st.integers(0, 30),
    block=st.sampled_from([1, 2, BLOCK]),
)
def test_a_pass_has_no_example_twice_and_a_resume_is_a_seek(seed, batch, more, first, block):
    count = batch + more
    order, steps = Order(seed, np.zeros(count, int), batch, block), count // batch
    whole = steps_of(order, 0, first + 2 * steps)
    for start in (0, steps):
        seen = [example for _, examples in whole[start : start + steps] for example in examples]
        assert len(set(seen) & set(range(count))) == steps * batch
    assert steps_of(order, first, steps) == whole[first : first + steps]


@pytest.mark.thorough
@given(replicas=st.integers(1, 4), size=st.integers(1, 4), more=st.integers(0, 30))
@pytest.mark.slow
def test_replicas_share_an_epoch_without_overlap(replicas, size, more):
    batch = replicas * size
    examples = embedded.synthetic("", batch + more, batch + more, 1)  # each is a class of its own
    options = TrainDataset(image_size=16, num_channels=1, mean=0, std=1, augmenter="none")
    context = tf.distribute.InputContext(1, 0, replicas)
    shares = Pipeline(examples, options).for_training(context, seed=0, batch=batch, first_step=0)
    steps = len(examples) // batch
    seen = np.concatenate([share["labels"] for share in shares.take(steps * replicas)])
    assert len(set(seen)) == len(seen) == steps * batch


def test_a_seek_needs_none_of_the_steps_before_it():
    assert steps_of(Order(0, np.zeros(100, int), 10), 2 * 10**9 + 3, 1)[0][0] == 2 * 10**9 + 3


def test_each_pass_and_seed_has_an_unrelated_order():
    orders = [Order(seed, np.zeros(2000, int), 2000) for seed in (0, 1)]
    passes = [examples for order in orders for _, examples in steps_of(order, 0, 2)]
    assert np.abs(np.corrcoef([range(2000), *passes]) - np.eye(5)).max() < 0.08


@pytest.mark.parametrize(("classes", "size"), [(10, 5000), (1000, 200)])
def test_shards_that_are_sorted_by_class_give_mixed_batches(classes, size):
    labels = np.repeat(np.arange(classes), size)
    batches = steps_of(Order(0, labels, 64, BLOCK), 0, 300)
    kinds = np.mean([len(set(labels[examples])) for _, examples in batches])
    ideal = classes * (1 - (1 - 1 / classes) ** 64)  # of a perfect shuffle
    print(f"{kinds:.1f} classes a batch, of an ideal {ideal:.1f}")
    assert kinds > 0.85 * ideal


@pytest.mark.parametrize("block", [1, BLOCK])
def test_balanced_sampling_evens_the_classes_and_uses_every_example(block):
    labels = np.repeat([0, 1, 3], [80, 7, 3])
    batches = steps_of(Order(0, labels, 10, block, is_balanced=True), 0, 27)
    drawn = np.array([examples for _, examples in batches])
    assert np.bincount(labels[drawn[:9].ravel()]).tolist() == [30, 30, 0, 30]
    assert set(drawn.ravel()) == set(range(90))


@pytest.mark.thorough(usual_cases=["augmenter2"])
@pytest.mark.parametrize(
    ("source", "augmenter"),
    [
        ("photos", {}),
        ("data", {"mixup": 1, "cutmix": 1, "erase": 0.5}),
        ("photos", {"resized_crop": 0.2}),
    ],
)
@pytest.mark.slow
def test_a_global_batch_depends_on_neither_the_devices_nor_the_cache(source, augmenter):
    write_records(write_photos("photos"), "data/train")
    examples = load(data_dir=source)["train"]

    def global_batch(workers, replicas, cache):
        options = TrainDataset(
            image_size=(8, 6), num_channels=3, mean=0, std=1, cache=cache, augmenter=augmenter
        )
        shares = [
            share
            for worker in range(workers)
            for share in Pipeline(examples, options)
            .for_training(
                tf.distribute.InputContext(workers, worker, replicas), seed=1, batch=8, first_step=5
            )
            .take(replicas // workers)
        ]
        return {key: np.concatenate([share[key] for share in shares]) for key in shares[0]}

    np.testing.assert_equal(global_batch(2, 4, False), global_batch(1, 1, None))
