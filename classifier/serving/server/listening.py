"""Binds a socket, and runs a web app on it until a signal stops the server."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from classifier.data.images import formats
from classifier.errors import UserError, spell_arguments_as_flags


def bound_socket(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound to the address, but is not yet listening.

    Binding before any slow work reports a wrong or busy address at once.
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


def serve(app: ASGIApp, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serves `app` until SIGTERM or SIGINT, then finishes the active requests and returns.

    `on_ready` is called with the server's address, once that accepts connections.
    """
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", server_header=False, lifespan="off", ws="none")
    )
    # uvicorn raises the signal again after it shuts down, which by default would end the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    spell_arguments_as_flags(False)  # from here on, errors are about the parameters of a request
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    with formats.decoders_prepared():
        server.run([listener])
