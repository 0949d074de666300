"""Makes Chromium trust the run's CA. On Linux it reads no CA file, but only the user's NSS database.

Its CACertificates policy would be simpler, but the headless shell that Playwright runs ignores policies.
"""

import hashlib
from collections.abc import Iterable
from contextlib import closing, suppress

DATABASE = "cert9.db"
# NSS has a column for each PKCS #11 attribute, named by its number.
_COLUMNS = {
    "class": "a0",
    "token": "a1",
    "private": "a2",
    "label": "a3",
    "value": "a11",
    "certificate_type": "a80",
    "issuer": "a81",
    "serial": "a82",
    "email": "ace534352",
    "subject": "a101",
    "key_id": "a102",
    "server_auth": "ace536358",
    "client_auth": "ace536359",
    "code_signing": "ace53635a",
    "email_protection": "ace53635b",
    "step_up": "ace536360",
    "sha1": "ace5363b4",
}
_CERTIFICATE, _TRUST, _X509 = (number.to_bytes(4) for number in (1, 0xCE534353, 0))
_TRUSTED_ISSUER, _NOT_TRUSTED_BY_ITSELF = (number.to_bytes(4) for number in (0xCE534352, 0xCE534353))


def home_files(folder: str) -> dict[str, bytes]:
    """Have NSS open the database in `folder` too. This is the same for every run, so runs can share a home."""
    modules = (
        "library=\nname=NSS Internal PKCS #11 Module\nparameters=\nNSS=Flags=internal,critical\n\n"
        "library=libsoftokn3.so\nname=sandbox\n"
        f"parameters=configdir='sql:{folder}' flags=readOnly,noKeyDB\n\n"
    )
    return {".pki/nssdb/pkcs11.txt": modules.encode()}


def database(certificates: Iterable[bytes]) -> dict[str, bytes]:
    """The file, by its name, that trusts these DER certificates for TLS servers. Python may lack SQLite."""
    try:
        import sqlite3
    except ImportError:
        return {}
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY, {', '.join(_COLUMNS.values())})")
        rows = (row for der in certificates for row in _rows(der))
        db.executemany(
            f"INSERT INTO nssPublic VALUES (?{', ?' * len(_COLUMNS)})",
            ((number, *map(row.get, _COLUMNS)) for number, row in enumerate(rows, 1)),
        )
        return {DATABASE: db.serialize()}


def _rows(der: bytes) -> list[dict[str, bytes]]:
    """A certificate's row and that of its trust, or none if it is malformed."""
    with suppress(IndexError, ValueError):
        fields = _members(_members(der)[0])
        serial, _, issuer, _, subject, *_ = fields[fields[0][0] == 0xA0 :]  # The version is optional.
        digest = hashlib.sha1(der, usedforsecurity=False).digest()
        both = {"token": b"\1", "private": b"\0", "issuer": issuer, "serial": serial}
        both["label"] = digest.hex().encode()
        other_uses = dict.fromkeys(
            ("client_auth", "code_signing", "email_protection"), _NOT_TRUSTED_BY_ITSELF
        )
        certificate = {"value": der, "certificate_type": _X509, "subject": subject, "key_id": digest}
        trust = {"server_auth": _TRUSTED_ISSUER, "step_up": b"\0", "sha1": digest}
        return [{"class": _CERTIFICATE} | both | certificate, {"class": _TRUST} | both | trust | other_uses]
    return []


def _members(sequence: bytes) -> list[bytes]:
    """Of a DER sequence, each with its tag and length."""
    members, rest = [], sequence[_bounds(sequence)[0] :]
    while rest:
        end = _bounds(rest)[1]
        members.append(rest[:end])
        rest = rest[end:]
    return members


def _bounds(der: bytes) -> tuple[int, int]:
    """Where the content of the first value starts and ends."""
    if der[1] < 0x80:
        return 2, 2 + der[1]
    start = 2 + (der[1] & 0x7F)
    return start, start + int.from_bytes(der[2:start])
