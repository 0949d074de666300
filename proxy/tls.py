"""Both ends of inspection: the certificates that we show, and whom we trust for origins."""

import glob
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

from mitmproxy.tls import ClientHello

from sandbox.egress import ca, ca_bundle
from sandbox.egress.settings import CertificateAuthority

from .sockets import AsyncSocket

HANDSHAKE = b"\x16\x03"
PROTOCOLS = ["h2", "http/1.1"]


class Hello(NamedTuple):
    name: str | None
    protocols: list[bytes]


async def peek_hello(sock: AsyncSocket) -> Hello:
    data = b""
    while (message := _first_message(data)) is None:
        data = await sock.peek(len(data))
    return parse_hello(message)


def parse_hello(message: bytes) -> Hello:
    try:
        hello = ClientHello(message)
        names = [body for kind, body in hello.extensions if kind == 0]
        # A name that we cannot read, or a second one, may be the one that the origin goes by.
        if len(names) != (hello.sni is not None):
            raise ValueError
        return Hello(hello.sni, hello.alpn_protocols)
    except Exception:  # The parser is generated code, with errors of many types.
        raise ValueError("the TLS handshake is malformed") from None


def _first_message(data: bytes) -> bytes | None:
    """A handshake message may be spread over many records."""
    message = b""
    while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[3:5])):
        if not data.startswith(HANDSHAKE):
            raise ValueError("the TLS handshake is malformed")
        message, data = message + data[5:end], data[end:]
        if len(message) >= 4 and len(message) >= (size := 4 + int.from_bytes(message[1:4])):
            return message[4:size]
    return None


@lru_cache(maxsize=256)
def facing_client(signer: CertificateAuthority, host: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(PROTOCOLS)
    context.num_tickets = 0
    certificate, key = ca.issue(signer, host)
    with _as_path(certificate) as public, _as_path(key) as private:
        context.load_cert_chain(public, private)
    return context


@contextmanager
def _as_path(text: str) -> Iterator[str]:
    """The library reads keys only from a path. A pipe keeps them off the disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"


@cache
def facing_origin(trusted: str, http2: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(PROTOCOLS if http2 else PROTOCOLS[1:])
    # A folder of hashed names is read on demand. A bundle is parsed whole, in tens of milliseconds.
    if next(glob.iglob(f"{ca_bundle.SYSTEM_FOLDER}/*.0"), None):
        context.load_verify_locations(capath=ca_bundle.SYSTEM_FOLDER)
    else:
        context.load_verify_locations(ca_bundle.system_bundle())
    if trusted:
        context.load_verify_locations(cadata=trusted)
    return context
