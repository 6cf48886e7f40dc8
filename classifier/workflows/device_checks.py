"""Checks that the train step would run on a GPU or a TPU, without either device or any data."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.data.batching.pipeline import Batch, cast_for_device
from classifier.data.examples import Examples
from classifier.data.labels import KINDS
from classifier.data.sources.labels.classes import with_labels
from classifier.errors import UserError, listing
from classifier.evaluation.evaluator import Evaluator
from classifier.methods.distillation import has_fixed_views
from classifier.planning import pretrained
from classifier.planning.plan import Plan, make_plan
from classifier.runs.directory import RunDirectory
from classifier.runtime import settings
from classifier.runtime.devices import gpu, tpu_compiler, workers
from classifier.runtime.devices.cluster import Cluster
from classifier.runtime.devices.strategy import one_device, resolver_for
from classifier.runtime.hardware import choose_precision
from classifier.training.step import Learner
from classifier.training.trainer import compile_learner


def check_on_gpu(config: ExperimentConfig) -> Iterator[str]:
    """Traces evaluation and each phase of training, and checks that every op has a GPU kernel.

    Yields the lines to print, and raises a UserError that lists any problems.
    """
    strategy = one_device()
    runtime = config.runtime
    plan = _plan_without_data(_with_pretrained_settings(config), 1)
    # The precision `auto` depends on the GPU's generation, so both of its choices are checked.
    precisions = ["bfloat16", "float32"] if runtime.precision == "auto" else [runtime.precision]
    with settings.for_training(deterministic=runtime.deterministic, xla=runtime.enable_xla):
        evaluator = Evaluator(strategy, plan.spec, {})
        assert evaluator.network.model.built
        nodes = _trace_for_gpu(evaluator.replica_logits, plan)
        for precision in precisions:
            learner = compile_learner(strategy, plan, precision, device="GPU")
            for step in (0, plan.timeline.total_steps - 1):
                if learner.prepare_for(step):
                    nodes += _trace_for_gpu(learner.train_step, plan)
        problems = list(_gpu_setup_problems())
    yield (
        f"Traced {plan.config.model.name} for a GPU, in {' and '.join(precisions)}: {len(nodes):,} "
        f"operations of {len({node.op for node in nodes})} kinds."
    )
    nodes_by_problem: dict[str, list[str]] = {}
    for refusal in gpu.refusals(nodes, deterministic=runtime.deterministic, xla=runtime.enable_xla):
        problem = f"{refusal.operation} {refusal.reason}"
        nodes_by_problem.setdefault(problem, []).append(refusal.node)
    for problem, node_names in nodes_by_problem.items():
        problems.append(f"{problem}: {listing(dict.fromkeys(node_names), 2)}")
    if problems:
        raise UserError(
            "model.name: this model would fail on a GPU, or fall back to the CPU. Replace the "
            "layers below, or change the config key that a line names:"
            + "".join(f"\n  {line}" for line in problems)
        )
    modes = []
    if runtime.deterministic:
        modes.append("op determinism")
    if runtime.enable_xla:
        modes.append("XLA")
    if modes:
        yield f"Each has a GPU kernel, and none is refused under {' with '.join(modes)}."
    else:
        yield "Each has a GPU kernel."


def _trace_for_gpu(step: Callable[[Batch], object], plan: Plan) -> list[Any]:
    """Traces `step` with its operations placed on a GPU, and returns the graph's nodes."""
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, _dummy_batch(plan))

    def on_gpu(batch: Batch) -> object:
        with tf.device("GPU"):
            return step(batch)

    return gpu.nodes_of(tf.function(on_gpu).get_concrete_function(specs).graph)


def _gpu_setup_problems() -> Iterator[str]:
    """Yields the problems that a GPU job would meet outside the step, by calling its setup code."""
    if tf.config.experimental.tensor_float_32_execution_enabled():
        yield "TF32 is on, so float32 would not be exact"
    if not gpu.can_sum_between_workers(workers.WORD):
        yield f"workers vote in {workers.WORD.name}, which a GPU refuses to sum"
    cluster = Cluster({"worker": ["a:1", "a:2"]}, "worker", 1, gpu_share=(1, 2))
    devices = [f"GPU:{index}" for index in cluster.own_gpus(2, {})]
    if resolver_for(cluster, devices).num_accelerators().get("GPU") != 1:
        yield "two workers on a node with two GPUs would not get one each"


