"""Compute an embedding (a feature vector) for each image.

The command writes the embeddings to a file, and prints the file's path. A Parquet file is written
by a job that holds little in memory, and that the same command resumes.
"""

import argparse
import contextlib
import functools
import io
import os
import zipfile
from typing import TYPE_CHECKING

import classifier
from classifier.cli.scoring import Scoring, add_image_flags
from classifier.errors import UserError
from classifier.runtime import ownership, ray_cluster
from classifier.runtime.console import printable
from classifier.runtime.files import absolute, files_at

if TYPE_CHECKING:
    from classifier.serving.batches import BatchFunction


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    parser.add_argument(
        "--destination",
        metavar="FILE",
        required=True,
        help="the file to write: a .parquet table, or an .npz with the arrays `paths` and "
        "`embeddings`",
    )


def run(flags: argparse.Namespace) -> None:
    path = absolute(os.path.expanduser(flags.destination))
    is_npz = path.endswith(".npz")
    if is_npz:
        ownership.require_replaceable(path, _is_embeddings_file, "--destination")
    elif not path.endswith(".parquet"):
        raise UserError(f"--destination: {flags.destination} should end in .npz or .parquet.")
    model = classifier.Predictor(flags.model).model
    model.require_features()
    from classifier.serving import batches
    from classifier.serving.bulk import tables
    from classifier.serving.bulk.destination import Destination

    scoring, process = Scoring(flags, model), functools.partial(batches.embed_files, model)
    with ray_cluster.connected(flags.ray):
        if is_npz:
            _write_npz(scoring, process, path)
        else:
            destination = Destination(flags.destination, [".parquet"])
            scoring.write(process, destination, tables.EMBEDDINGS, {"command": "embed"})
    if scoring.has_results:
        print(printable(flags.destination))
    scoring.require_all_read()


def _write_npz(scoring: Scoring, process: "BatchFunction", path: str) -> None:
    """Writes the embeddings of the readable images, if there are any."""
    import numpy as np

    if results := [(each["path"], each["embedding"]) for _, each in scoring.stream(process)]:
        paths, embeddings = zip(*results, strict=True)
        data = io.BytesIO()
        np.savez(data, paths=paths, embeddings=embeddings)
        files_at(path).write(path, data.getvalue())


def _is_embeddings_file(data: bytes) -> bool:
    """Tells whether `data` is an .npz file that this command wrote, and so may be replaced."""
    with contextlib.suppress(zipfile.BadZipFile):
        return zipfile.ZipFile(io.BytesIO(data)).namelist() == ["paths.npy", "embeddings.npy"]
    return False
