"""Bounds on what a sandbox can make the proxy hold, against resource exhaustion. docs/proxy.md states them."""

import resource

MAX_MEMORY_BYTES = 1 << 30  # Of address space, for the proxy and for each addon.
MAX_CONNECTIONS = 1024  # Open at once. Further ones wait in the kernel's accept queue.
MAX_STREAMS = 100  # At once on one HTTP/2 connection.
MAX_RESETS = 1000  # Of unanswered HTTP/2 requests, beyond those that were answered.
MAX_HEAD_BYTES = 64 << 10  # A request's line and headers.
MAX_RESPONSE_HEAD_BYTES = 320 << 10  # Somewhat more than curl and browsers take.
MAX_NAMES = 1024  # Names that have an address in the sandbox. The least recently used is evicted.
MAX_QUESTIONS = 32  # Hosts that wait for the user's answer.
MAX_READ_BYTES = 256 << 10
MAX_REPLAY_BYTES = 4 << 20  # Of a request's body, kept in case an HTTP/2 origin turns it away.
MAX_ADDON_BODY_BYTES = 32 << 20
MAX_KEPT_BYTES = 192 << 20  # Of all bodies that are kept at once, for replays, addons and the capture.
HANDSHAKE_TIMEOUT_SECONDS = 120  # For a client to name its target, and for its TLS handshake.
CONNECT_TIMEOUT_SECONDS = 30
ADDON_TIMEOUT_SECONDS = 10
SENDER_TIMEOUT_SECONDS = 1  # For the launcher to name a client's process.
REFUSED_BODY_SECONDS = 0.1  # For the start of a refused request's body, which is searched for placeholders.
MAX_OBSERVED_PORTS = 256  # Listeners that are opened for direct clients under --observe.
_OWN_DESCRIPTORS = 64


def connections() -> int:
    """How many clients may be served at once. Each needs a socket for its origin too, and one is left to spare."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, min(MAX_CONNECTIONS, (descriptors - _OWN_DESCRIPTORS) // 3))


class KeptBytes:
    """The start of a body, up to a limit of its own and one for the whole process. `release` must be called."""

    total = 0

    def __init__(self, limit: int, share: float = 1) -> None:
        """It stops growing once the process holds this `share` of `MAX_KEPT_BYTES`."""
        self.data, self.is_whole = bytearray(), True
        self._limit, self._ceiling = limit, int(MAX_KEPT_BYTES * share)

    def add(self, data: bytes) -> None:
        if self.is_whole:
            room = max(0, min(self._limit - len(self.data), self._ceiling - KeptBytes.total))
            self.data += data[:room]
            KeptBytes.total += min(room, len(data))
            self.is_whole = len(data) <= room

    def release(self) -> None:
        KeptBytes.total -= len(self.data)
        self.data, self.is_whole = bytearray(), False
