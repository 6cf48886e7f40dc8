"""Picks images that are spread over the whole of some features, by k-means."""

import warnings
from typing import NamedTuple

import numpy as np

_MAX_ITERATIONS = 20


class Clusters(NamedTuple):
    """Holds each row's cluster, and the row's distance from that cluster's centre."""

    ids: np.ndarray
    distances: np.ndarray

    def lowest_of_each(self, values: np.ndarray) -> np.ndarray:
        """Returns the row with the lowest value in each cluster, the largest cluster first."""
        order = np.lexsort((values, self.ids))
        _, firsts, sizes = np.unique(self.ids[order], return_index=True, return_counts=True)
        return order[firsts[np.argsort(-sizes, kind="stable")]]


def cluster(features: np.ndarray, count: int, seed: int) -> Clusters:
    """Puts the rows into `count` clusters, or into fewer if there are fewer distinct rows."""
    from sklearn.cluster import KMeans  # slow to import

    if count >= len(features):
        return Clusters(np.arange(len(features)), np.zeros(len(features)))
    model = KMeans(count, n_init=1, max_iter=_MAX_ITERATIONS, random_state=seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # It warns if there are too few distinct rows.
        ids = model.fit_predict(features)
    return Clusters(ids, np.linalg.norm(features - model.cluster_centers_[ids], axis=1))
