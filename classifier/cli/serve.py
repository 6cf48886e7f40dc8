"""Serve a model over HTTP, with a web page for trying it out.

The command prints the server's address. The server has no authentication.
"""

import argparse
import ipaddress
import logging
import socket

import classifier
from classifier.cli.flags import add_model_argument
from classifier.errors import UserError
from classifier.serving.server.hosts import Hosts

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1, reachable only from this machine)",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=8501,
        help="the port to listen on; 0 picks a free port (default: 8501)",
    )
    parser.add_argument(
        "--allowed_host",
        action="append",
        default=[],
        metavar="NAME",
        help="also accept requests whose Host header has this name, such as the name of a proxy; "
        "may be repeated",
    )


def run(flags: argparse.Namespace) -> None:
    with _bind_socket(flags.host, flags.port) as listener:
        host, port = listener.getsockname()[:2]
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
        listener.listen(2048)
        url_host = f"[{host}]" if ":" in host else host
        address = f"http://{url_host}:{port}"
        app.serve(routes, listener, lambda: print(address, flush=True))


def _bind_socket(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound to the address, but is not yet listening.

    Binding before the model is loaded reports a wrong or busy address at once.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host or "127.0.0.1", port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"cannot listen on {host}:{port}: {reason}. Change --port or --host."
        ) from None
    return listener
