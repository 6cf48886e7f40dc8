"""Rehearses an experiment without training it."""

import dataclasses
import io
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageOps

from classifier.config.experiment import ExperimentConfig
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.pipeline import Pipeline
from classifier.data.splits import load_splits
from classifier.errors import UserError, listing
from classifier.runtime import tpu_compiler
from classifier.runtime.console import printable
from classifier.runtime.files import absolute, files_at
from classifier.runtime.precision import choose_precision
from classifier.runtime.strategy import one_device
from classifier.training import pretrained, start
from classifier.training.display import describe_plan
from classifier.training.model_checks import check_model
from classifier.training.notices import give_notices
from classifier.training.plan import Plan, make_plan
from classifier.training.step import Learner
from classifier.training.trainer import compile_learner


def check_experiment(config: ExperimentConfig) -> Iterator[str]:
    """Reads the data, fetches pretrained weights and builds the model, as for one device."""
    strategy = one_device()
    borrowed = pretrained.fetch(config.model.pretrained) if config.model.pretrained else None
    config = pretrained.adopt(config, borrowed.metadata["origin"]) if borrowed else config
    datasets = (config.train_dataset, config.validation_dataset, config.test_dataset)
    splits = load_splits(*datasets, manifest.known_facts([]), config.unlabelled_dataset)
    plan = make_plan(config, splits, 1, None)
    learner = compile_learner(strategy, plan, "float32")
    check_model(learner)
    if borrowed:
        start.start_from(learner, borrowed)
    yield from describe_plan(plan, splits, learner.network.count_params())
    yield from _details(learner, splits)
    yield f"An augmented batch: {_write_picture(plan, splits['train'], config.run_path)}"
    give_notices(plan, splits, is_first_start=True)


def _details(learner: Learner, splits: dict[str, Examples]) -> Iterator[str]:
    plan, train = learner.plan, splits["train"]
    labelled = [name for name in splits if name != "unlabelled"]
    counts = [splits[name].class_counts() for name in labelled]
    rows = zip(train.class_names, *counts, strict=True)
    yield f"Examples by class ({'/'.join(labelled)}): " + listing(
        (f"{name} {'/'.join(map(str, row))}" for name, *row in rows), 100
    )
    if ignored := sum({examples.origin: examples.ignored for examples in splits.values()}.values()):
        yield f"Ignored, as hidden or no images: {ignored:,} files and folders."
    steps = np.unique(np.linspace(0, plan.timeline.total_steps - 1, 6).astype(int))
    rates = (f"{float(learner.state.schedule(step)):.3g} at step {step + 1:,}" for step in steps)
    yield f"Global batch {plan.record.global_batch} on one replica. Rate: {', '.join(rates)}."
    state = sum(value.nbytes for value in learner.state.tensors().values())
    pixels = sum(map(len, splits.values())) * math.prod(plan.preprocessing.shape)
    yield (
        f"Memory, without activations: {state / 1e6:,.1f} MB of state, which is a checkpoint's "
        f"size; {pixels / 1e6:,.1f} MB of resized images, if they are kept."
    )


