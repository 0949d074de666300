"""The proxy's errors. Their messages never quote the traffic, which may hold secrets."""

import os
import socket
import ssl

from h2.exceptions import H2Error

# After one of these, a connection can no longer be used.
CONNECTION_ERRORS = (OSError, EOFError, ValueError, H2Error)


class ProxyError(Exception):
    """An attempt that was refused or failed. The HTTP status and the message are for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class MalformedError(ValueError):
    """A message breaks the protocol, in the way that the text says."""


class TooLongError(MalformedError):
    """A head or a line is over its limit."""


class CutOffError(EOFError):
    """The peer ended a connection or a stream too early, in the way that the text says."""


class NoResponseError(CutOffError):
    """The origin's connection ended before any of its response. It may have acted on the request."""


class UnprocessedError(CutOffError):
    """An HTTP/2 origin has promised that it did not act on the request (RFC 9113 section 8.7)."""


def describe(error: BaseException) -> str:
    if isinstance(error, MalformedError | CutOffError):
        return str(error)
    if isinstance(error, ssl.SSLError) and "CERTIFICATE_REQUIRED" in (error.reason or ""):
        return "it asks for a client certificate, which can reach it only through --tunnel"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or 'the connection was closed'})"
    if isinstance(error, socket.gaierror):
        return f"its name cannot be resolved ({error.strerror})"
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else str(error)
    if isinstance(error, H2Error):
        return f"the HTTP/2 protocol was broken ({type(error).__name__})"
    return "the connection was closed early" if isinstance(error, EOFError) else "a message was malformed"
