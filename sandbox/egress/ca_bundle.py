"""Reads the CA certificates that origins are verified against, and builds trust stores from certificates."""

import binascii
import hashlib
import os
import re
import shlex
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.util.errors import PolicyError
from sandbox.util.text import say

# Debian and Alpine, Fedora, SUSE, then macOS.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
SYSTEM_FOLDER = "/etc/ssl/certs"
_HOST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
)
_PEM_BLOCK = r"(?s)-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----"
MAX_FILE_BYTES = 8 << 20


def system_bundle() -> str:
    found = next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)
    if found is None:
        import certifi

        return certifi.where()
    return found


def system_certificates() -> list[str]:
    """Each CA in the system's bundle or its folder, in PEM. One may have been added to either alone."""
    texts = []
    for path in (Path(system_bundle()), *Path(SYSTEM_FOLDER).glob("????????.[0-9]")):
        with suppress(OSError):
            texts.append(path.read_text("latin-1"))
    return list(dict.fromkeys(block[0] + "\n" for block in re.finditer(_PEM_BLOCK, "".join(texts), re.ASCII)))


def from_environment(environ: Mapping[str, str]) -> str:
    """The CAs that SSL_CERT_FILE and similar variables add to the system's, in PEM.

    They are read before the sandbox runs, because it may be able to write those files.
    """
    from sandbox.policy.config_files import ConfigFile  # The proxy imports this module, and needs no config.

    paths = [environ[name] for name in _HOST_VARIABLES if environ.get(name)]
    for folder in environ.get("SSL_CERT_DIR", "").split(":"):
        if folder and os.path.realpath(folder) != SYSTEM_FOLDER:
            paths += map(str, Path(folder).glob("????????.[0-9]"))
    texts = []
    for real, named in {os.path.realpath(path): path for path in paths}.items():
        with suppress(PolicyError):  # The host's tools ignore a stale variable too.
            # It is not protected, since a project's own packages may hold and upgrade it.
            file = (
                None
                if real in _SYSTEM_BUNDLES
                else ConfigFile.read(Path(named), MAX_FILE_BYTES, protect=False)
            )
            if file and file.suspect:
                say(
                    f"the CAs in {named} are not used, as a sandbox could have added one\n"
                    f"to use them: sandbox trust {shlex.quote(named)}"
                )
            elif file:
                texts.append(certificates_in(file.path, file.content))
    return "".join(texts)


def certificates_in(path: Path, content: bytes) -> str:
    """The certificates in a PEM file, and nothing else of it: such a file often holds a key too."""
    try:
        found = pem_to_der(content.decode("latin-1"))
    except ValueError as error:
        raise PolicyError(f"{path} is damaged: {error}") from None
    if not found:
        raise PolicyError(f"{path} holds no certificate in PEM form (-----BEGIN CERTIFICATE-----)")
    return "".join(map(_der_to_pem, found))


def java_store(certificates: str) -> bytes:
    """A JKS trust store, which every JVM reads without being given a password."""
    entries = []
    for number, der in enumerate(pem_to_der(certificates)):
        alias = b"%d" % number
        entries.append(
            struct.pack(f">IH{len(alias)}sQH5sI", 2, len(alias), alias, 0, 5, b"X.509", len(der)) + der
        )
    body = struct.pack(">III", 0xFEEDFEED, 2, len(entries)) + b"".join(entries)
    salted = "changeit".encode("utf-16-be") + b"Mighty Aphrodite" + body  # The format's own checksum.
    return body + hashlib.sha1(salted, usedforsecurity=False).digest()


def pem_to_der(text: str) -> list[bytes]:
    found = [binascii.a2b_base64(block) for block in re.findall(_PEM_BLOCK, text)]
    if any(der[:2] != b"\x30\x82" or int.from_bytes(der[2:4]) != len(der) - 4 for der in found):
        raise ValueError("a certificate in it is cut short or altered")
    return found


def _der_to_pem(der: bytes) -> str:
    lines = b"".join(binascii.b2a_base64(der[start : start + 48]) for start in range(0, len(der), 48))
    return f"-----BEGIN CERTIFICATE-----\n{lines.decode()}-----END CERTIFICATE-----\n"
