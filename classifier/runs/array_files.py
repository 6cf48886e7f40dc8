"""Writes and reads the `.npz` files in which a run keeps small named arrays."""

import io
import zipfile
from typing import Any

import numpy as np

from classifier.runs.directory import RunDirectory


class DamagedArrays(Exception):
    """Signals that a file is not a whole `.npz` file, or that it lacks an array."""


class StoredArrays(dict[str, np.ndarray]):
    """Holds a file's arrays. Asking for one that the file lacks raises DamagedArrays."""

    def __missing__(self, name: str) -> np.ndarray:
        raise DamagedArrays(name)


def write_arrays(run: RunDirectory, file_name: str, arrays: dict[str, Any]) -> None:
    file = io.BytesIO()
    np.savez(file, **arrays)
    run.files.write(run / file_name, file.getvalue())


def read_arrays(run: RunDirectory, file_name: str) -> StoredArrays:
    """Returns all of a file's arrays. Raises FileNotFoundError or DamagedArrays."""
    data = run.files.read(run / file_name)
    try:
        with np.load(io.BytesIO(data)) as stored:
            return StoredArrays(stored)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise DamagedArrays(file_name) from None
