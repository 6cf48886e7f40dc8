"""Finds the recorded examples of a run that an earlier release's rules have read.

Today's rules may take other images from the same folder, such as no masks. A run has to keep its
examples, so they are found again by their content, and verified by the run's fingerprint.
"""

import collections
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from classifier.config.dataset import Datasets, Source
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.sources import archives, probe
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.paths import composed
from classifier.data.sources.layouts.tree import Tree
from classifier.data.stored import Record
from classifier.errors import UserError
from classifier.runtime.files import absolute, files_at

log = logging.getLogger(__name__)
BySplit = Mapping[str, Examples]


def as_recorded(
    read_today: Callable[[], BySplit],
    datasets: Datasets,
    context: ReadContext,
    only: str | None = None,
) -> BySplit:
    """Returns today's reading, unless today's rules alone make it differ from the recorded one."""
    records = context.stored.records if context.stored else {}
    wanted = {
        name: record
        for name, record in records.items()
        if only in (None, name) and (name != "unlabelled" or datasets.unlabelled.is_stated)
    }
    if not wanted:
        return read_today()
    try:
        today = read_today()
    except UserError:
        if found := _recovered(wanted, datasets, context):
            return found
        raise
    fingerprints = {name: manifest.fingerprint(examples) for name, examples in today.items()}
    if fingerprints == {name: record.fingerprint for name, record in wanted.items()}:
        return today
    return (
        today if _is_users_edit(wanted, today) else _recovered(wanted, datasets, context) or today
    )


def _is_users_edit(records: Mapping[str, Record], today: BySplit) -> bool:
    """Returns whether images were only added or relabelled, which no change of the rules does."""
    recorded = [manifest.decode(record.manifest) for record in records.values()]
    before = {
        pair for record in records.values() for pair in manifest.labelled_digests(record.manifest)
    }
    now = {
        (digest, examples.label_text(at))
        for examples in today.values()
        for at, digest in enumerate(examples.facts["digest"].tolist())
    }
    digests = [digest for digest, _ in before]
    facts = np.concatenate([examples.facts for examples in today.values()])
    added = facts[~np.isin(facts["digest"], np.array(digests, np.uint64))]
    has_all = set(digests) <= {digest for digest, _ in now}
    has_classes = all(set(recorded[0].class_names) <= set(x.class_names) for x in today.values())
    is_of_new_formats = len(added) > 0 and added["is_converted"].all()
    return has_all and has_classes and now != before and not is_of_new_formats


def _recovered(
    records: Mapping[str, Record], datasets: Datasets, context: ReadContext
) -> dict[str, Examples] | None:
    found = {}
    for name, record in records.items():
        section = datasets.sections[name]
        source = section if section.data_dir else datasets.train
        try:
            examples = _by_content(manifest.decode(record.manifest), source, context)
        except UserError:
            return None
        versions = [examples, _with_environments(examples)] if examples else []
        same = [each for each in versions if manifest.fingerprint(each) == record.fingerprint]
        if not same:
            return None
        found[name] = same[0]
    log.warning(
        "this run keeps the examples that it recorded, though its data would now be read in "
        "another way. To see how, use `classifier check`; to train on that, use --restart."
    )
    return found


def _by_content(
    recorded: manifest.Manifest, source: Source, context: ReadContext
) -> Examples | None:
    file_names = {name.rpartition("/")[2] for name in recorded.names}
    has_garbled_names = not all(map(str.isascii, file_names))
    paths = [
        path
        for path in dict.fromkeys(_files(source, recorded.names, context))
        if composed(name := os.path.basename(path)) in file_names
        or (has_garbled_names and not name.isascii())
    ]
    lenient = dataclasses.replace(context, train=context.train.replace(on_bad_image="skip"))
    facts, images = probe.read_files(paths, [True] * len(paths), lenient)
    places = collections.defaultdict(list)
    for at in np.flatnonzero(facts["channels"]).tolist():
        places[int(facts["digest"][at])].append(at)
    chosen = []
    for name, digest in zip(recorded.names, recorded.facts["digest"].tolist(), strict=True):
        if not places[digest]:
            return None
        chosen.append(max(places[digest], key=lambda at: composed(paths[at]).endswith(name)))
    if not chosen:
        return None
    return Examples(
        source.folder,
        tuple(recorded.class_names),
        recorded.labels,
        np.array(recorded.names, object),
        facts[chosen],
        images[chosen],
        paths=np.array(paths, object)[chosen],
    )


def _files(source: Source, names: list[str], context: ReadContext) -> Iterator[str]:
    """Yields all that the source may have named, but for what `exclude` leaves out."""
    for stated in filter(None, (source.data_dir, source.image_dir)):
        path = archives.unpacked(absolute(stated), context.cache_dir, source.encoding)
        folder = path if files_at(path).is_folder(path) else os.path.dirname(path)
        outside = [os.path.join(folder, name) for name in names if name.startswith(("/", "../"))]
        for file in (*Tree().files(folder), *map(os.path.normpath, outside)):
            if not context.rules.is_excluded(file, path):
                yield file


def _with_environments(examples: Examples) -> Examples:
    """Names start with their environment, where a run has those."""
    firsts = [name.partition("/")[0] for name in examples.names]
    ids = {name: index for index, name in enumerate(dict.fromkeys(firsts))}
    environments = np.array([ids[name] for name in firsts], np.int32)
    return dataclasses.replace(examples, environment_names=tuple(ids), environments=environments)
