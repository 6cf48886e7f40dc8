"""The `.npz` files that a run keeps."""

from pathlib import Path

import numpy as np
import pytest

from classifier.runs.array_files import DamagedArrays, read_arrays, write_arrays
from classifier.runs.directory import RunDirectory


def test_arrays_are_numpys_own_format_and_every_truncation_is_called_damaged():
    run = RunDirectory("run")
    write_arrays(run, "arrays.npz", {"ids": np.arange(3)})
    assert np.load("run/arrays.npz")["ids"].tolist() == [0, 1, 2]
    with pytest.raises(DamagedArrays):
        read_arrays(run, "arrays.npz")["logits"]

    whole = Path("run/arrays.npz").read_bytes()
    for length in range(len(whole)):
        Path("run/arrays.npz").write_bytes(whole[:length])
        with pytest.raises(DamagedArrays):
            read_arrays(run, "arrays.npz")
