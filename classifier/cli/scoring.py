"""Holds what `predict` and `embed` share: their inputs, their failures and their resumable job."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from classifier.cli.flags import add_image_dir_flag, add_model_argument, add_ray_flag
from classifier.errors import UserError, listing
from classifier.runtime.console import printable
from classifier.runtime.startup import IMPORTING

if TYPE_CHECKING:
    from classifier.inference.model import Model
    from classifier.serving.batches import BatchFunction, Result
    from classifier.serving.bulk.destination import Destination
    from classifier.serving.bulk.tables import Schema
    from classifier.serving.inputs import Input

_MAX_PRINTED_ERRORS = 10  # if the destination has them all


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="the images: a file, a folder, a glob pattern, an archive or a table",
    )
    add_image_dir_flag(parser)
    parser.add_argument(
        "--restart",
        action="store_true",
        help="score every image again, instead of resuming the --destination",
    )
    add_ray_flag(parser, "score the images")


class Scoring:
    """Goes through a command's images, and counts those that can and cannot be read."""

    def __init__(
        self, flags: argparse.Namespace, model: "Model", outputs: Sequence[str] = ()
    ) -> None:
        """`outputs` are files and folders that the command writes, and so must never read."""
        from classifier.serving.inputs import has_ids

        if flags.image_dir and not any(map(has_ids, flags.paths)):
            raise UserError(
                "--image_dir: applies only to the image paths in a table. Pass a table as PATH, or "
                "remove the flag."
            )
        self._flags, self._model, self._outputs = flags, model, list(outputs)
        self._options = model.preprocessing.pixel_options
        self._scored = self._failed = 0
        self._destination: Destination | None = None

    def stream(self, process: "BatchFunction") -> Iterator[tuple["Input", "Result"]]:
        """Yields each readable image with its result, and prints an error for each other image."""
        from classifier.serving import batches

        for item, result in batches.results(self._inputs(), process, self._options):
            if self._count(result):
                yield item, result

    def write(
        self,
        process: "BatchFunction",
        destination: "Destination",
        schema: "Schema",
        settings: Mapping[str, object],
        observe: Callable[["Input", "Result"], None] = lambda item, result: None,
    ) -> None:
        """Runs or resumes the job that writes `destination`. `observe` gets each readable image."""
        from classifier.serving.bulk import job

        def take(item: "Input", result: "Result") -> None:
            if self._count(result):
                observe(item, result)

        self._destination = destination
        self._outputs += [destination.path, destination.folder]
        settings = {"model": self._model.identity, **settings}
        work = job.Job(self._inputs, process, self._options, schema, settings)
        try:
            job.run(work, destination, self._flags.restart, take)
        except job.NoImages:
            raise self._no_images() from None

    @property
    def has_results(self) -> bool:
        return self._scored > 0

    def require_all_read(self) -> None:
        """Raises a UserError if any image was unreadable, or if there was none."""
        total = self._scored + self._failed
        if not total:
            raise self._no_images()
        if self._failed:
            where = "The errors above name them."
            if self._destination:
                where = f"Their rows in {self._destination.shown} have an `error`."
            raise UserError(f"{self._failed:,} of the {total:,} images could not be read. {where}")

    def _inputs(self) -> Iterator["Input"]:
        from classifier.serving import inputs

        image_dir = self._flags.image_dir and os.path.expanduser(self._flags.image_dir)
        return inputs.expand(self._flags.paths, image_dir, self._options, self._outputs)

    def _count(self, result: "Result") -> bool:
        """Counts a result, and tells whether its image was readable."""
        if "error" not in result:
            self._scored += 1
            return True
        self._failed += 1
        if not self._destination or self._failed <= _MAX_PRINTED_ERRORS:
            with IMPORTING:
                print(f"error: {one_line(result['path'])}: {result['error']}", file=sys.stderr)
        return False

    def _no_images(self) -> UserError:
        return UserError(f"{listing(self._flags.paths, 3)}: holds no images.")


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
