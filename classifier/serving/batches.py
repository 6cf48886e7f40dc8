"""Reads batches of inputs and runs a model on them, on this machine or on a Ray cluster."""

import concurrent.futures
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from classifier.data import cache, samples
from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions
from classifier.data.sources.layouts.tree import is_under
from classifier.evaluation.answers import answers_of
from classifier.inference.model import BATCH_SIZE, Model
from classifier.runtime import hardware, ray_cluster
from classifier.runtime.threads import in_groups
from classifier.serving import inputs
from classifier.serving.inputs import Input, Loaded
from classifier.text import warn_once

Result = dict[str, Any]
BatchFunction = Callable[[list[bytes]], list[Result]]  # gives a result for each encoded image
MEASURES = "measures"  # the key of a result's `drift.Measures`
_MAX_BATCH_BYTES = 256 * 2**20
_MAX_TASK_BATCHES = 32  # Large photos may take far longer to decode than the model takes.


class Outcome(NamedTuple):
    """Holds one input's result, and identifies the content that gave it."""

    result: Result | None  # without `path` and `id`; None for a file that was not an image
    stamp: int
    checksum: int

    @property
    def has_answer(self) -> bool:
        return self.result is not None and "error" not in self.result


def answer_files(model: Model, top_k: int, files: list[bytes]) -> list[Result]:
    return list(answers_of(model.task, model.answer(files), top_k))


def answer_and_measure_files(model: Model, top_k: int, files: list[bytes]) -> list[Result]:
    answers, measures = model.answer_and_measure(files)
    return [
        answer | {MEASURES: {name: float(values[row]) for name, values in measures.items()}}
        for row, answer in enumerate(answers_of(model.task, answers, top_k))
    ]


def embed_files(model: Model, files: list[bytes]) -> list[Result]:
    return [{"embedding": row} for row in model.embed(files)]


def results(
    items: Iterable[Input], process: BatchFunction, options: PixelOptions
) -> Iterator[tuple[Input, Result]]:
    """Yields each image with the output of `process`, or with why it could not be read."""
    for item, outcome in outcomes(in_groups(items, BATCH_SIZE), process, options):
        if outcome.result is not None:
            yield item, item.identity | outcome.result


def outcomes(
    batches: Iterable[list[Input]], process: BatchFunction, options: PixelOptions
) -> Iterator[tuple[Input, Outcome]]:
    """Yields each input with its outcome, in order. For a cluster, `process` has to pickle."""
    if cluster := ray_cluster.current():
        return _outcomes_on_cluster(cluster, iter(batches), process, options)
    return _outcomes_here(batches, process, options)


def isolate_failures(process: BatchFunction, files: list[bytes]) -> list[Result]:
    """Runs `process` on a batch, in which a file that TensorFlow cannot decode fails alone.

    Pillow has already accepted such a file. Its result has an `error`, and the other files are
    processed again. Any other failure is the model's own, and is raised.
    """
    try:
        return process(files) if files else []
    except Exception as error:
        # The class is matched by name, because referring to it would import TensorFlow.
        if type(error).__name__ != "InvalidArgumentError":
            raise
        is_decodable = list(map(formats.tensorflow_decodes, files))
        if all(is_decodable):
            raise
    answers = iter(isolate_failures(process, list(itertools.compress(files, is_decodable))))
    return [next(answers) if ok else {"error": "cannot be decoded"} for ok in is_decodable]


def _outcomes_here(
    batches: Iterable[list[Input]], process: BatchFunction, options: PixelOptions
) -> Iterator[tuple[Input, Outcome]]:
    """Runs one batch at a time, while a thread reads the next batch."""
    loaded_batches = _load(batches, options)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(next, loaded_batches, None)
        while batch := next_batch.result():
            next_batch = pool.submit(next, loaded_batches, None)
            answers = iter(isolate_failures(process, [each.data for _, each in batch if each.data]))
            for item, loaded in batch:
                error = {"error": loaded.error} if loaded.error else None
                result = next(answers) if loaded.data else error
                yield item, Outcome(result, loaded.stamp, loaded.checksum)


def _load(
    batches: Iterable[list[Input]], options: PixelOptions
) -> Iterator[list[tuple[Input, Loaded]]]:
    """Reads each batch. A batch of very large images comes in several parts."""
    for batch in batches:
        remaining = iter(batch)
        while part := _load_part(remaining, options):
            yield part


def _load_part(items: Iterator[Input], options: PixelOptions) -> list[tuple[Input, Loaded]]:
    part, total_bytes = [], 0
    with formats.decoders_prepared():
        for item in items:
            loaded = inputs.load(item, options)
            part.append((item, loaded))
            total_bytes += len(loaded.data or b"")
            if total_bytes > _MAX_BATCH_BYTES:
                break
    return part


def _outcomes_on_cluster(
    cluster: ray_cluster.Cluster,
    batches: Iterator[list[Input]],
    process: BatchFunction,
    options: PixelOptions,
) -> Iterator[tuple[Input, Outcome]]:
    """Has the workers read and score the images, and tries here any that they could not read.

    A worker may lack TensorFlow, or a mount. That must not make an image count as unreadable.
    """
    first = next(batches, None)
    if first is None:
        return
    shared = cluster.share(functools.partial(_outcomes_of_task, process, options))
    sendable = (list(map(_sendable, batch)) for batch in itertools.chain([first], batches))
    for task, task_outcomes in cluster.map(shared, in_groups(sendable, _batches_per_task(process))):
        items = [item for batch in task for item in batch]
        failed = [x for x, each in zip(items, task_outcomes, strict=True) if not each.has_answer]
        retried = _outcomes_here(in_groups(failed, BATCH_SIZE), process, options)
        for item, remote in zip(items, task_outcomes, strict=True):
            outcome = remote if remote.has_answer else next(retried)[1]
            if outcome.has_answer and not remote.has_answer:
                reason = (remote.result or {}).get("error", "No such file or directory")
                warn_once(
                    f"the cluster's workers cannot score some images ({reason}), so this machine "
                    "scores those. The workers need the images at the same paths, and TensorFlow "
                    "for some formats and models."
                )
            yield item, outcome


def _sendable(item: Input) -> Input:
    """Reads an image that was unpacked from an archive, since only this machine has that copy."""
    if isinstance(item.source, str) and is_under(item.source, cache.folder()):
        try:
            return item._replace(source=functools.partial(bytes, item.read()[0]))
        except (OSError, ValueError):
            return item
    return item


def _batches_per_task(process: BatchFunction) -> int:
    """Times the model here, and returns how many batches make a task of the wanted length."""
    blanks = [samples.as_png(np.zeros((256, 256, 3), np.uint8))] * 2
    process(blanks)
    began = time.monotonic()
    process(blanks)
    cpu_seconds = (time.monotonic() - began) / 2 * min(hardware.usable_cpus(), 2)
    return int(
        np.clip(ray_cluster.SECONDS_PER_TASK / (cpu_seconds * BATCH_SIZE), 1, _MAX_TASK_BATCHES)
    )


def _outcomes_of_task(
    process: BatchFunction, options: PixelOptions, batches: list[list[Input]]
) -> list[Outcome]:
    """Carries out one task on a worker, which may have no TensorFlow."""

    def process_if_possible(files: list[bytes]) -> list[Result]:
        try:
            return process(files)
        except ImportError as error:
            if len(files) == 1:
                return [{"error": str(error)}]
            return [result for file in files for result in process_if_possible([file])]

    return [outcome for _, outcome in _outcomes_here(batches, process_if_possible, options)]
