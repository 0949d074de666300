"""TLS interception: peeks at the ClientHello, and builds the contexts for the client's and the origin's side."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache

from sandbox.egress import ca, ca_bundle
from sandbox.egress.settings import CertificateAuthority

from .confinement import KEY_FILE
from .sockets import AsyncSocket

HANDSHAKE_RECORD = b"\x16\x03"
_ALPN_PROTOCOLS = ["h2", "http/1.1"]
_KEY_FILE_BYTES = 4096
key_file: int | None = None  # In a bare file system, the descriptor of `confinement.KEY_FILE`.


async def peek_client_hello(sock: AsyncSocket) -> bytes:
    """Return the body of the first handshake message, without consuming it."""
    data = b""
    while (message := _first_message(data)) is None:
        data = await sock.peek(len(data))
    return message


def _first_message(data: bytes) -> bytes | None:
    """Reassemble a message that may be fragmented over many records. Returns None if it is incomplete."""
    message = b""
    while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[3:5])):
        if not data.startswith(HANDSHAKE_RECORD):
            raise ValueError("the TLS handshake is malformed")
        message, data = message + data[5:end], data[end:]
        if len(message) >= 4 and len(message) >= (size := 4 + int.from_bytes(message[1:4])):
            return message[4:size]
    return None


@lru_cache(maxsize=256)
def server_context(signer: CertificateAuthority, host: str) -> ssl.SSLContext:
    """For the client's side: presents a certificate for `host` from the run's CA."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(_ALPN_PROTOCOLS)
    context.num_tickets = 0
    # A client that has stopped sending can still be answered. Before OpenSSL 3, that needs no option.
    context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    certificate, key = ca.issue(signer, host)
    if key_file is not None:
        os.lseek(key_file, 0, os.SEEK_SET)
        os.write(key_file, (certificate + key).encode().ljust(_KEY_FILE_BYTES, b"\n"))
        context.load_cert_chain(KEY_FILE)
        return context
    with _as_path(certificate) as certificate_path, _as_path(key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


@contextmanager
def _as_path(text: str) -> Iterator[str]:
    """The ssl module reads keys only from a path. A pipe keeps them off the disk."""
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb"):
        with open(write_fd, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{read_fd}"


@cache
def client_context(extra_ca_pem: str, http2: bool, system_cas: tuple[str, ...] = ()) -> ssl.SSLContext:
    """For the origin's side: verifies it against the CAs that are given, and those in the system's folder.

    That folder is read on demand, where all of `system_cas` take tens of milliseconds to parse.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(_ALPN_PROTOCOLS if http2 else _ALPN_PROTOCOLS[1:])
    context.set_ciphers("DEFAULT:@SECLEVEL=2")  # Python's own list lacks some that curl and browsers offer.
    context.load_verify_locations(capath=ca_bundle.SYSTEM_FOLDER)
    for certificate in system_cas:
        with suppress(ssl.SSLError, TypeError):  # A damaged one must not take the others with it.
            context.load_verify_locations(cadata=certificate)
    if extra_ca_pem:
        context.load_verify_locations(cadata=extra_ca_pem)
    return context
