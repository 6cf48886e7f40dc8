"""Serve a model over HTTP, with a web page for trying it out.

The command prints the server's address. The server has no authentication.
"""

import argparse
import ipaddress
import logging

import classifier
from classifier.cli.flags import add_address_flags, add_model_argument
from classifier.serving.server.hosts import Hosts

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_address_flags(parser, default_port=8501)
    parser.add_argument(
        "--allowed_host",
        action="append",
        default=[],
        metavar="NAME",
        help="also accept requests whose Host header has this name, such as the name of a proxy; "
        "may be repeated",
    )


def run(flags: argparse.Namespace) -> None:
    from classifier.serving.server import listening

    with listening.bound_socket(flags.host, flags.port) as listener:
        host = listener.getsockname()[0]
        hosts = Hosts(host, flags.allowed_host, own_name=flags.host)
        predictor = classifier.Predictor(flags.model)
        from classifier.reports import page
        from classifier.serving.server import app, tf_serving

        front_page = page.playground(predictor.class_names)
        routes = app.make_app(predictor, front_page, hosts, tf_serving.version_of(flags.model))
        if ipaddress.ip_address(host).is_loopback:
            log.info(
                "The server has no authentication, and listens on this machine only. Press "
                "Ctrl-C to stop it."
            )
        else:
            log.warning(
                f"the server has no authentication: anyone who can reach {host} can use the model."
            )
        listening.serve(routes, listener, lambda address: print(address, flush=True))
