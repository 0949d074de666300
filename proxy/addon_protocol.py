"""The messages between the proxy and an addon's process: a length, and a dict in mitmproxy's tnetstring format."""

from typing import Any

from . import limits
from .sockets import AsyncSocket

HTTP_HOOKS = {"requestheaders", "request", "responseheaders", "response", "error"}
_MAX_MESSAGE_BYTES = 3 * limits.MAX_ADDON_BODY_BYTES


def encode(message: dict[str, Any]) -> bytes:
    from mitmproxy.io import tnetstring  # Only a run with an addon pays for its package.

    data = tnetstring.dumps(message)
    return len(data).to_bytes(4) + data


async def read_message(sock: AsyncSocket) -> dict[str, Any]:
    """Raises EOFError or ValueError."""
    from mitmproxy.io import tnetstring

    size = int.from_bytes(await sock.read_exactly(4))
    try:
        message = tnetstring.loads(await sock.read_exactly(size)) if size <= _MAX_MESSAGE_BYTES else None
    except (TypeError, IndexError, RecursionError):
        raise ValueError from None
    if not isinstance(message, dict):
        raise ValueError
    return message
