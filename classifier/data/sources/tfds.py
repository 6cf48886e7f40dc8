"""Reads labelled images from the prepared shards of `tensorflow-datasets`."""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from classifier.config.dataset import Source
from classifier.data.account import Hint, WrongLabelKind
from classifier.data.examples import Examples
from classifier.data.sources import records
from classifier.data.sources.arrays import Unlabelled
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.tree import sub_folders
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at
from classifier.runtime.startup import tf

INFO = "dataset_info.json"


def default_folder() -> str:
    return os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")


def splits(source: Source, context: ReadContext) -> list[str]:
    return [str(name) for name in _info(_folder(source)).splits]


def read(source: Source, split: str | None, context: ReadContext) -> Examples:
    import tensorflow_datasets as tfds

    folder = _folder(source)
    info = _info(folder)
    origin = f"{info.full_name} {split}"
    image_keys = _keys(info, lambda feature: isinstance(feature, tfds.features.Image))
    image_key = _choose_key(info, image_keys, source.image_key, "image")
    label_key = _label_key(info, source, context)
    if info.file_format and info.file_format.value != "tfrecord":
        raise UserError(f"{origin}: is stored as {info.file_format.value}. Prepare it as tfrecord.")
    try:
        instructions = info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise UserError(
            f"{origin}: no such split. Use {listing(info.splits)}, or a slice like train[:90%]."
        ) from None
    slices = [
        (
            f"{folder}/{os.path.basename(i.filename)}",
            slice(i.skip, i.skip + i.take if i.take >= 0 else None),
        )
        for i in instructions
    ]
    if not slices:
        raise UserError(f"{origin}: is empty. Take a larger slice.")
    feature = info.features[label_key]
    if not isinstance(feature, tfds.features.ClassLabel):
        names = _label_names(feature)
        is_dict = isinstance(feature, tfds.features.FeaturesDict)
        keys = [f"{label_key}/{name}" for name in names or ()] if is_dict else [label_key]
        return records.with_lists(origin, slices, image_key, keys, names, context)
    examples = records.from_shards(origin, slices, (image_key, label_key), context)
    if examples.labels.min() < 0:
        raise Unlabelled(f"{origin}: has examples without labels. Use another split.")
    return dataclasses.replace(examples, class_names=tuple(info.features[label_key].names))


def _info(folder: str) -> Any:
    """Reads the `DatasetInfo` from its files, since a look-up by name contacts the TFDS bucket."""
    import tensorflow_datasets as tfds

    files = files_at(folder)
    descriptions = [name for name in files.names(folder) if name.endswith((".json", ".txt"))]
    with files.read_by_tensorflow(f"{folder}/{INFO}", descriptions) as readable:
        return tfds.builder_from_directory(os.path.dirname(readable)).info


def _folder(source: Source) -> str:
    """Returns the data set's prepared folder, after downloading the data if that is allowed."""
    import tensorflow_datasets as tfds

    folder = _prepared(source)
    if folder is None and source.download and source.name:
        try:
            builder = tfds.builder(source.name, data_dir=source.folder)
            builder.download_and_prepare(file_format="tfrecord")
        except Exception as error:  # Each data set's builder raises its own kinds of error.
            reason = str(error).strip().partition("\n")[0][:300]
            raise UserError(f"{source.name}: cannot be downloaded: {reason}") from None
        folder = str(builder.data_dir)
    if folder is None:
        fix = "Set download: true, or data_dir." if source.name else "Set name."
        raise UserError(f"{source.folder}: holds no prepared {source.name or 'data set'}. {fix}")
    return folder


def _prepared(source: Source) -> str | None:
    """Returns the newest prepared folder of `name`, `name/config` or `name:version`, or None."""
    name, _, version = (source.name or "").partition(":")
    folder = f"{source.folder}/{name}".rstrip("/")
    while not files_at(folder).exists(f"{folder}/{INFO}"):
        inner = [
            child
            for child in sub_folders(folder)
            if "incomplete" not in child and child != "downloads"
        ]
        pattern = re.escape(version or "*.*.*").replace(r"\*", r"\d+")
        if versions := [child for child in inner if re.fullmatch(pattern, child)]:
            inner = [max(versions, key=lambda text: [int(number) for number in text.split(".")])]
        elif not inner or all(re.fullmatch(r"[\d.]+", child) for child in inner):
            return None
        if len(inner) > 1:
            raise UserError(f"{folder}: holds {listing(inner)}. Add one to `name`.")
        folder = f"{folder}/{inner[0]}"
    return folder


def _label_key(info: Any, source: Source, context: ReadContext) -> str:
    """Returns the key of the label feature.

    Multi-class tasks need a `ClassLabel`. Other tasks prefer a list, a tensor or a dict of scalars.
    """
    import tensorflow_datasets as tfds

    kinds = tfds.features
    classes = _keys(info, lambda feature: isinstance(feature, kinds.ClassLabel))
    lists = _keys(info, lambda feature: _label_names(feature) is not None)
    if context.labels != "classes":
        others = [key for key in lists if key not in classes]
        is_named = source.label_key or "label" in lists
        return _choose_key(info, lists if is_named else others or lists, source.label_key, "label")
    try:
        return _choose_key(info, classes, source.label_key, "label")
    except UserError as error:
        named = [key for key in lists if key == source.label_key] or lists
        if (classes and not source.label_key) or len(named) != 1:
            raise
        dtypes = tf.nest.flatten(info.features[named[0]].np_dtype)
        is_numbers = all(np.issubdtype(dtype, np.floating) for dtype in dtypes)
        hint = Hint("numbers" if is_numbers else "tags", f"{named[0]} is no single class")
        raise WrongLabelKind(str(error), hint) from None


def _label_names(feature: Any) -> list[str] | None:
    """Returns a feature's class or member names: [] if it has none, None if it is no label."""
    import tensorflow_datasets as tfds

    kinds = tfds.features
    if isinstance(feature, kinds.FeaturesDict):
        is_flat = all(isinstance(f, kinds.Tensor) and f.shape == () for f in feature.values())
        if is_flat and all(_label_names(member) == [] for member in feature.values()):
            return sorted(feature)
        return None
    inner = feature.feature if isinstance(feature, kinds.Sequence) else feature
    if isinstance(inner, kinds.ClassLabel):
        return list(inner.names)
    is_text = inner is feature and isinstance(inner, kinds.Text)
    if isinstance(inner, kinds.Tensor) and len(feature.shape) < 2 and not is_text:
        return []
    return None


def _keys(info: Any, fits: Callable[[Any], bool]) -> list[str]:
    return [key for key, feature in info.features.items() if fits(feature)]


def _choose_key(info: Any, keys: list[str], stated: str | None, default_key: str) -> str:
    """Chooses among `keys`: the stated key, or else a supervised, conventional or only key."""
    if stated:
        candidates = [stated]
    else:
        candidates = [*(info.supervised_keys or ()), default_key, f"{default_key}s"]
        if len(keys) == 1:
            candidates += keys
    if key := next((key for key in candidates if key in keys), None):
        return key
    fix = (
        f"Set {default_key}_key to one of {listing(keys)}."
        if keys
        else "Choose a classification set."
    )
    raise UserError(f"{info.full_name}: has no single {default_key} feature to use. {fix}")
