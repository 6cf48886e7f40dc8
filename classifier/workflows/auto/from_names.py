"""Implements `auto --classes`: an image-text model labels a sample, and a head is fitted to that.

No label is a person's, so nothing can be scored, and there is no search. The record holds the one
decision that depends on the clock, which is the size of the sample.
"""

import dataclasses
import logging
import shlex
import time
from collections.abc import Sequence

import numpy as np

from classifier.config.dataset import Source
from classifier.config.experiment import ExperimentConfig
from classifier.data import catalog
from classifier.data.catalog import Catalog
from classifier.data.class_names import format_classes
from classifier.data.examples import BY_MODEL, Examples
from classifier.data.label_table import LabelTable, Row, path_in_table
from classifier.data.sources.context import ReadContext
from classifier.errors import UserError, argument, listing
from classifier.inference import rounding, spreading, zero_shot
from classifier.inference.encoder import Encoder, pooled
from classifier.inference.neighbours import unit
from classifier.inference.network import sha256_of
from classifier.inference.zero_shot import ZeroShot, without_prompt_bias
from classifier.models import hub
from classifier.planning import pretrained
from classifier.runs.directory import AUTO, RunDirectory
from classifier.runtime.console import JobProgress
from classifier.workflows.auto import candidates, recipes, views
from classifier.workflows.auto.candidates import Backbone, Candidate
from classifier.workflows.auto.clock import Clock
from classifier.workflows.auto.record import Record, Trial
from classifier.workflows.auto.request import Request
from classifier.workflows.backbone import backbone_for, feature_keys

log = logging.getLogger(__name__)
TABLE = f"{AUTO}/labels.csv"
_MAX_SAMPLE = 3000
_FEWEST_PER_CLASS = 10  # on average. The sample is this large whatever the minutes.
_POOL_PER_SAMPLED = 2  # The sample is spread over this many times as many images.
_FIRST_IMAGES = 64  # These choose the image size and the precision.
_TIMED_IMAGES = 16
_SETUPS_TO_FINISH = 14  # Fitting and exporting take this many times as long as building a network.
_PLANNED_SHARE = 0.85  # of the time that is left
_CHUNK = 128
# These say how DATA is read, and have no meaning for the table of the sample.
_READING_KEYS = ("exclude", "corrections", "new_labels", "ignore_labels", "rename_labels")


def check_request(request: Request) -> None:
    """Refuses what needs people's labels, or would have no effect."""
    flag = argument("classes")
    if request.in_memory_data is not None:
        raise UserError(f"{flag}: needs image files. Give the path of a folder, archive or table.")
    if request.base.task != "multiclass":
        raise UserError(f"task: {flag} gives each image one class. Remove the key.")
    needing_labels = ("decision", "evaluation", "validation_dataset", "test_dataset")
    holding_out = ("train_dataset.validation_fraction", "train_dataset.fold")
    for key in [*request.training_keys, *filter(request.states, (*needing_labels, *holding_out))]:
        raise UserError(
            f"{key}: cannot be used with {flag}, which only fits a head, and has no labels to "
            "score it on. Remove the key."
        )


def list_unlabelled(request: Request, classes: Sequence[str]) -> Catalog:
    images = catalog.list_images(request.base, classes)
    if images.labels:
        raise UserError(
            f"{argument('classes')}: is for images without labels, but {len(images.labels):,} of "
            f"these have one, from {images.layout}. Leave it out to train on those labels, or name "
            "images that have none."
        )
    return images


def identity(request: Request, classes: Sequence[str], images: Catalog) -> dict[str, object]:
    """Returns the values that must stay the same for a job to resume."""
    names = sorted(path_in_table(path, images.root) for path in images.paths)
    return request.identity({}) | {
        "classes": sorted(classes),
        "train data": sha256_of([names])[:16],
    }


def run_config(request: Request, trial: Trial, images: Catalog) -> ExperimentConfig:
    """Returns the config of the ordinary run that fits a head to the table of the sample."""
    config = request.config(trial.keys, is_head=True)
    dataset = config.train_dataset
    dataset = dataset.replace(
        **{key: dataset.default(key) for key in (*Source.fields(), *_READING_KEYS)}
    )
    directory = RunDirectory(request.model_dir)
    dataset = dataset.replace(
        data_dir=directory / TABLE, image_dir=images.image_dir or images.root, validation_fraction=0
    )
    return config.replace(model_dir=directory.shown, train_dataset=dataset)


