"""The data of a saved run, read again from where it was."""

import dataclasses
import logging
import os

from classifier.config.dataset import EvalDataset, TrainDataset
from classifier.data import environments, folder, manifest, splits, table
from classifier.data.examples import Examples
from classifier.data.locating import Location, locate, recognise
from classifier.data.reading import BadImages, Reading
from classifier.errors import UserError
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.runtime.files import absolute

log = logging.getLogger(__name__)


def scored_data(run: RunDirectory, record: Record) -> tuple[str, Examples]:
    """Its validation data, or else its test data."""
    split = next((name for name in ("validation", "test") if name in record.data), None)
    if split is None:
        raise UserError(f"{run.shown}: has no validation or test data. Name some with --data_dir.")
    return split, own_data(run, record, split)


def own_data(run: RunDirectory, record: Record, split: str) -> Examples:
    config, reading = record.config, _reading(run, record)
    train, section = config.train_dataset, getattr(config, f"{split}_dataset")
    if split != "train" and section.is_stated:  # the training data need not be there any more
        examples = environments.read(locate(section, split, train), split, reading)
    else:
        sections = (train, config.validation_dataset, config.test_dataset)
        if split not in (found := splits.load_splits(*sections, reading.known)):
            raise UserError(f"{train.data_dir}: has lost its {split} data. Use --data_dir.")
        examples = found[split]
    examples = examples.labelled_as(record.class_names)
    if manifest.fingerprint(examples) != record.data[split]:
        change = manifest.describe_change(run.manifest(split), examples)
        log.warning(f"the {split} data has changed since training: {change}.")
    return examples


def other_data(run: RunDirectory, record: Record, path: str) -> Examples:
    """If it is of the training data's kind, it is read with the same columns, keys and labels."""
    train = record.config.train_dataset
    builder = recognise(absolute(os.path.expanduser(path)))
    keys = set(train.KEYS_OF.get(builder, ())) - {
        "filenames",
        "image_dir",
        "name",
        "download",
        "environment_column",
    }
    options = {key: getattr(train, key) for key in keys}
    place = locate(EvalDataset(builder=builder, data_dir=path, **options), "validation")
    if train.environments and _has_environments(place, train, record.class_names):
        column = train.environment_column if builder == "csv" else None
        source = place.source.replace(environments="auto", environment_column=column)
        place = dataclasses.replace(place, source=source)
    try:
        return environments.read(place, "test", _reading(run, record)).labelled_as(
            record.class_names
        )
    except BadImages as bad:
        raise BadImages(bad.problems, can_skip=False) from None


def _has_environments(place: Location, train: TrainDataset, class_names: list[str]) -> bool:
    """Whether it is laid out as the run's own data is, with a level or a column for them."""
    if place.source.builder == "folder":
        names = folder.sub_folders(os.path.join(place.source.folder, place.split or ""))
        return bool(names) and not set(names) & set(class_names)
    if place.source.builder != "csv" or not train.environment_column:
        return False
    try:
        source = place.source.replace(environment_column=train.environment_column)
        return bool(table.environments(source, place.split, is_unlabelled=False))
    except UserError:
        return False


def _reading(run: RunDirectory, record: Record) -> Reading:
    known = manifest.known_facts(run.manifests())
    return Reading(record.config.train_dataset, known, record.class_names)
