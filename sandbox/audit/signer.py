"""The Ed25519 signature in a record's last line, which covers every line through the chain of hashes."""

import os
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sandbox.util import paths
from sandbox.util.errors import SandboxError

# Signed before the line, so that a signature made for a record can mean nothing else.
CONTEXT = b"sandbox record seal v1\n"
FIELD = b',"signature":"'
# A PKCS #8 Ed25519 key is this header and 32 random bytes (RFC 8410). Reading it by hand keeps the
# library's serialisation modules, which are slow to import, out of every run.
_PKCS8 = bytes.fromhex("302e020100300506032b657004220420")


def key_path() -> Path:
    return paths.state() / "seal-key.der"


class Signer:
    """This user's key, made at first use. It lies in the state folder, which no sandbox can see."""

    def __init__(self) -> None:
        path = key_path()
        if not path.exists():
            _make_key(path)
        content = path.read_bytes()
        if not content.startswith(_PKCS8) or len(content) != len(_PKCS8) + 32:
            raise SandboxError(
                f"the key {path} that seals records is damaged\n"
                "restore it, or remove it to have a new one made (older records then need `verify --key`)"
            )
        self._key = Ed25519PrivateKey.from_private_bytes(content[len(_PKCS8) :])
        self.public = self._key.public_key().public_bytes_raw().hex()

    def sign(self, line: bytes) -> bytes:
        """The line with the signature of all that it says added as its last field."""
        return line[:-1] + FIELD + self._key.sign(CONTEXT + line).hex().encode() + b'"}'


def _make_key(path: Path) -> None:
    draft = paths.make_private(path.parent) / f".draft-{os.urandom(8).hex()}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_PKCS8 + os.urandom(32))
            file.flush()
            os.fsync(file.fileno())
        # Of several first runs one link wins, and all of them then read that whole key.
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
