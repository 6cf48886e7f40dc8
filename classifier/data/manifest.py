"""Records which examples a run has, to tell later whether and how they have changed."""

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
    """Hashes the names, labels and contents. Moving or copying the data doesn't change it."""
    hasher = hashlib.sha256(json.dumps([examples.class_names, examples.names.tolist()]).encode())
    hasher.update(examples.labels.astype(examples.labels.dtype.newbyteorder("<")).tobytes())
    hasher.update(examples.facts["digest"].astype("<u8").tobytes())
    if examples.environments is not None:
        hasher.update(json.dumps(examples.environment_names).encode())
        hasher.update(examples.environments.astype("<i4").tobytes())
    return hasher.hexdigest()


def encode(examples: Examples) -> bytes:
    """Serialises the examples' manifest as an `.npz` file."""
    text = json.dumps([examples.class_names, examples.names.tolist()]).encode()
    buffer = io.BytesIO()
    np.savez(
        buffer, text=np.frombuffer(text, np.uint8), labels=examples.labels, facts=examples.facts
    )
    return buffer.getvalue()


def known_facts(manifests: Sequence[bytes]) -> np.ndarray:
    """Returns the FACTS of all the images in the encoded manifests."""
    return np.concatenate([np.zeros(0, FACTS), *(decode(data).facts for data in manifests)])


def labelled_digests(manifest: bytes) -> set[tuple[int, str]]:
    """Returns each image's digest and label, which stay the same under any names and order."""
    recorded = decode(manifest)
    return set(zip(recorded.facts["digest"].tolist(), recorded.label_texts(), strict=True))


def describe_change(manifest: bytes, examples: Examples) -> str:
    """Describes which images were added, removed or changed since the manifest was written."""
    recorded = decode(manifest)
    if not recorded.names:
        return "it is not what the run began with"
    old_values = zip(recorded.label_texts(), recorded.facts["digest"].tolist(), strict=True)
    before = dict(zip(recorded.names, old_values, strict=True))
    labels = map(examples.label_text, range(len(examples)))
    new_values = zip(labels, examples.facts["digest"].tolist(), strict=True)
    after = dict(zip(examples.names, new_values, strict=True))
    names_by_change = {
        "added": [name for name in after if name not in before],
        "removed": [name for name in before if name not in after],
        "changed": [name for name in after if name in before and before[name] != after[name]],
    }
    changes = [
        f"{len(names):,} {change} ({listing(names, 3)})"
        for change, names in names_by_change.items()
        if names
    ]
    return ", ".join(changes) or "its classes or environments differ"


def decode(manifest: bytes) -> Manifest:
    """Parses a manifest. A damaged one comes back empty: a resume needs only the fingerprint."""
    try:
        with np.load(io.BytesIO(manifest)) as arrays:
            class_names, names = json.loads(arrays["text"].tobytes())
            stored = arrays["facts"]
            facts = np.zeros(len(names), FACTS)
            for field in stored.dtype.names:
                facts[field] = stored[field]
            # If the manifest lacks some fields, clearing the stamps makes indexing read the files
            # again.
            if stored.dtype != FACTS:
                facts["stamp"] = 0
            return Manifest(class_names, names, arrays["labels"], facts)
    except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile):
        return Manifest([], [], np.zeros(0, np.int32), np.zeros(0, FACTS))
