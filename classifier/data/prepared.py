"""Data that is read and decoded once, for any number of runs in a process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import Datasets
from classifier.data import manifest
from classifier.data.splits import Splits, load_splits
from classifier.data.stored import Stored


class PreparedData:
    """Keeps files' facts and resized images. Both go by content, so neither goes stale."""

    def __init__(self) -> None:
        self._known = manifest.known_facts([])
        self.decoded: dict[Any, Any] = {}  # the resized images that the pipelines share
        self.stored: Stored | None = None  # for new runs that have to read as an earlier one did

    def read(
        self,
        datasets: Datasets,
        manifests: Sequence[bytes] = (),
        stored: Stored | None = None,
        given: Any = None,
    ) -> Splits:
        """`manifests` are a run's, which know the facts of its files too."""
        known = np.concatenate([self._known, manifest.known_facts(manifests)])
        splits = load_splits(datasets, known, stored or self.stored, given)
        self._known = np.concatenate([examples.facts for examples in splits.values()])
        return splits
