"""Loading the proxy into a process that will fork one for each run."""

import asyncio
import encodings.idna  # noqa: F401  Every lookup and TLS name needs it.
from concurrent.futures import thread  # noqa: F401  The event loop resolves names in these.

from proxy import exchange, tls
from proxy.gate import FailedError
from proxy.main import serve
from sandbox.egress import authority, link


def preload() -> None:
    # The first use of each of these sets up tables in its library.
    tls.facing_client.__wrapped__(authority.create("rehearsal"), "example.com")
    exchange.page(FailedError(403, ""))
    asyncio.new_event_loop().close()
    link.preloaded = serve
