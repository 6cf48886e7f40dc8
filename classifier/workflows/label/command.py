"""Opens a labelling project, and serves its page until a signal stops the server."""

import contextlib
import dataclasses
import gc
import ipaddress
import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence

from classifier.config.suggesting import check_reading_keys
from classifier.data import catalog
from classifier.data.class_names import parse_classes
from classifier.errors import UserError
from classifier.runtime import ray_cluster
from classifier.runtime.files import is_remote
from classifier.serving.server import listening
from classifier.serving.server.hosts import Hosts
from classifier.text import count_images
from classifier.workflows.auto.request import Request
from classifier.workflows.label.app import make_app
from classifier.workflows.label.database import Database
from classifier.workflows.label.destination import check_ownership
from classifier.workflows.label.project import Project

log = logging.getLogger(__name__)


def label(
    data: str,
    classes: str | None,
    destination: str,
    overrides: Sequence[str],
    listener: socket.socket,
    host_name: str,
    ray_address: str | None,
) -> list[str]:
    """Serves the page on `listener`. Returns the lines to print once the server has stopped."""
    if ray_address is not None:
        ray_cluster.check_address(ray_address)
    with open_project(data, classes, destination, overrides, ray_address) as project, project:
        host = listener.getsockname()[0]
        app = make_app(project, Hosts(host, (), own_name=host_name))

        def announce(address: str) -> None:
            print(f"{address}/?token={project.token}", flush=True)
            images = project.pile.catalog
            if images.labels:
                log.info(f"{len(images.labels):,} labels were read from {images.layout}.")
            if images.queue and images.queue.suggestions:
                log.info("The least certain images come first, with their answers as suggestions.")
            labelled = project.snapshot().state_counts["person"]
            log.info(
                f"Open that address in a browser. There are {count_images(len(project.pile))}, of "
                f"which {labelled:,} are labelled. Every label is saved as you go, in "
                f"{destination}. Press Ctrl-C to stop, and run the same command to go on."
            )
            if not ipaddress.ip_address(host).is_loopback:
                log.warning(
                    f"anyone who can reach {host} and learns the token can see the images. The "
                    "connection is not encrypted."
                )

        # A save must not wait for a fit's turn, or for a garbage collection of every label.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        listening.serve(app, listener, announce)
    return _closing_lines(project, destination)


@contextlib.contextmanager
def open_project(
    data: str,
    classes: str | None,
    destination: str,
    overrides: Sequence[str],
    ray_address: str | None = None,
) -> Iterator[Project]:
    """Checks the arguments, and yields the project. Its background work has not started yet."""
    check_reading_keys(overrides, "label", also_accepted=("seed",))
    for split in ("validation", "test"):
        if any(override.lstrip().startswith(f"{split}_dataset") for override in overrides):
            raise UserError(
                f"{split}_dataset: cannot be used with `label`, which reads all the splits of DATA "
                "and no other data. Remove the key."
            )
    names = [] if classes is None else parse_classes(classes, fewest=1)
    table = _checked_destination(destination)
    database_path = f"{table}.sqlite"
    check_ownership(table, database_path)
    request = Request(
        data, 1, None, ["train_dataset.on_bad_image=skip", *overrides], calibrates=False
    )
    with contextlib.ExitStack() as stack:
        # A new project's file is made only once the data has been found to be usable.
        database = None
        if os.path.exists(database_path):
            database = stack.enter_context(contextlib.closing(Database(database_path)))
            names = list(dict.fromkeys([*database.get("classes", []), *names]))
        images = _list_images(request, names, table)
        database = database or stack.enter_context(contextlib.closing(Database(database_path)))
        if images.queue:
            names = list(dict.fromkeys([*names, *images.queue.class_names]))
        yield Project(request, images, database, table, names, ray_address)


def _checked_destination(destination: str) -> str:
    table = os.path.abspath(os.path.expanduser(destination))
    if is_remote(destination) or not table.lower().endswith(".csv"):
        raise UserError(f"--destination: {destination} should be a .csv file on this machine.")
    if not os.path.isdir(os.path.dirname(table)):
        raise UserError(f"--destination: there is no folder {os.path.dirname(table)}. Create it.")
    return table


def _list_images(request: Request, classes: Sequence[str], table: str) -> catalog.Catalog:
    """Lists the data. Only `Destination` reads the destination's labels, even if it is the data."""
    images = catalog.list_images(request.base, classes, ignored=table)
    if os.path.abspath(str(request.base.train_dataset.data_dir)) == table:
        return dataclasses.replace(images, labels={}, held_out={})
    return images


def _closing_lines(project: Project, destination: str) -> list[str]:
    counts = project.destination.source_counts
    if project.destination.problem:
        return [
            f"Your labels are safe in {destination}.sqlite, but {destination} is out of date. "
            "Mend what the warning above names, and run the same command again."
        ]
    if not counts["person"]:
        return ["No image has been labelled yet."]
    by_model = f", and {counts['model']:,} from the model" if counts["model"] else ""
    saved = f"{destination} has your labels of {count_images(counts['person'])}{by_model}."
    queue = project.pile.catalog.queue
    if queue and not queue.suggestions:
        command = f"classifier compare OLD NEW {shlex.quote(destination)}"
        return [f"{saved} To compare the two models on them, run:", f"  {command}"]
    return [f"{saved} To train on them, run:", f"  {project.auto_command()}"]
