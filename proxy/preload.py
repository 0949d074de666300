"""Loads the proxy into the fork server, so that each run's proxy starts with a fork."""

import asyncio
import encodings.idna  # noqa: F401  Every lookup and TLS name needs it.
from concurrent.futures import thread  # noqa: F401  The event loop resolves names in these.

from sandbox.egress import ca, control_client

from . import exchange, tls
from .enforcer import ProxyError
from .main import serve


def preload() -> None:
    # The first use of each of these sets up tables in its library.
    tls.server_context.__wrapped__(ca.create("warm-up"), "example.com")
    exchange.error_page(ProxyError(403, ""))
    asyncio.new_event_loop().close()
    control_client.preloaded_serve = serve
