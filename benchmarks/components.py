"""One of our components, or of Model Garden's, as a contender that takes turns.

python benchmarks/components.py step|loop|input CONFIG [KEY=VALUE]...
python benchmarks/components.py features DATA WEIGHTS [KEY=VALUE]...
python benchmarks/components.py scores DATA WEIGHTS          prints what rounded features cost
python benchmarks/components.py garden_input RECORDS_DIR AUGMENTER BATCH
python benchmarks/components.py matmul float32|bfloat16      in GFLOP, not images
python benchmarks/components.py machine                      prints the hardware and versions
"""

import json
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from turns import take_turns

import classifier
from classifier.runtime.startup import import_tensorflow


def repeat(call: Callable[[], Any], size: float, warm_ups: int = 2) -> None:
    take_turns(lambda: (call(), size)[1], warm_ups)


def step_or_input(component: str, path: str, *overrides: str) -> None:
    import tensorflow as tf

    from classifier.data.batching.pipeline import Pipeline
    from classifier.data.splits import load_splits
    from classifier.planning.plan import make_plan
    from classifier.runtime import private
    from classifier.runtime.devices.strategy import one_device
    from classifier.runtime.hardware import choose_precision, device_type
    from classifier.training.trainer import compile_learner

    config, strategy = classifier.load_config(path or None, overrides), one_device()
    tf.config.experimental.enable_op_determinism()
    splits = load_splits(config.datasets)
    plan = make_plan(config, splits, 1, None)
    size, pipeline = plan.spec.global_batch, Pipeline(splits["train"], plan.config.train_dataset)
    context = tf.distribute.InputContext()
    with private.parallel_iterators():
        batches = iter(pipeline.for_training(context, seed=0, batch=size, first_step=0))
    if component == "input":
        repeat(lambda: next(batches), size, 20)  # which drains its buffers
        return
    batch, precision = (
        next(batches),
        choose_precision(config.runtime.precision, device_type(strategy)),
    )
    step = tf.function(compile_learner(strategy, plan, precision).train_step, autograph=False)
    repeat(lambda: step(batch)["loss"].numpy(), size)


def loop(path: str, *overrides: str) -> None:
    """A real run, with its input, logs and display."""
    import tf_keras

    config, ends = classifier.load_config(path, overrides), queue.SimpleQueue()
    callback = tf_keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: ends.put(batch))
    size = config.train_dataset.batch_size
    threading.Thread(target=repeat, args=(ends.get, size), daemon=True).start()
    classifier.train_and_eval(config, callbacks=[callback], restart=True)


def backbone(data: str, weights: str, *overrides: str) -> tuple:
    """As `auto` has it: a function that gives a split's `Encoder`, and the splits."""
    from classifier.data.splits import load_splits
    from classifier.inference.encoder import Encoder
    from classifier.inference.rounding import checked_precision
    from classifier.planning import pretrained
    from classifier.workflows.backbone import backbone_for

    keys = [
        f"train_dataset={{data_dir: {json.dumps(data)}, image_size: 224, resize: whole}}",
        f"model={{pretrained: {weights}, finetune: {{fit_head: true}}}}",
    ]
    config = classifier.load_config(None, [*keys, *overrides])
    splits = load_splits(config.datasets)
    network = backbone_for(config, pretrained.fetch(weights).origin, splits["train"])
    precisions = {"train": checked_precision(network, splits["train"])}
    return lambda split: Encoder(network, precisions.get(split, "float32")), splits


def features(data: str, weights: str, *overrides: str) -> None:
    """From the training files, over and over, past the cache."""
    import numpy as np

    of_split, splits = backbone(data, weights, *overrides)
    source, train = of_split("train"), splits["train"]
    found = source._run(source._batches(train, np.tile(np.arange(len(train)), 10)), ["features"])
    take_turns(lambda: len(next(found)[0]) + len(next(found)[0]), 4)


def scores(data: str, weights: str) -> None:
    """Of heads fitted to rounded features and to float32 ones. Both are scored on the latter."""
    import numpy as np

    from classifier.data.holdout import folds_of
    from classifier.inference.heads.linear import fit_linear
    from classifier.tasks.base import make_task
    from classifier.tasks.records import Outputs

    rounded, splits = backbone(data, weights)
    exact, _ = backbone(data, weights, "runtime.precision=float32")
    rows = {name: exact(name).encode(examples, name) for name, examples in splits.items()}
    task = make_task("multiclass", (train := splits["train"]).class_names)
    fifths = np.arange(len(train)) % 5
    for title, own in (
        ("rounded", rounded("train").encode(train, "train")),
        ("float32", rows["train"]),
    ):

        def fit(ids: np.ndarray, own: np.ndarray = own) -> Any:
            some = train.subset(ids)
            problem = task.objective.head_problem(some.labels)
            return fit_linear(problem, own[ids], folds_of(some, 3), np.ones((1, len(ids)), bool))[0]

        head = fit(np.arange(len(train)))
        logits = {name: head.logits(each) for name, each in rows.items()}
        for fifth in (fifths == n for n in range(5)):
            logits["train"][fifth] = fit(np.flatnonzero(~fifth)).logits(rows["train"][fifth])
        for name, each in logits.items():
            found = task.scoring.metrics(Outputs(splits[name].labels, each))
            name += ", held out by fifths" * (name == "train")
            print(f"Head: {title}; {name}: {found['accuracy']:.2%}, loss {found['loss']:.4f}")


def garden_input(folder: str, augmenter: str, batch: str) -> None:
    from official.legacy.image_classification import dataset_factory

    config = dataset_factory.ImageNetConfig(
        data_dir=folder, batch_size=int(batch), one_hot=False, mean_subtract=True, standardize=True
    ).replace(augmenter={"name": augmenter})
    batches = iter(dataset_factory.DatasetBuilder(config).build())
    repeat(lambda: next(batches), int(batch), 20)


def matmul(dtype: str) -> None:
    import tensorflow as tf

    matrix = tf.cast(tf.random.normal([2048, 2048]), dtype)
    product = tf.function(lambda x: tf.matmul(x, x))
    repeat(lambda: product(matrix)[0, 0].numpy(), 2 * 2048**3 / 1e9)


def machine() -> None:
    from classifier.runtime import hardware
    from classifier.runtime.devices.strategy import one_device
    from classifier.runtime.hardware import choose_precision

    precision = choose_precision("auto", hardware.device_type(strategy := one_device()))
    print(json.dumps(hardware.describe(strategy, precision) | hardware.versions()))


if __name__ == "__main__":
    import_tensorflow()
    name, *arguments = sys.argv[1:]
    if name in ("step", "input"):
        step_or_input(name, *arguments)
    else:
        globals()[name](*arguments)
