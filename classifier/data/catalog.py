"""Lists the image files of data that may have few labels or none, without reading any image."""

import dataclasses
import logging
import os
import re
from collections.abc import Collection, Sequence

import numpy as np

from classifier.config.dataset import Source
from classifier.config.experiment import ExperimentConfig
from classifier.data import account, predictions
from classifier.data.examples import FACTS, Examples, digest
from classifier.data.images.formats import is_image_name
from classifier.data.labels import UNKNOWN
from classifier.data.sources import archives, items, probe
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import hints
from classifier.data.sources.layouts.finding import NoLabels
from classifier.data.sources.layouts.layout import Item, Layout, Split
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.locating import Location, locate
from classifier.data.sources.readers import READERS
from classifier.data.split_names import standard_split
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at, is_remote

log = logging.getLogger(__name__)
_UNWANTED = (account.IGNORED, account.EXCLUDED, account.MASKS, account.THUMBNAILS)
# A table cannot hold a line break, a backslash or a byte that is not UTF-8 in a path.
_UNLISTABLE = re.compile(r"[\r\n\\\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Catalog:
    """Holds every image's path, and the labels that people have given."""

    root: str  # the folder that holds the data, after any unpacking
    paths: list[str]  # in a random order, in which an added image leaves the others' order alone
    labels: dict[str, tuple[str, ...]]  # each labelled image's class or tags, by path
    held_out: dict[str, str]  # "validation" or "test", for the images of those splits
    groups: dict[str, str]  # for the images that have one
    has_tags: bool
    layout: str  # where the labels come from, in words
    # An archive or a bucket, which a table's paths cannot name. The table then needs `image_dir`.
    image_dir: str | None
    queue: predictions.Queue | None = None  # if the data is a table of `predict` or `compare`


def list_images(
    config: ExperimentConfig, classes: Collection[str] = (), ignored: str | None = None
) -> Catalog:
    """Lists the images of `train_dataset`, with all of their splits.

    If there are `classes`, only a folder or file name that is one of them counts as a label.
    `ignored` is the path of a table that should not be read, even if it lies with the images.
    """
    train = config.train_dataset
    if config.datasets.labels == "numbers":
        raise UserError("task: only classes and tags can be labelled, not numbers. Remove the key.")
    context = ReadContext.of(train, labels=config.datasets.labels, tree=Tree(ignored))
    if train.data_dir and not train.label_column:
        table = absolute(os.path.expanduser(train.data_dir))
        if queue := predictions.read_queue(table, train.image_dir, context.cache_dir):
            return _catalog_of_queue(queue, table, config, context)
    try:
        location = _locate_files(train, "train", context)
    except NoLabels:
        location = _locate_files(train, "unlabelled", context)
    layout = location.layout
    assert layout
    listed = [item for split in layout.splits.values() for item in split.items]
    hint = _hint_of(listed, config)
    if hint and hint.kind == "numbers":
        raise UserError(
            f"{layout.path}: only classes and tags can be labelled, but {hint}. If they are "
            "classes, set task: multiclass"
        )
    context = dataclasses.replace(context, labels="tags") if hint else context
    given = _given_labels(layout, location.source, classes, context)

    paths = {item.path for item in listed if not item.may_be_non_image}
    if location.source.builder == "folder":  # A table that lies near it may list other images too.
        paths = {path for path in paths if path in layout.images or files_at(path).exists(path)}
        paths.update(layout.images, context.tree.images(layout.root))
    reasons = context.account.reasons
    paths = {
        path
        for path in paths
        if reasons.get(path) not in _UNWANTED and not context.rules.is_excluded(path, layout.path)
    }
    image_dir = _image_dir_for_tables(location.source, context)
    root = archives.unpacked(image_dir, context.cache_dir) if image_dir else layout.root
    shuffled = _in_random_order(paths, root, layout.path, config.seed)
    held_out = {
        item.path: standard
        for name, split in layout.splits.items()
        if (standard := standard_split(name or "train")) in ("validation", "test")
        for item in split.items
    }
    return Catalog(
        root,
        shuffled,
        labels={path: labels for path, labels in given.items() if path in paths},
        held_out=held_out,
        groups=_groups(shuffled, listed, location.source, root),
        has_tags=context.labels == "tags",
        layout=layout.description,
        image_dir=image_dir,
    )


def _catalog_of_queue(
    queue: predictions.Queue, table: str, config: ExperimentConfig, context: ReadContext
) -> Catalog:
    """Lists the images that a model has answered. Its answers are not taken for labels."""
    paths = {path for path in queue.paths if not context.rules.is_excluded(path, queue.root)}
    shuffled = _in_random_order(paths, queue.root, table, config.seed)
    return Catalog(
        queue.root,
        shuffled,
        labels={},
        held_out={},
        groups=_groups(shuffled, [], config.train_dataset, queue.root),
        has_tags=queue.has_tags or context.labels == "tags",
        layout=table,
        image_dir=queue.image_dir,
        queue=queue,
    )


def _in_random_order(paths: set[str], root: str, origin: str, seed: int) -> list[str]:
    """Shuffles the paths by their hashes, and leaves out those that a table cannot hold."""
    if unlistable := sorted(path for path in paths if _UNLISTABLE.search(path)):
        log.warning(
            f"a table cannot hold the paths of {len(unlistable):,} of the images, which are left "
            f"out: {listing(map(ascii, unlistable), 3)}. Rename them."
        )
    paths.difference_update(unlistable)
    if not paths:
        raise UserError(f"{origin}: has no images. Name the folder that holds them.")
    return sorted(paths, key=lambda path: digest(f"{seed}:{within(path, root)}".encode()))


def index(paths: Sequence[str], context: ReadContext) -> Examples:
    """Reads and checks the files, and returns them as examples with placeholders for labels.

    An unreadable file keeps its place, and has 0 for the `channels` of its facts.
    """
    facts, decoded = probe.read_files(paths, [False] * len(paths), context)
    names = np.array(paths, object)
    labels = np.zeros(len(paths), np.int32)
    origin = context.train.data_dir or "data"
    return Examples(origin, ("0", "1"), labels, names, facts, decoded, paths=names)


def _locate_files(source: Source, standard: str, context: ReadContext) -> Location:
    location = locate(source, standard, context)
    builder = location.source.builder
    if builder not in ("folder", "csv") or not location.layout:
        raise UserError(
            f"{source.data_dir}: is {READERS[builder].title}, but a table of labels can only name "
            "image files. Give a folder, an archive or a table of such files."
        )
    return location


def _hint_of(listed: list[Item], config: ExperimentConfig) -> account.Hint | None:
    """Returns a hint if the config names no task, and the labels clearly are not classes."""
    if config.states("task"):
        return None
    scratch = account.Account()
    hints.note_items(listed, scratch)
    return scratch.hint if scratch.hint and scratch.hint.is_clear else None


def _given_labels(
    layout: Layout, source: Source, classes: Collection[str], context: ReadContext
) -> dict[str, tuple[str, ...]]:
    """Reads the labels that people gave, as training would, but without opening the images."""
    labelled = {
        name: [item for item in split.items if _has_label(item, context)]
        for name, split in layout.splits.items()
    }
    path_labels = {item.label for each in labelled.values() for item in each if not item.table}
    not_labels = _names_that_are_not_labels(path_labels, classes, context)
    spellings = {comparable(name): name for name in classes}
    given = {}
    for name, split_items in labelled.items():
        kept = [item for item in split_items if item.table or item.label not in not_labels]
        if not kept:
            continue
        part = dataclasses.replace(layout, splits={name: Split(layout.splits[name].origin, kept)})
        examples = items.read(part, source, _without_reading, name, context)
        for row in np.flatnonzero(~examples.is_model_labelled).tolist():
            names = examples.kind.names_in(examples.label_text(row), examples.class_names)
            given[examples.path(row)] = tuple(spellings.get(comparable(x), x) for x in names)
        if examples.labels.ndim > 1 and (examples.labels == UNKNOWN).any():
            raise UserError(
                f"{examples.origin}: leaves some tags unknown, which a list of each image's tags "
                "cannot express. Fill in the empty cells, or name the folder of images alone."
            )
    return given


def _groups(paths: list[str], listed: list[Item], source: Source, root: str) -> dict[str, str]:
    """Returns the groups that `group_pattern` or `group_column` gives, to unlabelled images too."""
    if not (source.group_pattern or source.group_column):
        return {}
    by_path = {item.path: item for item in listed}
    all_items = [by_path.get(path) or Item(path, within(path, root), "") for path in paths]
    return dict(zip(paths, np.asarray(items.groups_of(all_items, source)), strict=True))


def _has_label(item: Item, context: ReadContext) -> bool:
    if item.may_be_non_image and not is_image_name(item.path):
        return item.path in context.account.reasons and bool(item.label)
    if context.labels == "tags" and item.table and item.table.has_labels:
        return not item.table.is_unlabelled(item.row)
    return bool(item.label)


def _names_that_are_not_labels(
    names: set[str], classes: Collection[str], context: ReadContext
) -> set[str]:
    """Returns the folder or file names that only organise the images, such as `2023`."""
    known = set(map(comparable, [*classes, *context.rules.new_names]))
    if classes:
        others = {name for name in names if comparable(name) not in known}
        if others:
            log.info(
                f"The images under {listing(sorted(others), 5)} count as unlabelled, since no "
                "class has such a name."
            )
        return others
    return names if len(names) == 1 else set()


def _without_reading(
    listed: list[Item], context: ReadContext
) -> tuple[np.ndarray, np.ndarray, None]:
    """Stands in for indexing, and takes every file for a readable image."""
    facts = np.zeros(len(listed), FACTS)
    facts["channels"] = 3
    return facts, np.array([os.fsencode(item.path) for item in listed], object), None


def _image_dir_for_tables(source: Source, context: ReadContext) -> str | None:
    place = absolute(source.image_dir) if source.image_dir else source.folder
    if archives.unpacked(place, context.cache_dir, source.encoding) != place:
        return place
    if is_remote(place):
        return place if files_at(place).is_folder(place) else os.path.dirname(place)
    return None
