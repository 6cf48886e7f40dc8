"""Serve a run or its export over HTTP, with a page to try it on. Prints the address."""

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
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8501, help="default: 8501; 0 takes a free one")
    parser.add_argument(
        "--allowed_host",
        action="append",
        default=[],
        metavar="NAME",
        help="also answer requests for this host name, such as a proxy's; may be repeated",
    )


def run(flags: argparse.Namespace) -> None:
    with _bound(flags.host, flags.port) as listener:
        host, port = listener.getsockname()[:2]
        hosts = Hosts(host, flags.allowed_host, own_name=flags.host)
        predictor = classifier.Predictor(flags.model)
        from classifier.reports import page
        from classifier.serving.server import app, tf_serving

        front_page = page.playground(predictor.class_names)
        routes = app.make_app(predictor, front_page, hosts, tf_serving.version_of(flags.model))
        if ipaddress.ip_address(host).is_loopback:
            log.info("It has no authentication, and listens on this machine only. Ctrl-C stops it.")
        else:
            log.warning(f"it has no authentication: whoever can reach {host} can use the model.")
        listener.listen(2048)
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        app.serve(routes, listener, lambda: print(address, flush=True))


def _bound(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a mistake shows at once."""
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
