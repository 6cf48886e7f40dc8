"""Reads a saved run's data again, or reads other data in the way that the run read its own."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from classifier.config.dataset import (
    PIXEL_KEYS,
    PREPROCESSING_KEYS,
    Builder,
    EvalDataset,
    Source,
    TrainDataset,
)
from classifier.config.files import reading
from classifier.config.files.layers import Layer, keys_in
from classifier.config.suggesting import DATASETS, TRAINING_KEYS
from classifier.data import environments, findings, manifest, recovery, splits
from classifier.data.examples import Examples
from classifier.data.labels import KINDS, match_case_insensitively
from classifier.data.rules import exclude_file
from classifier.data.sources import evidence
from classifier.data.sources.context import BadImages, ReadContext
from classifier.data.sources.layouts.finding import NoLabels, answers_are_not_labels
from classifier.data.sources.layouts.layout import OTHER_SPLIT
from classifier.data.sources.locating import NAME_THE_FOLDER, Location, locate
from classifier.data.sources.tables import outputs
from classifier.data.sources.tables.table import NoSuchColumn
from classifier.data.stored import Stored
from classifier.errors import UserError, argument, listing
from classifier.loading import load
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)

# `evaluate` refuses these dataset keys. They belong to the model or to training, or they give the
# data's location, which has its own argument.
_NOT_FOR_READING = (*PREPROCESSING_KEYS, *PIXEL_KEYS, *TRAINING_KEYS, "data_dir", "image_dir")
# These keys describe only the training data, so other data is read with their defaults.
_TRAINING_DATA_KEYS = (
    "filenames",
    "image_dir",
    "name",
    "download",
    "environment_column",
    "num_examples",
    "layout",
    "group_column",
    "group_pattern",
)
# Other data is tried with the training data's values of these keys first, and then without them.
_COLUMN_KEYS = ("label_column", "path_column", "split_column", "label_pattern")


def read_held_out_split(run: RunDirectory, spec: RunSpec) -> tuple[str, Examples]:
    """Returns the name and examples of the run's validation split, or else of its test split."""
    split = next((name for name in ("validation", "test") if name in spec.data), None)
    if split is None:
        raise UserError(
            f"{run.shown}: has no validation or test data. To score it on labelled images, give "
            f"them to `evaluate` with {argument('data_dir')}."
        )
    try:
        return split, read_run_split(run, spec, split)
    except UserError as error:
        if spec.config.train_dataset.builder == "python":
            raise
        raise UserError(
            f"{str(error).removesuffix(NAME_THE_FOLDER)}\nIf the data has "
            f"moved, give `evaluate` its location with {argument('data_dir')}, and the location "
            f"of a table's images with {argument('image_dir')}."
        ) from None


def read_run_split(run: RunDirectory, spec: RunSpec, split: str, given: Any = None) -> Examples:
    """Reads one of the run's splits, and warns if the split has changed since training."""
    examples = read_split(run, spec, split, given)
    if manifest.fingerprint(examples) != spec.data[split]:
        change = manifest.describe_change(run.manifest(split), examples)
        log.warning(f"the {split} data has changed since training: {change}.")
    return examples


def read_split(run: RunDirectory, spec: RunSpec, split: str, given: Any = None) -> Examples:
    """Reads one of the run's splits as it is now."""
    config = spec.config
    train = config.train_dataset
    context = _read_context(run, spec, train, Stored.of(run, spec), given)
    section = getattr(config, f"{split}_dataset")
    if split != "train" and section.is_stated:
        # A split with its own section is read alone, because the training data may be gone.
        examples = recovery.as_recorded(
            lambda: {split: environments.read(locate(section, split, context), split, context)},
            config.datasets,
            context,
            only=split,
        )[split]
    else:
        labelled = config.datasets._replace(unlabelled=EvalDataset())
        loaded = splits.load_splits(labelled, context.known, context.stored, given)
        if split not in loaded:
            raise UserError(
                f"{train.data_dir or 'data'}: has lost its {split} data since training. Restore "
                "that split."
            )
        examples = loaded[split]
    return _without_new_classes(examples, spec).labelled_as(spec.class_names)


def _without_new_classes(examples: Examples, spec: RunSpec) -> Examples:
    """Leaves out the classes or tags that were added to a run's data after it was trained."""
    known = set(spec.class_names)
    kind = examples.kind
    kept = [
        name if match_case_insensitively(name, known) in known else None
        for name in examples.class_names
    ]
    if None not in kept or not any(kept):
        return examples
    new = [name for name, same in zip(examples.class_names, kept, strict=True) if same is None]
    log.warning(f"this run has not learnt {listing(new)}, so those {kind.plural} are left out.")
    names, labels, is_kept = kind.relabelled(examples.labels, kept)
    if not is_kept.any():
        raise UserError(f"{examples.origin}: has no image of this run's {kind.plural} left.")
    return dataclasses.replace(examples, class_names=tuple(names), labels=labels).subset(is_kept)


