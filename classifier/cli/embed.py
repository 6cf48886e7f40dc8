"""Write images' features, from a run, its export or a published model. Prints the file's path."""

import argparse
import contextlib
import io
import os
import zipfile

import classifier
from classifier.cli.predict import add_image_flags, readable
from classifier.errors import UserError
from classifier.runtime.console import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    parser.add_argument("--destination", metavar="FILE.npz", required=True)


def run(flags: argparse.Namespace) -> None:
    import numpy as np

    from classifier.runtime import ownership
    from classifier.runtime.files import absolute, files_at

    files = files_at(path := absolute(os.path.expanduser(flags.destination)))
    if not path.endswith(".npz"):
        raise UserError(f"--destination: {flags.destination} should end in .npz.")
    ownership.require_replaceable(path, _is_ours, "--destination")
    predictor, results, failure = classifier.Predictor(flags.model), [], None
    try:
        for result in readable(
            predictor.stream_embeddings(flags.paths, image_dir=flags.image_dir), flags
        ):
            results.append((result["path"], result["embedding"]))
    except UserError as error:
        failure = error
    if results:
        paths, embeddings = zip(*results, strict=True)
        np.savez(data := io.BytesIO(), paths=paths, embeddings=embeddings)
        files.write(path, data.getvalue())
        print(printable(flags.destination))
    if failure:
        raise failure


def _is_ours(data: bytes) -> bool:
    with contextlib.suppress(zipfile.BadZipFile):
        return zipfile.ZipFile(io.BytesIO(data)).namelist() == ["paths.npy", "embeddings.npy"]
    return False
