"""Lets several runs in one process share the work of indexing and decoding their data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import Datasets
from classifier.data import manifest
from classifier.data.splits import Splits, load_splits
from classifier.data.stored import Stored


class PreparedData:
    """Caches each file's FACTS and resized image. A changed file never matches an old entry."""

    def __init__(self) -> None:
        self._known_facts = manifest.known_facts([])
        self.decoded: dict[Any, Any] = {}  # the resized images that the pipelines share
        self.fitted_heads: dict[str, Any] = {}  # see `inference.heads.fitting.HeadFitter`
        # If set, new runs read their data in the way that this stored run did.
        self.stored: Stored | None = None

    def read(
        self,
        datasets: Datasets,
        manifests: Sequence[bytes] = (),
        stored: Stored | None = None,
        given: Any = None,
    ) -> Splits:
        """Loads the splits, without indexing again the files that are already known.

        `manifests` are those of a stored run, and supply the FACTS of that run's files. `given` is
        the `data=` argument of the Python API.
        """
        known = np.concatenate([self._known_facts, manifest.known_facts(manifests)])
        splits = load_splits(datasets, known, stored or self.stored, given)
        self._known_facts = np.concatenate([examples.facts for examples in splits.values()])
        return splits
