"""Loads the proxy into the fork server, so that each run's proxy starts with a fork."""

import asyncio
from contextlib import suppress

from sandbox.egress import ca
from sandbox.util.errors import UnavailableError

from . import confinement, exchange, main, tls  # noqa: F401
from .errors import ProxyError


def preload() -> None:
    # The first use of each of these sets up tables in its library.
    tls.server_context.__wrapped__(ca.create("warm-up"), "example.com")
    exchange.error_page(ProxyError(403, ""))
    asyncio.new_event_loop().close()
    with suppress(UnavailableError):  # A run will report it.
        confinement.prepare(for_addon=False)
