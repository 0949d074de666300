"""Putting real secrets into requests in place of their stand-ins, and taking them out of responses."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mitmproxy.http import Headers

from sandbox.egress.settings import Secret
from sandbox.policy.rules import parse_rule

from . import limits
from .enforcer import ProxyError

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}


def for_host(secrets: Sequence[Secret], host: str, port: int) -> list[Secret]:
    return [
        secret
        for secret in secrets
        if any(rule.names(host) and rule.port in (None, port) for rule in map(parse_rule, secret.hosts))
    ]


class SecretInjector:
    """For one request to a host that may have these secrets."""

    def __init__(self, secrets: Sequence[Secret]) -> None:
        self._secrets = secrets
        self._back = {secret.value.encode(): secret.placeholder.encode() for secret in secrets}
        self.used: dict[str, None] = {}
        self._held = b""
        self._bits = 0

    def put_in(self, headers: Headers) -> None:
        headers.fields = tuple((name, self._real_header(value)) for name, value in headers.fields)
        wanted = [name.strip() for name in headers.get("accept-encoding", "").lower().split(",")]
        readable = [name for name in wanted if name.partition(";")[0] in _WINDOW_BITS]
        headers["accept-encoding"] = ", ".join(readable) or "identity"

    def take_out(self, headers: Headers) -> None:
        headers.fields = tuple((name, self._hidden(value)) for name, value in headers.fields)

    def begin_body(self, headers: Headers) -> None:
        coding = headers.get("content-encoding", "identity").strip().lower()
        if coding in _WINDOW_BITS:
            self._bits = _WINDOW_BITS[coding]
            self._unpacker, self._packer = (
                zlib.decompressobj(self._bits),
                zlib.compressobj(1, wbits=self._bits),
            )
        elif coding not in ("identity", ""):
            raise ProxyError(502, "the response has an encoding in which we cannot look for secrets")
        if self._bits or any(len(real) != len(placeholder) for real, placeholder in self._back.items()):
            headers.pop("content-length", None)

    def body(self, data: bytes) -> Iterator[bytes]:
        """The next pieces of the response. No data means the end."""
        if not self._bits:
            yield self._filtered(data) if data else self._held
        elif not data:
            yield self._packer.compress(self._filtered(self._unpacker.flush()) + self._held)
            yield self._packer.flush()
        while self._bits and data:  # A little at a time, as a small input may unpack to any size.
            try:
                plain = self._unpacker.decompress(data, limits.PIECE)
            except zlib.error:
                raise ValueError from None
            data = self._unpacker.unconsumed_tail
            if self._unpacker.eof:
                data, self._unpacker = self._unpacker.unused_data, zlib.decompressobj(self._bits)
            yield self._packer.compress(self._filtered(plain)) + self._packer.flush(zlib.Z_SYNC_FLUSH)

    def _filtered(self, data: bytes) -> bytes:
        """Only an ending that could be the start of a secret is held back, so that events stay prompt."""
        data = self._hidden(self._held + data)
        first = max(0, len(data) - max(map(len, self._back)) + 1)
        starts = (at for at in range(first, len(data)) if any(v.startswith(data[at:]) for v in self._back))
        cut = next(starts, len(data))
        self._held = data[cut:]
        return data[:cut]

    def _hidden(self, data: bytes) -> bytes:
        for real in sorted(self._back, key=len, reverse=True):
            data = data.replace(real, self._back[real])
        return data

    def _real_header(self, value: bytes) -> bytes:
        if basic := re.fullmatch(rb"(?i)(basic +)(\S+)", value):
            with suppress(ValueError):
                login = b64decode(basic[2], validate=True)
                if (real := self._real(login)) != login:
                    self._back[b64encode(real)] = basic[2]
                    return basic[1] + b64encode(real)
        return self._real(value)

    def _real(self, text: bytes) -> bytes:
        for secret in self._secrets:
            if secret.placeholder.encode() in text:
                self.used[secret.name] = None
                text = text.replace(secret.placeholder.encode(), secret.value.encode())
        return text
