"""Keeps other sites' pages from using the server through a visitor's browser.

Such a page either makes a cross-origin request, which carries its own `Origin`, or uses DNS
rebinding: it points its own name at this machine, and then sends that name as the `Host`.
"""

import contextlib
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from classifier.errors import UserError


class Hosts:
    """Decides which `Host` and `Origin` headers to accept."""

    def __init__(self, listening_on: str, allowed: Collection[str], own_name: str) -> None:
        """Takes the server's IP address, the `--allowed_host` names and the `--host` name."""
        self._own_names = {"localhost", own_name.lower()}
        self._allowed: set[str] = set()
        for name in allowed:
            host = _hostname(name if "://" in name else f"//{name}")
            if not host or "*" in host:
                raise UserError(
                    f"--allowed_host: {name} is not a host name. Give a name without wildcards, "
                    "such as ml.example.com."
                )
            self._allowed.add(host)
        # On a network, clients reach the machine by names that the server cannot guess.
        self._accepts_any_host = not (allowed or _is_loopback(listening_on))

    def refusal(self, headers: Mapping[str, str]) -> str | None:
        """Returns why a request with these headers is refused, or None."""
        host_header = headers.get("host")
        if host_header is not None and not self._accepts_any_host:
            host = _hostname(f"//{host_header}")
            # Another site cannot rebind an IP address, so an IP address is always accepted.
            if not (host in self._allowed | self._own_names or _is_ip_address(host)):
                return _refusal_message("Host", host_header)
        origin = headers.get("origin")
        if origin is None:
            return None
        is_same_origin = origin.partition("://")[2].lower() == str(host_header).lower()
        if is_same_origin or _hostname(origin) in self._allowed:
            return None
        return _refusal_message("Origin", origin)


def _refusal_message(header: str, value: str) -> str:
    return (
        f"the {header} {value[:100]} is not allowed. If that name is yours, start the server with "
        "--allowed_host set to it."
    )


def _hostname(url: str) -> str:
    """Returns a URL's lower-case host name, or an empty string if it has no valid host."""
    with contextlib.suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
