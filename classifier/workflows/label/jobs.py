"""Defines the background work of `label`: features, zero-shot answers and audits."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.data import catalog
from classifier.data.examples import Examples
from classifier.data.sources.context import ReadContext
from classifier.data.split_names import SPLIT_NAMES
from classifier.errors import UserError
from classifier.evaluation.audit.findings import Audit
from classifier.inference import rounding
from classifier.inference.encoder import Encoder, pooled
from classifier.inference.engines import quickest_precision
from classifier.inference.zero_shot import ZeroShot
from classifier.planning import pretrained
from classifier.runtime import ray_cluster
from classifier.workflows.auto.request import Request
from classifier.workflows.backbone import backbone_for, feature_config

_FIRST_CHUNK = 32
_MAX_CHUNK = 4096
_CHUNK_SECONDS = 1.5  # A chunk that takes less than this is followed by one of twice the size.
_CHUNK_SECONDS_ON_CLUSTER = 15  # A cluster takes some seconds to start on each chunk.
_ZERO_SHOT_CHUNK = 8


class Files(NamedTuple):
    """Holds some of the pile's images, in the order in which to work on them."""

    request: Request
    rows: np.ndarray
    paths: list[str]
    known_facts: np.ndarray  # what earlier starts have found; 0 `channels` where they have not

    def read(self, part: slice = slice(None)) -> Examples:
        context = ReadContext.of(self.request.base.train_dataset, self.known_facts[part])
        return catalog.index(self.paths[part], context)


class EncoderChoice(NamedTuple):
    """Holds what the first start has chosen, so that later starts find the cached features."""

    model: str
    image_size: Any
    precision: str


class Encoded(NamedTuple):
    """Holds the facts of some rows, and the features of the readable ones."""

    rows: np.ndarray
    facts: np.ndarray
    features: np.ndarray


class Suspect(NamedTuple):
    """Holds one finding of an audit, by the pile's rows."""

    kind: str
    row: int
    other_row: int | None
    note: str


def compute_features(
    files: Files, choice: EncoderChoice | None, ray_address: str | None = None
) -> Iterator[EncoderChoice | Encoded]:
    """Yields the choice of an encoder, and then the images' features, a few seconds' at a time."""
    with ray_cluster.connected(ray_address):
        chunk_seconds = _CHUNK_SECONDS_ON_CLUSTER if ray_address else _CHUNK_SECONDS
        yield from _features_in_chunks(files, choice, chunk_seconds)


def _features_in_chunks(
    files: Files, choice: EncoderChoice | None, chunk_seconds: float
) -> Iterator[EncoderChoice | Encoded]:
    encoder = None
    is_known = files.known_facts["channels"] > 0
    first_new = len(files.paths) if is_known.all() else int(np.argmin(is_known))
    # Known images are probably in the cache. The large chunks that suit them end at the first new.
    for start, end in ((0, first_new), (first_new, len(files.paths))):
        size = _FIRST_CHUNK
        while start < end:
            began, part = time.monotonic(), slice(start, min(start + size, end))
            examples = files.read(part)
            readable = _readable(examples)
            features = np.zeros((0, 0), np.float32)
            if len(readable):
                if not encoder:
                    encoder, choice = open_encoder(files, readable, choice)
                    yield choice
                features = pooled(encoder.encode(readable, None))
            yield Encoded(files.rows[part], examples.facts, features)
            is_quick = time.monotonic() - began < chunk_seconds
            size = min(2 * size, _MAX_CHUNK) if is_quick else max(size // 2, _FIRST_CHUNK)
            start = part.stop


def open_encoder(
    files: Files, sample: Examples, earlier: EncoderChoice | None
) -> tuple[Encoder, EncoderChoice]:
    """Returns the encoder of an earlier start, or else one that suits the sample of images."""
    config = feature_config(files.request, sample)
    name = str(config.model.pretrained)
    earlier = earlier if earlier and earlier.model == name else None
    if earlier and not files.request.states("train_dataset.image_size"):
        config = config.replace(
            train_dataset=config.train_dataset.replace(image_size=earlier.image_size)
        )
    network = backbone_for(config, pretrained.fetch(name).origin, sample)
    if not network.has_features:
        raise UserError(f"model.pretrained: {name} does not expose its features. Name another.")
    precision = quickest_precision(network.config)
    if earlier:
        precision = precision if precision == earlier.precision else "float32"
    else:
        precision = rounding.checked_precision(network, sample, len(files.paths))
    return Encoder(network, precision), EncoderChoice(
        name, config.train_dataset.image_size, precision
    )


def answer_zero_shot(files: Files, classes: Sequence[str]) -> Iterator[dict[int, str]]:
    """Yields an image-text model's answers by row, a few at a time."""
    model = ZeroShot(classes, files.request.base.train_dataset)
    for start in range(0, len(files.paths), _ZERO_SHOT_CHUNK):
        part = slice(start, start + _ZERO_SHOT_CHUNK)
        examples = files.read(part)
        if len(readable := _readable(examples)):
            rows = files.rows[part][examples.facts["channels"] > 0].tolist()
            answers = model.logits(readable).argmax(1)
            yield {row: classes[answer] for row, answer in zip(rows, answers, strict=True)}


class Labelled(NamedTuple):
    """Holds what an audit needs to know about each of its `Files`."""

    labels: list[tuple[str, ...]]
    splits: np.ndarray
    groups: np.ndarray
    has_tags: bool


def audit_labels(
    files: Files, labelled: Labelled, choice: EncoderChoice
) -> Iterator[list[Suspect]]:
    """Yields one list of everything that `classifier audit` would find among these images."""
    names = sorted({name for labels in labelled.labels for name in labels})
    if labelled.has_tags:
        labels = np.array([[name in each for name in names] for each in labelled.labels], np.int8)
    else:
        ids = {name: index for index, name in enumerate(names)}
        labels = np.array([ids[name] for (name,) in labelled.labels], np.int32)
    examples = files.read()
    encoder, _ = open_encoder(files, _readable(examples), choice)
    groups = np.where(labelled.groups == "", examples.names, labelled.groups)
    examples = dataclasses.replace(
        examples,
        class_names=tuple(names),
        labels=labels,
        groups=groups if any(labelled.groups) else None,
    )
    is_readable = examples.facts["channels"] > 0
    members = {
        split: np.flatnonzero(is_readable & (labelled.splits == split)) for split in SPLIT_NAMES
    }
    members = {split: indices for split, indices in members.items() if len(indices)}
    order = np.concatenate(list(members.values()))
    audit = Audit(
        {split: examples.subset(indices) for split, indices in members.items()},
        "multilabel" if labelled.has_tags else "multiclass",
        files.request.base.train_dataset,
        pooled(encoder.encode(examples.subset(order), None)) if len(names) > 1 else None,
    )
    rows = files.rows[order].tolist()
    yield [
        Suspect(
            each.kind, rows[each.image], None if each.other is None else rows[each.other], each.note
        )
        for each in audit.findings
    ]


def _readable(examples: Examples) -> Examples:
    return examples.subset(examples.facts["channels"] > 0)
