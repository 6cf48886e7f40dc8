"""The data of a saved run, read again from where it was."""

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
from classifier.data.labels import spelt_as
from classifier.data.rules import exclude_file
from classifier.data.sources import evidence
from classifier.data.sources.context import BadImages, ReadContext
from classifier.data.sources.layouts.layout import OTHER_SPLIT
from classifier.data.sources.locating import Location, locate
from classifier.data.sources.tables.table import NoSuchColumn
from classifier.data.stored import Stored
from classifier.errors import UserError, argument, listing
from classifier.loading import load
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)

# These keys of a dataset belong to the model or to training. The place is an argument of its own.
_NOT_FOR_READING = (*PREPROCESSING_KEYS, *PIXEL_KEYS, *TRAINING_KEYS, "data_dir", "image_dir")


def scored_data(run: RunDirectory, spec: RunSpec) -> tuple[str, Examples]:
    """Its validation data, or else its test data."""
    split = next((name for name in ("validation", "test") if name in spec.data), None)
    if split is None:
        raise UserError(
            f"{run.shown}: has no validation or test data. Name some with {argument('data_dir')}."
        )
    try:
        return split, own_data(run, spec, split)
    except UserError as error:
        if spec.config.train_dataset.builder == "python":
            raise
        raise UserError(
            f"{str(error).removesuffix(' Name the folder that holds the data.')}\nIf the data has "
            f"moved, give `evaluate` its place with {argument('data_dir')}, and that of a table's "
            f"images with {argument('image_dir')}."
        ) from None


def own_data(run: RunDirectory, spec: RunSpec, split: str, given: Any = None) -> Examples:
    examples = _read_split(run, spec, split, given)
    if manifest.fingerprint(examples) != spec.data[split]:
        change = manifest.describe_change(run.manifest(split), examples)
        log.warning(f"the {split} data has changed since training: {change}.")
    return examples


def _read_split(run: RunDirectory, spec: RunSpec, split: str, given: Any = None) -> Examples:
    config, context = (
        spec.config,
        _reading(run, spec, spec.config.train_dataset, Stored.of(run, spec), given),
    )
    train, section = config.train_dataset, getattr(config, f"{split}_dataset")
    if split != "train" and section.is_stated:  # the training data need not be there any more
        examples = recovery.as_recorded(
            lambda: {split: environments.read(locate(section, split, context), split, context)},
            config.datasets,
            context,
            only=split,
        )[split]
    else:
        labelled = config.datasets._replace(unlabelled=EvalDataset())
        if split not in (
            found := splits.load_splits(labelled, context.known, context.stored, given)
        ):
            raise UserError(f"{train.data_dir or 'data'}: has lost its {split} data.")
        examples = found[split]
    return _without_new_classes(examples, spec).labelled_as(spec.class_names)


def _without_new_classes(examples: Examples, spec: RunSpec) -> Examples:
    """Leaves out the classes or tags that were added to a run's data after it was trained."""
    known, kind = set(spec.class_names), examples.kind
    kept = [name if spelt_as(name, known) in known else None for name in examples.class_names]
    if None not in kept or not any(kept):
        return examples
    new = [name for name, same in zip(examples.class_names, kept, strict=True) if same is None]
    log.warning(f"this run has not learnt {listing(new)}, so those {kind.plural} are left out.")
    names, labels, is_kept = kind.relabelled(examples.labels, kept)
    if not is_kept.any():
        raise UserError(f"{examples.origin}: has no image of this run's {kind.plural} left.")
    return dataclasses.replace(examples, class_names=tuple(names), labels=labels).subset(is_kept)


def reading_keys(overrides: Iterable[str], spec: RunSpec) -> dict[str, Any]:
    """Parses `evaluate`'s overrides, which may only say how data is read. Any dataset may be named.

    The data that they describe is the only data there is, so the section makes no difference.
    """
    layer = reading.override_layer(overrides)
    stated = [key for key in keys_in(layer.values) if len(key) == 2 or key[0] not in DATASETS]
    for key in stated:
        if key[0] not in DATASETS or key[1] in _NOT_FOR_READING:
            raise UserError(
                f"{'.'.join(key[:2])}: is not for `evaluate`, which takes only the keys of "
                "train_dataset that say how the data is read. Remove it."
            )
    config = load(None, Layer({"task": spec.config.task}), layer)
    return {name: getattr(getattr(config, section), name) for section, name in stated}


def named_data(
    run: RunDirectory | None,
    spec: RunSpec,
    path: str | None,
    image_dir: str | None,
    given: Any = None,
    keys: Mapping[str, Any] | None = None,
) -> tuple[str, Examples]:
    """Returns all the data at `path`, or in `given`. Of the run's own data, it returns one split.

    `keys` are `reading_keys`. Without a `run`, no data is known to be the model's own.
    """
    examples = _other_data(run, spec, path, image_dir, given, keys or {})
    there, home = moved(spec, path, image_dir), spec.config.train_dataset
    is_elsewhere = path != home.data_dir or image_dir not in (None, home.image_dir)
    may_be_own = home.builder == "python" if given is not None else is_elsewhere
    if run and may_be_own and not keys and _has_all_training_images(run, examples):
        with contextlib.suppress(UserError):
            split = next((name for name in ("validation", "test") if name in spec.data), "train")
            if trained_on(run, _read_split(run, there, split, given)).mean() < 0.5:
                log.info(
                    f"{path or 'data'} is this run's own data, so only its {split} split is scored."
                )
                return split, own_data(run, there, split, given)
    return "test", examples


