"""Bounds on what a sandbox can make the proxy hold, against resource exhaustion. docs/network.md states them."""

MAX_CONNECTIONS = 1024  # Open at once. Further ones wait in the kernel's accept queue.
MAX_STREAMS = 100  # At once on one HTTP/2 connection.
MAX_HEAD_BYTES = 64 << 10  # A request line or status line, and its headers.
MAX_NAMES = 1024  # Names that have an address in the sandbox. The least recently used is evicted.
MAX_QUESTIONS = 32  # Hosts that wait for the user's answer.
MAX_READ_BYTES = 256 << 10
HANDSHAKE_TIMEOUT_SECONDS = 120  # For a client to name its target, and for its TLS handshake.
CONNECT_TIMEOUT_SECONDS = 30
