"""Clients that send audit log lines to a collector, by syslog (RFC 5424) or OTLP/HTTP.

Each message holds the line exactly as it was written, so a collector's copy can be verified too.
"""

import json
import os
import select
import socket
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import SplitResult, urlsplit

from sandbox.util import version

if TYPE_CHECKING:
    import ssl

_TIMEOUT_SECONDS = 10
_LOG_AUDIT, _WARNING, _INFORMATIONAL = 13, 4, 6  # RFC 5424's facility and severities.
_MAX_DATAGRAM_BYTES = 65_000
# The event fields that are repeated as attributes, for a collector to index.
_OTLP_ATTRIBUTES = "run seq type verdict protocol host port method status call tool".split()


class RejectedError(Exception):
    """The collector has refused these lines permanently, so they are not retried."""


class CollectorClient(Protocol):
    def send(self, lines: list[bytes]) -> None:
        """Deliver the lines. After an OSError they may be sent again."""

    def close(self) -> None: ...


def create_client(url: str, headers: Mapping[str, str], ca: str | None) -> CollectorClient:
    parts = urlsplit(url)
    return SyslogClient(parts, ca) if parts.scheme.startswith("syslog") else OtlpClient(parts, headers, ca)


def redact_url(url: str) -> str:
    """Return the URL without its path and query, which may hold a token."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc or parts.path}"


def _tls_context(ca: str | None) -> "ssl.SSLContext":
    import ssl

    return ssl.create_default_context(cafile=ca)


def syslog_message(line: bytes) -> bytes:
    """Put an RFC 5424 header before the line."""
    event = json.loads(line)
    priority = _LOG_AUDIT * 8 + (_WARNING if event.get("verdict") == "deny" else _INFORMATIONAL)
    machine = "".join(c for c in os.uname().nodename if "!" <= c <= "~") or "-"
    return (
        f"<{priority}>1 {event['time']} {machine} sandbox {event['run']} {event['type']} - ".encode() + line
    )


class SyslogClient:
    def __init__(self, url: SplitResult, ca: str | None) -> None:
        self._url, self._ca = url, ca
        self._transport = url.scheme.removeprefix("syslog+")
        self._socket: socket.socket | None = None

    def send(self, lines: list[bytes]) -> None:
        if self._socket and self._socket.type == socket.SOCK_STREAM and _peer_has_closed(self._socket):
            # A write to a connection that the peer has closed would seem to succeed, and be lost.
            self.close()
        self._socket = connection = self._socket or self._connect()
        messages = map(syslog_message, lines)
        if connection.type == socket.SOCK_STREAM:
            # Octet-counting framing (RFC 6587, RFC 5425): no byte in a message can start another.
            connection.sendall(b"".join(b"%d %s" % (len(message), message) for message in messages))
        else:
            for message in messages:
                connection.send(message[:_MAX_DATAGRAM_BYTES])

    def close(self) -> None:
        if connection := self._socket:
            self._socket = None
            with connection:
                if connection.type == socket.SOCK_STREAM:
                    # Read what is pending: closing with unread data sends a reset, which loses unsent lines.
                    _peer_has_closed(connection)

    def _connect(self) -> socket.socket:
        host, port = self._url.hostname, self._url.port or (6514 if self._transport == "tls" else 514)
        if self._transport in ("tcp", "tls"):
            connection = socket.create_connection((host, port), _TIMEOUT_SECONDS)
            if self._transport == "tls":
                connection = _tls_context(self._ca).wrap_socket(connection, server_hostname=host)
            return connection
        address: Any = self._url.path
        family = socket.AF_UNIX
        if self._transport == "udp":
            # UDP cannot tell which of a name's addresses has a listener, so prefer the likelier: IPv4.
            family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        connection = socket.socket(family, socket.SOCK_DGRAM)
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect(address)
        return connection


def _peer_has_closed(connection: socket.socket) -> bool:
    if not select.select([connection], [], [], 0)[0]:
        return False
    connection.settimeout(0.001)
    try:
        return not connection.recv(4096)
    except OSError as error:
        return not isinstance(error, TimeoutError)  # TLS had only a session ticket to read.
    finally:
        connection.settimeout(_TIMEOUT_SECONDS)


def otlp_request(lines: list[bytes]) -> dict[str, Any]:
    """Build an ExportLogsServiceRequest in OTLP's JSON encoding."""
    resource = {
        "service.name": "sandbox",
        "service.version": version.VERSION,
        "host.name": os.uname().nodename,
    }
    logs = {"scope": {"name": "sandbox"}, "logRecords": [_log_record(line) for line in lines]}
    return {"resourceLogs": [{"resource": {"attributes": _attributes(resource)}, "scopeLogs": [logs]}]}


def _log_record(line: bytes) -> dict[str, Any]:
    event = json.loads(line)
    denied = event.get("verdict") == "deny"
    return {
        "timeUnixNano": str(round(datetime.fromisoformat(event["time"]).timestamp() * 1e6) * 1000),
        "severityNumber": 13 if denied else 9,
        "severityText": "WARN" if denied else "INFO",
        "body": {"stringValue": line.decode()},
        "attributes": _attributes({f"sandbox.{name}": event.get(name) for name in _OTLP_ATTRIBUTES}),
    }


def _attributes(values: Mapping[str, object]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _any_value(value)} for key, value in values.items() if value is not None]


def _any_value(value: object) -> dict[str, str]:
    # A collector may refuse the whole batch over one string that is not valid UTF-8.
    text = str(value).encode(errors="replace").decode()
    return {"intValue" if type(value) is int else "stringValue": text}


class OtlpClient:
    def __init__(self, url: SplitResult, headers: Mapping[str, str], ca: str | None) -> None:
        from http.client import HTTPConnection, HTTPSConnection

        self._target = (url.path if url.path.strip("/") else "/v1/logs") + (url.query and f"?{url.query}")
        self._headers = {**headers, "Content-Type": "application/json"}
        self._connection = (
            HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=_tls_context(ca))
            if url.scheme == "https"
            else HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
        )

    def send(self, lines: list[bytes]) -> None:
        from http.client import HTTPException

        if self._connection.sock and _peer_has_closed(self._connection.sock):
            self.close()
        try:
            self._connection.request(
                "POST", self._target, json.dumps(otlp_request(lines)).encode(), self._headers
            )
            response = self._connection.getresponse()
            response.read(1 << 16)
        except HTTPException:
            raise OSError("it does not answer in HTTP") from None
        if not response.isclosed():
            self.close()
        if response.status in (429, 502, 503, 504):  # The statuses that OTLP calls retryable.
            raise OSError(f"it answers {response.status}")
        # A redirect is not followed, since that would send the credentials in the headers elsewhere.
        if not 200 <= response.status < 300:
            raise RejectedError(f"it answers {response.status}")

    def close(self) -> None:
        self._connection.close()
