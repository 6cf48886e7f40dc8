"""Finds the recorded examples of a run that was trained under earlier reading rules.

The current rules may take different images from the same folder; for example, they skip masks. A
run has to keep its examples, so they are found by their content and verified by its fingerprint.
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
from classifier.data.stored import RecordedSplit
from classifier.errors import UserError, argument
from classifier.runtime.files import absolute, files_at

log = logging.getLogger(__name__)
BySplit = Mapping[str, Examples]


def as_recorded(
    read_current: Callable[[], BySplit],
    datasets: Datasets,
    context: ReadContext,
    only: str | None = None,
) -> BySplit:
    """Returns what `read_current` reads, unless only the new rules make it differ.

    In that case the run's recorded examples are returned. `only` limits this to one split.
    """
    records = context.stored.records if context.stored else {}
    wanted = {
        name: record
        for name, record in records.items()
        if only in (None, name) and (name != "unlabelled" or datasets.unlabelled.is_stated)
    }
    if not wanted:
        return read_current()
    try:
        current = read_current()
    except UserError:
        if recovered := _recover_splits(wanted, datasets, context):
            return recovered
        raise
    fingerprints = {name: manifest.fingerprint(examples) for name, examples in current.items()}
    if fingerprints == {name: record.fingerprint for name, record in wanted.items()}:
        return current
    if _is_users_edit(wanted, current):
        return current
    return _recover_splits(wanted, datasets, context) or current


def _is_users_edit(records: Mapping[str, RecordedSplit], current: BySplit) -> bool:
    """Tells whether images were only added or relabelled, which no change of the rules does."""
    recorded = [manifest.decode(record.manifest) for record in records.values()]
    before = {
        pair for record in records.values() for pair in manifest.labelled_digests(record.manifest)
    }
    now = {
        (digest, examples.label_text(index))
        for examples in current.values()
        for index, digest in enumerate(examples.facts["digest"].tolist())
    }
    digests = [digest for digest, _ in before]
    facts = np.concatenate([examples.facts for examples in current.values()])
    added = facts[~np.isin(facts["digest"], np.array(digests, np.uint64))]
    has_all = set(digests) <= {digest for digest, _ in now}
    has_classes = all(
        set(recorded[0].class_names) <= set(examples.class_names) for examples in current.values()
    )
    is_of_new_formats = len(added) > 0 and added["is_converted"].all()
    return has_all and has_classes and now != before and not is_of_new_formats


def _recover_splits(
    records: Mapping[str, RecordedSplit], datasets: Datasets, context: ReadContext
) -> dict[str, Examples] | None:
    """Returns the splits exactly as recorded, or None if any of them cannot be rebuilt."""
    recovered = {}
    for name, record in records.items():
        section = datasets.sections[name]
        source = section if section.data_dir else datasets.train
        try:
            examples = _find_by_content(manifest.decode(record.manifest), source, context)
        except UserError:
            return None
        versions = [examples, _with_environments(examples)] if examples else []
        matching = [
            version for version in versions if manifest.fingerprint(version) == record.fingerprint
        ]
        if not matching:
            return None
        recovered[name] = matching[0]
    log.warning(
        "this run keeps the examples that it recorded, though its data would now be read in "
        "another way. To see how, use `classifier check`; to train on that, use "
        f"{argument('restart', True)}."
    )
    return recovered


def _find_by_content(
    recorded: manifest.Manifest, source: Source, context: ReadContext
) -> Examples | None:
    """Rebuilds a recorded split from files with the same digests. Returns None if one is gone."""
    file_names = {name.rpartition("/")[2] for name in recorded.names}
    has_garbled_names = not all(map(str.isascii, file_names))
    paths = []
    for path in dict.fromkeys(_candidate_files(source, recorded.names, context)):
        name = os.path.basename(path)
        if composed(name) in file_names or (has_garbled_names and not name.isascii()):
            paths.append(path)
    lenient = dataclasses.replace(context, train=context.train.replace(on_bad_image="skip"))
    facts, images = probe.read_files(paths, [True] * len(paths), lenient)
    indices_by_digest = collections.defaultdict(list)
    for index in np.flatnonzero(facts["channels"]).tolist():
        indices_by_digest[int(facts["digest"][index])].append(index)
    chosen = []
    for name, digest in zip(recorded.names, recorded.facts["digest"].tolist(), strict=True):
        if not indices_by_digest[digest]:
            return None
        chosen.append(
            max(indices_by_digest[digest], key=lambda index: composed(paths[index]).endswith(name))
        )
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


def _candidate_files(source: Source, names: list[str], context: ReadContext) -> Iterator[str]:
    """Yields every file that the source may have named, except what `exclude` leaves out."""
    for stated in filter(None, (source.data_dir, source.image_dir)):
        path = archives.unpacked(absolute(stated), context.cache_dir, source.encoding)
        folder = path if files_at(path).is_folder(path) else os.path.dirname(path)
        outside = [os.path.join(folder, name) for name in names if name.startswith(("/", "../"))]
        for file in (*Tree().files(folder), *map(os.path.normpath, outside)):
            if not context.rules.is_excluded(file, path):
                yield file


def _with_environments(examples: Examples) -> Examples:
    """Returns the examples with the first folder in each name as its environment."""
    first_folders = [name.partition("/")[0] for name in examples.names]
    ids = {name: index for index, name in enumerate(dict.fromkeys(first_folders))}
    environments = np.array([ids[name] for name in first_folders], np.int32)
    return dataclasses.replace(examples, environment_names=tuple(ids), environments=environments)
