"""Sign a line of an audit log with Ed25519. Through the hash chain, that covers every earlier line."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.util import paths
from sandbox.util.errors import SandboxError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# Domain separation: this prefix is signed with the line, so the signature is valid for no other purpose.
CONTEXT = b"sandbox record seal v1\n"
SIGNATURE_FIELD = b',"signature":"'
# A PKCS #8 Ed25519 key is this header and 32 random bytes (RFC 8410). Parsing it here keeps the
# library's serialisation modules, which are slow to import, out of every run.
_PKCS8_HEADER = bytes.fromhex("302e020100300506032b657004220420")


def key_path() -> Path:
    return paths.state() / "seal-key.der"


class Signer:
    """This user's signing key, made at first use. It is in the state folder, which no sandbox can see."""

    def __init__(self) -> None:
        path = key_path()
        if not path.exists():
            _make_key(path)
        content = path.read_bytes()
        if not content.startswith(_PKCS8_HEADER) or len(content) != len(_PKCS8_HEADER) + 32:
            raise SandboxError(
                f"the key {path} that seals records is damaged\n"
                "restore it, or remove it to have a new one made (older records then need `verify --key`)"
            )
        self._seed = content[len(_PKCS8_HEADER) :]

    @cached_property
    def _key(self) -> "Ed25519PrivateKey":
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return Ed25519PrivateKey.from_private_bytes(self._seed)

    @cached_property
    def public(self) -> str:
        return self._key.public_key().public_bytes_raw().hex()

    def sign(self, line: bytes) -> bytes:
        """Return the JSON line with its signature added as the last field."""
        return line[:-1] + SIGNATURE_FIELD + self._key.sign(CONTEXT + line).hex().encode() + b'"}'


def _make_key(path: Path) -> None:
    temporary = paths.make_private(path.parent) / f".draft-{os.urandom(8).hex()}"
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_PKCS8_HEADER + os.urandom(32))
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link never replaces a key. If first runs race, all read the winner's whole key.
        with suppress(FileExistsError):
            os.link(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
