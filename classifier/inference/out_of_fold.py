"""Stores a cross-validated run's out-of-fold outputs, which stand in for its validation outputs.

The run's model was fitted to every image, so its own answers for them would be far too good.
"""

from typing import NamedTuple

import numpy as np

from classifier.data.examples import Examples
from classifier.errors import UserError, argument
from classifier.runs.array_files import DamagedArrays, read_arrays, write_arrays
from classifier.runs.directory import RunDirectory

_FILE = "data/out_of_fold.npz"


class OutOfFold(NamedTuple):
    """Holds, for each training image, the outputs of a head that was fitted without its fold."""

    digests: np.ndarray
    folds: np.ndarray  # each image's fold, from 0
    logits: np.ndarray
    distances: np.ndarray  # to the other folds' images, for `decision.unfamiliar`

    def of(self, examples: Examples) -> "tuple[Examples, OutOfFold]":
        """Returns those of the examples that have outputs here, and their outputs in order."""
        known = examples.subset(np.isin(examples.facts["digest"], self.digests))
        if not len(known):
            raise UserError(
                f"{examples.origin}: has none of the images that the run was cross-validated on. "
                f"To score other images, name them with {argument('data_dir')}."
            )
        order = np.argsort(self.digests, kind="stable")
        rows = order[np.searchsorted(self.digests, known.facts["digest"], sorter=order)]
        return known, OutOfFold(*(column[rows] for column in self))

    def store(self, run: RunDirectory) -> None:
        write_arrays(run, _FILE, self._asdict())

    @classmethod
    def stored(cls, run: RunDirectory) -> "OutOfFold":
        try:
            arrays = read_arrays(run, _FILE)
            return cls(*(arrays[name] for name in cls._fields))
        except (FileNotFoundError, DamagedArrays):
            raise UserError(
                f"{run / _FILE}: is missing or damaged, and it holds the run's validation outputs. "
                f"Restore it, or train again with {argument('restart', True)}."
            ) from None
