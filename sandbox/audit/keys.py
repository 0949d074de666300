"""The public keys that `verify` trusts. A key is a hexadecimal string, as in the log's `end` event."""

import re

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sandbox.audit import signer
from sandbox.policy.files import read_small
from sandbox.util.errors import SandboxError

_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")


def as_pem(key: str) -> str:
    public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
    return public.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    ).decode()


def load(argument: str) -> set[str]:
    """Return the keys that a `--key` argument names: one key in hexadecimal, or the path of a PEM file."""
    if re.fullmatch("[0-9a-fA-F]{64}", argument.strip()):
        return {argument.strip().lower()}
    blocks = _PEM.findall(read_small(argument).decode("utf-8-sig", "replace"))
    try:
        keys = [serialization.load_pem_public_key(block.encode()) for block in blocks]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    if found := {key.public_bytes_raw().hex() for key in keys if isinstance(key, Ed25519PublicKey)}:
        return found
    raise SandboxError(
        f"{argument} holds no Ed25519 public key as PEM text in UTF-8\n"
        "`sandbox verify --show-key` prints one, on the machine that made the record"
    )


def default_trusted() -> set[str]:
    """Return this user's own key, if there is one yet."""
    return {signer.Signer().public} if signer.key_path().exists() else set()
