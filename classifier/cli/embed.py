"""Compute an embedding (a feature vector) for each image.

The command writes the embeddings to an .npz file, and prints the file's path.
"""

import argparse
import contextlib
import io
import os
import zipfile

import classifier
from classifier.cli.predict import add_image_flags, skip_unreadable
from classifier.errors import UserError
from classifier.runtime.console import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    parser.add_argument(
        "--destination",
        metavar="FILE.npz",
        required=True,
        help="the file to write, with the arrays `paths` and `embeddings`",
    )


def run(flags: argparse.Namespace) -> None:
    import numpy as np

    from classifier.runtime import ownership
    from classifier.runtime.files import absolute, files_at

    path = absolute(os.path.expanduser(flags.destination))
    files = files_at(path)
    if not path.endswith(".npz"):
        raise UserError(f"--destination: {flags.destination} should end in .npz.")
    ownership.require_replaceable(path, _is_embeddings_file, "--destination")
    predictor = classifier.Predictor(flags.model)
    results = []
    failure = None
    try:
        stream = predictor.stream_embeddings(flags.paths, image_dir=flags.image_dir)
        for result in skip_unreadable(stream, flags):
            results.append((result["path"], result["embedding"]))
    except UserError as error:
        failure = error  # The embeddings of the readable images are still written.
    if results:
        paths, embeddings = zip(*results, strict=True)
        data = io.BytesIO()
        np.savez(data, paths=paths, embeddings=embeddings)
        files.write(path, data.getvalue())
        print(printable(flags.destination))
    if failure:
        raise failure


def _is_embeddings_file(data: bytes) -> bool:
    """Tells whether `data` is an .npz file that this command wrote, and so may be replaced."""
    with contextlib.suppress(zipfile.BadZipFile):
        return zipfile.ZipFile(io.BytesIO(data)).namelist() == ["paths.npy", "embeddings.npy"]
    return False
