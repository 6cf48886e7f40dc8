"""A record of which examples a run has, to tell whether and how they have changed."""

import hashlib
import io
import json
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from classifier.data.examples import FACTS, Examples
from classifier.data.labels import label_kind_of
from classifier.errors import listing


class Manifest(NamedTuple):
    """Holds the classes, and each example's name, label and FACTS."""

    class_names: list[str]
    names: list[str]
    labels: np.ndarray
    facts: np.ndarray

    def label_texts(self) -> list[str]:
        kind = label_kind_of(self.labels)
        return [kind.text(label, self.class_names) for label in self.labels]


def fingerprint(examples: Examples) -> str:
    """Of names, labels and contents. It survives a move or a copy of the data."""
    hasher = hashlib.sha256(json.dumps([examples.class_names, examples.names.tolist()]).encode())
    hasher.update(examples.labels.astype(examples.labels.dtype.newbyteorder("<")).tobytes())
    hasher.update(examples.facts["digest"].astype("<u8").tobytes())
    if examples.environments is not None:
        hasher.update(json.dumps(examples.environment_names).encode())
        hasher.update(examples.environments.astype("<i4").tobytes())
    return hasher.hexdigest()


def encode(examples: Examples) -> bytes:
    text = json.dumps([examples.class_names, examples.names.tolist()]).encode()
    buffer = io.BytesIO()
    np.savez(
        buffer, text=np.frombuffer(text, np.uint8), labels=examples.labels, facts=examples.facts
    )
    return buffer.getvalue()


def known_facts(manifests: Sequence[bytes]) -> np.ndarray:
    return np.concatenate([np.zeros(0, FACTS), *(decode(data).facts for data in manifests)])


def labelled_digests(manifest: bytes) -> set[tuple[int, str]]:
    """Returns each image's digest and label, which stay the same under any names and order."""
    recorded = decode(manifest)
    return set(zip(recorded.facts["digest"].tolist(), recorded.label_texts(), strict=True))


def describe_change(manifest: bytes, examples: Examples) -> str:
    recorded = decode(manifest)
    names, classes, facts = recorded.names, recorded.label_texts(), recorded.facts
    if not names:
        return "it is not what the run began with"
    before = dict(zip(names, zip(classes, facts["digest"].tolist(), strict=True), strict=True))
    now = list(map(examples.label_text, range(len(examples))))
    digests = examples.facts["digest"].tolist()
    after = dict(zip(examples.names, zip(now, digests, strict=True), strict=True))
    kinds = {
        "added": [name for name in after if name not in before],
        "removed": [name for name in before if name not in after],
        "changed": [name for name in after if before.get(name, after[name]) != after[name]],
    }
    changes = [
        f"{len(found):,} {how} ({listing(found, 3)})" for how, found in kinds.items() if found
    ]
    return ", ".join(changes) or "its classes or environments differ"


def decode(manifest: bytes) -> Manifest:
    """A damaged manifest has no examples: the fingerprint is what a resume depends on."""
    try:
        with np.load(io.BytesIO(manifest)) as arrays:
            class_names, names = json.loads(arrays["text"].tobytes())
            stored, facts = arrays["facts"], np.zeros(len(names), FACTS)
            for field in stored.dtype.names:
                facts[field] = stored[field]
            if stored.dtype != FACTS:  # the files are read again, for the facts that it lacks
                facts["stamp"] = 0
            return Manifest(class_names, names, arrays["labels"], facts)
    except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile):
        return Manifest([], [], np.zeros(0, np.int32), np.zeros(0, FACTS))