def reading_keys(overrides: Iterable[str], spec: RunSpec, command: str) -> dict[str, Any]:
    """Parses a command's overrides, which may only set keys that say how data is read.

    A key may be in any dataset section, because the command reads only one dataset.
    """
    layer = reading.override_layer(overrides)
    stated = [key for key in keys_in(layer.values) if len(key) == 2 or key[0] not in DATASETS]
    for key in stated:
        if key[0] not in DATASETS or key[1] in _NOT_FOR_READING:
            raise UserError(
                f"{'.'.join(key[:2])}: is not for `{command}`, which takes only the keys of "
                "train_dataset that say how the data is read. Remove it."
            )
    config = load(None, Layer({"task": spec.config.task}), layer)
    return {name: getattr(getattr(config, section), name) for section, name in stated}


def read_data_to_score(
    run: RunDirectory | None,
    spec: RunSpec,
    path: str | None,
    image_dir: str | None,
    given: Any = None,
    keys: Mapping[str, Any] | None = None,
) -> tuple[str, Examples]:
    """Returns a split's name and the examples to score, from `path` or from `given`.

    All the data is returned, as "test". But if it is the run's own data, only one split is
    returned: the validation or test split, where the run has one. `keys` come from `reading_keys`.
    Without a `run`, no data is recognised as the model's own.
    """
    examples = read_other_data(run, spec, path, image_dir, given, keys or {})
    moved_spec = moved(spec, path, image_dir)
    train = spec.config.train_dataset
    has_own_source = path != train.data_dir or image_dir not in (None, train.image_dir)
    may_be_own = train.builder == "python" if given is not None else has_own_source
    is_own = bool(run and not keys and _has_all_training_images(run, examples))
    if run and is_own and spec.is_cross_validated and trained_on(run, examples).all():
        return "validation", examples
    if run and is_own and may_be_own:
        with contextlib.suppress(UserError):
            split = next((name for name in ("validation", "test") if name in spec.data), "train")
            is_trained_on = trained_on(run, read_split(run, moved_spec, split, given))
            if spec.is_cross_validated or is_trained_on.mean() < 0.5:
                log.info(
                    f"{path or 'data'} is this run's own data, so only its {split} split is scored."
                )
                return split, read_run_split(run, moved_spec, split, given)
    return "test", examples


def moved(spec: RunSpec, data_dir: str | None, image_dir: str | None) -> RunSpec:
    """Returns the spec with a new location for the training data, or for its tables' images."""
    config = spec.config
    changes = {}
    for name in ("train_dataset", "validation_dataset", "test_dataset"):
        section = getattr(config, name)
        if data_dir and section.data_dir == config.train_dataset.data_dir:
            section = section.replace(data_dir=data_dir, image_dir=image_dir)
        if image_dir and (section.image_dir or name == "train_dataset"):
            section = section.replace(image_dir=image_dir)
        changes[name] = section
    return dataclasses.replace(spec, config=config.replace(**changes))


def trained_on(run: RunDirectory, examples: Examples) -> np.ndarray:
    """Returns a mask of the examples whose image is in the run's training data."""
    return np.isin(
        examples.facts["digest"], manifest.known_facts([run.manifest("train")])["digest"]
    )


def _has_all_training_images(run: RunDirectory, examples: Examples) -> bool:
    # A cross-validated run's validation split is those of its training images that can be scored.
    split = "validation" if run.spec().is_cross_validated else "train"
    trained = manifest.known_facts([run.manifest(split)])["digest"]
    return bool(len(trained)) and bool(np.isin(trained, examples.facts["digest"]).all())


