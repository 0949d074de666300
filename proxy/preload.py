"""Loading the proxy into a process that will fork one for each run."""

import asyncio
import encodings.idna  # noqa: F401  Every lookup and TLS name needs it.
from concurrent.futures import thread  # noqa: F401  The event loop resolves names in these.

from sandbox.egress import ca, control_client

from . import exchange, tls
from .enforcer import ProxyError
from .main import serve


def preload() -> None:
    # The first use of each of these sets up tables in its library.
    tls.facing_client.__wrapped__(ca.create("rehearsal"), "example.com")
    exchange.page(ProxyError(403, ""))
    asyncio.new_event_loop().close()
    control_client.preloaded = serve