def label_sample(
    request: Request,
    classes: Sequence[str],
    images: Catalog,
    record: Record,
    clock: Clock,
    progress: JobProgress,
) -> None:
    """Writes the table of the sample, by the record's plan if an earlier job has made one."""
    directory = RunDirectory(request.model_dir)
    progress.show_activity("Timing the models")
    labeller = _SampleLabeller(request, classes, images, clock)
    if not record.trials:
        record.trials.append(labeller.plan())
        record.write(directory)
    table = labeller.label(record.trials[0], progress)
    directory.files.write(directory / TABLE, table.encode())


class _SampleLabeller:
    """Plans the sample, picks it, and gives the image-text model's labels for it."""

    def __init__(
        self, request: Request, classes: Sequence[str], images: Catalog, clock: Clock
    ) -> None:
        self._request, self._classes, self._images = request, sorted(classes), images
        self._clock = clock
        dataset = request.base.train_dataset
        if not request.states("train_dataset.on_bad_image"):
            dataset = dataset.replace(on_bad_image="skip")
        self._context = ReadContext.of(dataset)
        began = time.monotonic()
        self._first = self._read(_FIRST_IMAGES)
        self._reading_seconds = (time.monotonic() - began) / len(self._first)
        backbone = _student_backbone(request, len(classes))
        self._keys = recipes.merged(feature_keys(request, self._first, backbone), recipes.head())
        config = request.config(self._keys, is_head=True)
        with clock.paused():
            if not zero_shot.is_downloaded():
                size = f"{zero_shot.DOWNLOAD_MEGABYTES} MB"
                log.info(f"Downloading {pretrained.IMAGE_TEXT_MODEL}, which is {size}.")
            for name in filter(hub.is_hub_name, (pretrained.IMAGE_TEXT_MODEL, backbone.name)):
                hub.Repository(name).download()
        origin = pretrained.fetch(str(config.model.pretrained)).origin
        self._student = backbone_for(config, origin, self._first)
        self._teacher = ZeroShot(self._classes, dataset)

    def plan(self) -> Trial:
        """Times both models on a few of the images, and returns a trial that fits in the time."""
        began = time.monotonic()
        self._student.keras()
        finishing_seconds = _SETUPS_TO_FINISH * (time.monotonic() - began)
        if self._request.max_megabytes:
            finishing_seconds *= 3
        student, teacher = map(self._seconds_per_image, self._encoders())
        image_count = len(self._images.paths)
        seconds = _PLANNED_SHARE * (self._clock.left_to_plan() - finishing_seconds)
        pooling = student + self._reading_seconds
        count = max(
            seconds / (teacher + _POOL_PER_SAMPLED * pooling),
            (seconds - image_count * pooling) / teacher,
        )
        fewest = min(_FEWEST_PER_CLASS * len(self._classes), image_count)
        if count < fewest:
            log.warning(
                f"{argument('minutes', self._request.minutes)} is too short on this machine. The "
                f"smallest useful sample, of {fewest:,} images, is labelled anyway."
            )
        count = max(min(int(count), _MAX_SAMPLE, image_count), fewest)
        name = str(self._student.config.model.pretrained)
        return Trial("1-head", Candidate("head", name, 0, count), f"a head on {name}", self._keys)

    def label(self, trial: Trial, progress: JobProgress) -> LabelTable:
        """Labels the images nearest to the k-means centres of a random pool of the images."""
        count = trial.candidate.examples
        student, teacher = self._encoders()
        progress.show_activity("Choosing a well-spread sample")
        pool = self._read(_POOL_PER_SAMPLED * count)
        if count < len(pool):
            features = unit(pooled(student.encode(pool, "unlabelled")))
            clusters = spreading.cluster(features, count, self._request.base.seed)
            pool = pool.subset(clusters.lowest_of_each(clusters.distances))
        log.info(
            f"[{self._clock.spent():,.0f} s] Labelling {len(pool):,} of the "
            f"{len(self._images.paths):,} images from the names of the classes."
        )
        progress.show_activity("Labelling the sample")
        chunks = []
        for start in range(0, len(pool), _CHUNK):
            chunk = pool.subset(np.arange(start, min(start + _CHUNK, len(pool))))
            chunks.append(self._teacher.logits(chunk, teacher.precision))
            progress.show_detail(f"{start + len(chunk):,} of {len(pool):,} images")
        answers = without_prompt_bias(np.concatenate(chunks)).argmax(1)
        self._check_classes(answers)
        paths = (path_in_table(path, self._images.root) for path in pool.names)
        rows = zip(paths, (Row(self._classes[answer], BY_MODEL) for answer in answers), strict=True)
        return LabelTable([], dict(sorted(rows)))

    def _check_classes(self, answers: np.ndarray) -> None:
        counts = dict(
            zip(self._classes, np.bincount(answers, minlength=len(self._classes)), strict=True)
        )
        log.info(f"The labels are: {listing((f'{n:,} {name}' for name, n in counts.items()), 20)}.")
        absent = [name for name, count in counts.items() if not count]
        if len(absent) == len(counts) - 1:
            raise UserError(
                f"{argument('classes')}: every image looks most like "
                f"{self._classes[answers[0]]!r}, so there is nothing to learn. Use plainer or more "
                "specific names, or label some images with `classifier label`."
            )
        if absent:
            log.warning(
                f"no image looks like {listing(map(repr, absent))}, so the model will never give "
                "that answer. Try a plainer or more specific name."
            )

    def _encoders(self) -> tuple[Encoder, Encoder]:
        """Returns the student's and the teacher's encoder, at the precisions that prove safe."""
        total = len(self._images.paths)
        student, teacher = (
            Encoder(network, rounding.checked_precision(network, self._first, total))
            for network in (self._student, self._teacher.network)
        )
        return student, teacher

    def _seconds_per_image(self, encoder: Encoder) -> float:
        sample = self._first.subset(np.arange(len(self._first)) < _TIMED_IMAGES)
        began = time.monotonic()
        pixels = views.resized_pixels(sample, encoder.network.preprocessing)
        decoding_seconds = time.monotonic() - began
        encoder.encode_pixels(pixels[:1])  # The first call loads the graph.
        began = time.monotonic()
        encoder.encode_pixels(pixels)
        return (time.monotonic() - began + decoding_seconds) / len(sample)

    def _read(self, count: int) -> Examples:
        """Returns the readable ones among the first images, which are a random sample."""
        examples = catalog.index(self._images.paths[:count], self._context)
        self._context = dataclasses.replace(self._context, known=examples.facts)
        if not examples.facts["channels"].any():
            raise UserError(f"{examples.origin}: none of {len(examples)} images can be read.")
        return examples.subset(examples.facts["channels"] > 0)