def read_other_data(
    run: RunDirectory | None,
    spec: RunSpec,
    path: str | None,
    image_dir: str | None,
    given: Any,
    keys: Mapping[str, Any],
) -> Examples:
    """Reads data with the training data's columns, keys and patterns, or else detects them.

    Raises `NoLabels` if nothing in the data labels the images as any of the model's classes.
    """
    names_labels = bool(keys.keys() & {"label_column", "label_pattern"})
    if path and not names_labels and outputs.is_predictions(outputs.header_at(path)):
        raise answers_are_not_labels(path)
    train, section = _sections_for_other_data(spec, path, image_dir, given, keys)
    try:
        context = _read_context(run, spec, train, None, given)
        location = locate(section, "validation", context)
    except UserError as error:
        without_columns = train.replace(**dict.fromkeys(_COLUMN_KEYS))
        context = _read_context(run, spec, without_columns, None, given)
        # A missing label column is not guessed, because another column would hold other labels.
        lacks_label_column = isinstance(error, NoSuchColumn) and error.kind == "label"
        if lacks_label_column or not any(map(train.states, _COLUMN_KEYS)):
            raise
        location = locate(section, "validation", context)
    if spec.config.train_dataset.environments:
        location = _with_environments(location, spec, context)
    evidence.check_evaluation_images(location, context)
    try:
        examples = environments.read(location, "test", context)
    except BadImages as bad:
        raise BadImages(bad.problems, can_skip=False) from None
    if location.source.data_dir == spec.config.train_dataset.data_dir:
        examples = _without_new_classes(examples, spec)
    examples = splits.labelled_by_people(examples, "evaluation", context.account)
    try:
        examples = examples.labelled_as(spec.class_names)
    except UserError as error:
        known = {name.casefold() for name in spec.class_names}
        is_unknown = known.isdisjoint(name.casefold() for name in examples.class_names)
        if is_unknown and location.source.builder == "folder":  # such as the folders 2023 and 2024
            raise NoLabels(str(error)) from None
        raise
    context.account.close()
    for line in context.account.lines():
        log.info(line)
    context.account.reasons = {
        image: reason for image, reason in context.account.reasons.items() if reason != OTHER_SPLIT
    }
    for warning in context.account.warnings():
        log.warning(warning)
    if examples.facts["bits"].any():
        for warning in findings.of_bit_depth([examples], train.bit_depth):
            log.warning(warning)
    return examples


def read_unlabelled_data(
    run: RunDirectory | None,
    spec: RunSpec,
    path: str | None,
    image_dir: str | None,
    given: Any,
    keys: Mapping[str, Any],
) -> Examples:
    """Reads all the readable images of data that has no labels. Their labels are blank."""
    train, section = _sections_for_other_data(spec, path, image_dir, given, keys)
    columns = {key: None for key in _COLUMN_KEYS if key not in keys}
    train = train.replace(on_bad_image="skip", **columns)
    context = dataclasses.replace(_read_context(run, spec, train, None, given), is_unlabelled=True)
    examples = locate(section, "unlabelled", context).read(context)
    labels = KINDS[spec.config.datasets.labels].blank(len(examples), spec.class_names)
    return dataclasses.replace(examples, class_names=tuple(spec.class_names), labels=labels)


def _sections_for_other_data(
    spec: RunSpec, path: str | None, image_dir: str | None, given: Any, keys: Mapping[str, Any]
) -> tuple[TrainDataset, EvalDataset]:
    """Returns the run's keys that still apply, and the section that names the other data."""
    train = spec.config.train_dataset
    for key, file in {"exclude": exclude_file(train), "corrections": train.corrections}.items():
        if file and not files_at(file).exists(file):
            train = train.replace(**{key: None}, new_labels=None)
    defaults = {key: train.default(key) for key in _TRAINING_DATA_KEYS}
    train = train.replace(builder="auto", data_dir=None, **defaults)
    builder: Builder = "auto" if given is None else "python"
    source_keys = {key: value for key, value in keys.items() if key in Source.fields()}
    section = EvalDataset(builder=builder, data_dir=path, image_dir=image_dir).replace(
        **source_keys
    )
    train = train.replace(**{key: keys[key] for key in keys.keys() - source_keys})
    return train, section


def _with_environments(location: Location, spec: RunSpec, context: ReadContext) -> Location:
    """Divides the data into environments, if it has their folders or the run's column."""
    column = spec.config.train_dataset.environment_column
    if location.source.builder not in ("folder", "csv") or (
        location.source.builder == "csv" and not column
    ):
        return location
    source = location.source.replace(environments="auto", environment_column=column)
    if location.source.builder == "folder":
        source = source.replace(environment_column=None)
    with contextlib.suppress(UserError):
        divided = locate(source, "validation", context)
        names = set(environments.found_names(divided, "", context))
        # Folders that are named after classes are not environments.
        if source.environment_column or names.isdisjoint(spec.class_names):
            return divided
    return location


def _read_context(
    run: RunDirectory | None, spec: RunSpec, train: TrainDataset, stored: Stored | None, given: Any
) -> ReadContext:
    known = manifest.known_facts(run.manifests() if run else [])
    fields = {"class_names": spec.class_names, "labels": spec.config.datasets.labels}
    return ReadContext.of(train, known, stored=stored, given=given, **fields)