def check_on_tpu(config: ExperimentConfig, topology: str) -> Iterator[str]:
    """Compiles one replica's train step for a TPU, using only the shapes in the config.

    Yields the lines to print, and raises a UserError if the step does not compile or fit in memory.
    """
    config = _with_pretrained_settings(config)
    for key in ("image_size", "num_classes", "batch_size"):
        if getattr(config.train_dataset, key) is None:
            raise UserError(f"train_dataset.{key}: must be set, since the TPU check reads no data.")
    if config.runtime.precision == "float16":
        raise UserError("runtime.precision: a TPU has no float16. Use bfloat16.")
    tpu = tpu_compiler.ask(topology)
    strategy = one_device()
    plan = _plan_without_data(config, tpu["devices"])
    replica_batch = plan.spec.global_batch // plan.replicas
    precision = choose_precision(config.runtime.precision, "TPU")
    yield (
        f"{topology}: {plan.replicas} x {tpu['kind']}; {config.model.name} in {precision}; global "
        f"batch {plan.spec.global_batch}, {replica_batch} a replica."
    )
    if plan.spec.microbatch_size % 8:
        yield (
            f"A TPU pads each batch of {plan.spec.microbatch_size} examples to a multiple of 8, "
            "which wastes compute."
        )
    one_replica_plan = dataclasses.replace(
        plan, replicas=1, spec=dataclasses.replace(plan.spec, global_batch=replica_batch)
    )
    learner = compile_learner(strategy, one_replica_plan, precision, device="TPU")
    report = tpu_compiler.ask(topology, _train_step_as_stablehlo(learner))
    if report.get("is_memory"):
        raise UserError(
            f"train_dataset.batch_size: {replica_batch} examples per replica do not fit in memory. "
            "Lower the batch size, or set train.accumulation_steps. The compiler says: "
            f"{report['error']}"
        )
    if "error" in report:
        raise UserError(f"model.name: the train step does not compile for a TPU: {report['error']}")
    yield (
        "The train step compiles, and fits in memory. Each replica needs "
        f"{report['temporary_bytes'] / 1e9:.2f} GB of temporary memory and "
        f"{report['held_bytes'] / 1e9:.2f} GB for the state, batch and code. A step takes "
        f"{report['flops'] / 1e12:.2f} TFLOP."
    )


def _with_pretrained_settings(config: ExperimentConfig) -> ExperimentConfig:
    name = config.model.pretrained
    return pretrained.adopt(config, pretrained.fetch(name).origin) if name else config


def _plan_without_data(config: ExperimentConfig, replicas: int) -> Plan:
    """Makes a plan on dummy data: a few large photos, in ten classes by default."""
    dataset = config.train_dataset
    loss = config.model.loss
    names = [str(index) for index in range(dataset.num_classes or 10)]
    if teacher := config.model.distill.teacher:
        names = RunDirectory(teacher).spec().class_names
    labels = np.ones_like(KINDS[config.datasets.labels].blank(32, names))
    pixels = np.zeros((32, 225, 225, dataset.num_channels or 3), np.uint8)
    config = config.replace(
        model=config.model.replace(
            loss=loss.replace(class_weights=loss.class_weights and "balanced")
        ),
        evaluation=config.evaluation.replace(monitor="loss"),
        decision=None,
    )
    splits = ["train", "validation"]
    if config.unlabelled_dataset.is_stated:
        splits.append("unlabelled")
    dummy_examples = with_labels(Examples.from_pixels("", pixels, np.zeros(32)), (names, labels))
    return make_plan(config, dict.fromkeys(splits, dummy_examples), replicas, None)


def _dummy_batch(plan: Plan) -> Batch:
    """Returns a batch of zeros with the keys, shapes and types of a real training batch."""
    size = plan.spec.global_batch
    blank = KINDS[plan.config.datasets.labels].blank(size, plan.spec.class_names)
    batch = {"labels": cast_for_device(tf.zeros_like(blank)), "keys": tf.zeros([size], tf.int32)}
    if plan.spec.teacher and has_fixed_views(plan.config.train_dataset):
        batch["teacher_logits"] = tf.zeros([size, plan.task.width])
    if plan.config.train_dataset.augmenter.mixes:
        batch |= {"other_labels": batch["labels"], "own_shares": tf.ones([size])}
    return batch | {"images": tf.zeros([size, *plan.preprocessing.shape], tf.uint8)}


def _train_step_as_stablehlo(learner: Learner) -> str:
    batch = _dummy_batch(learner.plan)
    learner.prepare_for(learner.plan.timeline.total_steps - 1)  # The last phase is the largest.
    step = tf.function(learner.train_step, jit_compile=True)
    try:
        module = step.experimental_get_compiler_ir(batch)(stage="stablehlo")
    except (ValueError, tf.errors.OpError) as error:
        raise UserError(
            "model.name: the train step does not compile for a TPU, which needs static shapes and "
            f"no Python or strings: {' '.join(str(error).split())[:400]}"
        ) from None
    # JAX cannot read `mhlo.copy`, so it is replaced by another identity operation.
    return module.replace("mhlo.copy", "stablehlo.optimization_barrier")