def moved(spec: RunSpec, data_dir: str | None, image_dir: str | None) -> RunSpec:
    """With the training data, or the images of its tables, at another place."""
    config, changes = spec.config, {}
    for name in ("train_dataset", "validation_dataset", "test_dataset"):
        section = getattr(config, name)
        if data_dir and section.data_dir == config.train_dataset.data_dir:
            section = section.replace(data_dir=data_dir, image_dir=image_dir)
        if image_dir and (section.image_dir or name == "train_dataset"):
            section = section.replace(image_dir=image_dir)
        changes[name] = section
    return dataclasses.replace(spec, config=config.replace(**changes))


def trained_on(run: RunDirectory, examples: Examples) -> np.ndarray:
    return np.isin(
        examples.facts["digest"], manifest.known_facts([run.manifest("train")])["digest"]
    )


def _has_all_training_images(run: RunDirectory, examples: Examples) -> bool:
    trained = manifest.known_facts([run.manifest("train")])["digest"]
    return bool(len(trained)) and bool(np.isin(trained, examples.facts["digest"]).all())


def _other_data(
    run: RunDirectory | None,
    spec: RunSpec,
    path: str | None,
    image_dir: str | None,
    given: Any,
    keys: Mapping[str, Any],
) -> Examples:
    """It is read with the training data's columns, keys and patterns, or else as it is found."""
    train = spec.config.train_dataset
    for key, file in {"exclude": exclude_file(train), "corrections": train.corrections}.items():
        if file and not files_at(file).exists(file):
            train = train.replace(**{key: None}, new_labels=None)
    not_its = (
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
    train = train.replace(
        builder="auto", data_dir=None, **{key: train.default(key) for key in not_its}
    )
    builder: Builder = "auto" if given is None else "python"
    source_keys = {key: value for key, value in keys.items() if key in Source.fields()}
    section = EvalDataset(builder=builder, data_dir=path, image_dir=image_dir).replace(
        **source_keys
    )
    train = train.replace(**{key: keys[key] for key in keys.keys() - source_keys})
    own = ("label_column", "path_column", "split_column", "label_pattern")
    try:
        context = _reading(run, spec, train, None, given)
        place = locate(section, "validation", context)
    except UserError as error:
        context = _reading(run, spec, train.replace(**dict.fromkeys(own)), None, given)
        # Another column of the same table would be other labels.
        if not any(map(train.states, own)) or (
            isinstance(error, NoSuchColumn) and error.kind == "label"
        ):
            raise
        place = locate(section, "validation", context)
    place = (
        _with_environments(place, spec, context)
        if spec.config.train_dataset.environments
        else place
    )
    evidence.weigh_images(place, context)
    try:
        examples = environments.read(place, "test", context)
    except BadImages as bad:
        raise BadImages(bad.problems, can_skip=False) from None
    if place.source.data_dir == spec.config.train_dataset.data_dir:
        examples = _without_new_classes(examples, spec)
    examples = examples.labelled_as(spec.class_names)
    context.account.close()
    for line in context.account.lines():
        log.info(line)
    context.account.reasons = {
        p: why for p, why in context.account.reasons.items() if why != OTHER_SPLIT
    }
    for warning in context.account.warnings():
        log.warning(warning)
    for doubt in (
        findings.of_bit_depth([examples], train.bit_depth) if examples.facts["bits"].any() else ()
    ):
        log.warning(doubt)
    return examples


def _with_environments(place: Location, spec: RunSpec, context: ReadContext) -> Location:
    """If it is laid out as the run's own data is, with a level or a column for them."""
    column = spec.config.train_dataset.environment_column
    if place.source.builder not in ("folder", "csv") or (
        place.source.builder == "csv" and not column
    ):
        return place
    source = place.source.replace(environments="auto", environment_column=column)
    if place.source.builder == "folder":
        source = source.replace(environment_column=None)
    with contextlib.suppress(UserError):
        divided = locate(source, "validation", context)
        if set(environments.found_names(divided, "", context)).isdisjoint(
            spec.class_names * (not source.environment_column)
        ):
            return divided
    return place


def _reading(
    run: RunDirectory | None, spec: RunSpec, train: TrainDataset, stored: Stored | None, given: Any
) -> ReadContext:
    known = manifest.known_facts(run.manifests() if run else [])
    more = {"class_names": spec.class_names, "labels": spec.config.datasets.labels}
    return ReadContext.of(train, known, stored=stored, given=given, **more)
