"""What a sandbox can make the proxy hold. docs/network.md states these."""

CONNECTIONS = 1024  # Open at once. Further ones wait in the kernel's queue.
STREAMS = 100  # At once on one HTTP/2 connection.
HEAD = 64 << 10  # The bytes in a request's or response's line and headers.
NAMES = 1024  # Names that have an address inside. The oldest makes way.
QUESTIONS = 32  # Hosts that wait for the user's answer.
PIECE = 256 << 10  # The most that is read at once.
GREETING_SECONDS = 120  # For a client to say what it wants.
DIAL_SECONDS = 30