def _write_picture(plan: Plan, examples: Examples, run_path: str) -> str:
    """Beside the run directory, which has to stay empty until the run starts."""
    sets = len(examples.members())
    size = max(min(plan.record.global_batch, 32) // sets // 2, 1) * 2 * sets
    batches = Pipeline(examples, plan.config.train_dataset.replace(cache=False)).for_training(
        tf.distribute.InputContext(), seed=plan.config.seed, batch=size, first_step=0
    )
    batch, side = next(batches.as_numpy_iterator()), 128
    sheet = Image.new("RGB", (8 * (side + 4), -(-size // 8) * (side + 20)), "white")
    for index, (pixels, label) in enumerate(zip(batch["images"], batch["labels"], strict=True)):
        left, top = index % 8 * (side + 4) + 2, index // 8 * (side + 20) + 2
        image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
        sheet.paste(ImageOps.contain(image, (side, side), Image.Resampling.NEAREST), (left, top))
        caption = printable(examples.class_names[label])[:22].replace("\n", " ")
        ImageDraw.Draw(sheet).text((left, top + side + 2), caption, fill="black")
    sheet.save(png := io.BytesIO(), "PNG")
    path = f"{run_path.rstrip('/')}-batch.png"
    files_at(path).write(absolute(path), png.getvalue())
    return path


def check_on_tpu(config: ExperimentConfig, topology: str) -> Iterator[str]:
    """Compiles one replica's train step from the config's shapes. It reads no data."""
    if name := config.model.pretrained:
        config = pretrained.adopt(config, pretrained.fetch(name).metadata["origin"])
    dataset = config.train_dataset
    for key in ("image_size", "num_classes", "batch_size"):
        if getattr(dataset, key) is None:
            raise UserError(f"train_dataset.{key}: is needed, since no data is read. Set it.")
    if config.runtime.precision == "float16":
        raise UserError("runtime.precision: a TPU has no float16. Use bfloat16.")
    tpu = tpu_compiler.ask(topology)
    strategy = one_device()
    pixels = np.zeros((1, 1, 1, dataset.num_channels or 3), np.uint8)
    config = config.replace(
        model=config.model.replace(loss=config.model.loss.replace(class_weights=None))
    )
    stand_in = Examples.from_pixels("", pixels, np.array([(dataset.num_classes or 0) - 1]))
    config = config.replace(evaluation=config.evaluation.replace(monitor="accuracy"))
    roles = ["train", "validation", *["unlabelled"] * config.unlabelled_dataset.is_stated]
    plan = make_plan(config, dict.fromkeys(roles, stand_in), tpu["devices"], None)
    share = plan.record.global_batch // plan.replicas
    precision = choose_precision(config.runtime.precision, "TPU")
    yield (
        f"{topology}: {plan.replicas} x {tpu['kind']}; {config.model.name} in {precision}; global "
        f"batch {plan.record.global_batch}, {share} a replica."
    )
    if plan.record.part_size % 8:
        yield f"A TPU pads {plan.record.part_size} examples to a multiple of 8: a waste."
    alone = dataclasses.replace(
        plan, replicas=1, record=dataclasses.replace(plan.record, global_batch=share)
    )
    learner = compile_learner(strategy, alone, precision, device="TPU")
    report = tpu_compiler.ask(topology, _stablehlo(learner))
    if report.get("is_memory"):
        raise UserError(
            f"train_dataset.batch_size: {share} examples a replica do not fit in memory. Lower it, "
            f"or set train.accumulation_steps. The compiler says: {report['error']}"
        )
    if "error" in report:
        raise UserError(f"model.name: the train step does not compile for a TPU: {report['error']}")
    yield (
        f"The train step compiles, and fits in memory: {report['temporary_bytes'] / 1e9:.2f} GB "
        f"temporary and {report['held_bytes'] / 1e9:.2f} GB of state, batch and code on each "
        f"replica; {report['flops'] / 1e12:.2f} TFLOP."
    )


def _stablehlo(learner: Learner) -> str:
    size = learner.plan.record.global_batch
    batch = {
        "images": tf.zeros([size, *learner.plan.preprocessing.shape], tf.uint8),
        "labels": tf.zeros([size], tf.int32),
        "keys": tf.zeros([size], tf.int32),
    }
    learner.prepare_for(learner.plan.timeline.total_steps - 1)  # the last phase is the largest
    step = tf.function(learner.train_step, jit_compile=True)
    try:
        module = step.experimental_get_compiler_ir(batch)(stage="stablehlo")
    except (ValueError, tf.errors.OpError) as error:
        raise UserError(
            "model.name: the train step does not compile for a TPU, which needs static shapes and "
            f"no Python or strings: {' '.join(str(error).split())[:400]}"
        ) from None
    return module.replace("mhlo.copy", "stablehlo.optimization_barrier")  # which JAX can read