def _student_backbone(request: Request, outputs: int) -> Backbone:
    """Returns the user's backbone, or else the best one that is within the limit on size."""
    if name := request.base.model.pretrained:
        return Backbone(name)
    options = (candidates.DINOV2_SMALL, candidates.MOBILENET_LARGE, candidates.MOBILENET_SMALL)
    for backbone in options:
        if backbone.export_megabytes(outputs) <= (request.max_megabytes or np.inf):
            return backbone
    raise UserError(
        f"{argument('max_megabytes')}: the smallest pretrained model needs "
        f"{options[-1].export_megabytes(outputs):.1f} MB. Raise the limit."
    )


def closing_lines(request: Request, classes: Sequence[str]) -> list[str]:
    """Says that the accuracy is unknown, and gives the commands that measure it."""
    data = shlex.quote(str(request.base.train_dataset.data_dir))
    run = shlex.quote(request.model_dir)
    return [
        f"The accuracy of this model is UNKNOWN. It has learnt from labels that "
        f"{pretrained.IMAGE_TEXT_MODEL} guessed from the class names, and no person has checked "
        f"them. They are in {request.model_dir}/{TABLE}.",
        "To measure the accuracy, label about 100 images in the Measure view of the first command, "
        "and then run the second:",
        f"  classifier label {data} --classes {shlex.quote(format_classes(classes))}",
        f"  classifier evaluate {run} --data_dir labels.csv",
    ]
