"""Keeps other sites' pages from using the server through a visitor's browser.

Such a page either sends its own `Origin`, or points its own name at this machine, and then sends
that name as the `Host`.
"""

import contextlib
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from classifier.errors import UserError


class Hosts:
    """Decides which `Host` and `Origin` headers to accept."""

    def __init__(self, listening_on: str, allowed: Collection[str], own_name: str) -> None:
        """`listening_on` is a numeric address, and `own_name` what `--host` called it."""
        self._own_names, self._allowed = {"localhost", own_name.lower()}, set[str]()
        for name in allowed:
            if not (host := _host_in(name if "://" in name else f"//{name}")) or "*" in host:
                raise UserError(f"--allowed_host: {name} is no host name, such as ml.example.com.")
            self._allowed.add(host)
        # On a network, clients know the machine by names that we cannot guess.
        self._takes_any_host = not (allowed or _is_loopback(listening_on))

    def refusal(self, headers: Mapping[str, str]) -> str | None:
        """Returns why a request with these headers is refused, or None."""
        address, origin = headers.get("host"), headers.get("origin")
        if address is not None and not self._takes_any_host:
            host = _host_in(f"//{address}")
            if not (host in self._allowed | self._own_names or _is_address(host)):
                return _refusal_of("Host", address)
        is_own_page = origin is None or origin.partition("://")[2].lower() == str(address).lower()
        if is_own_page or _host_in(str(origin)) in self._allowed:
            return None
        return _refusal_of("Origin", str(origin))


def _refusal_of(header: str, value: str) -> str:
    return f"the {header} {value[:100]} is not allowed. If it is yours, serve with --allowed_host."


def _host_in(url: str) -> str:
    with contextlib.suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


def _is_address(host: str) -> bool:
    """No other site can point a numeric address at this machine."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
