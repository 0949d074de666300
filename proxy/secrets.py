"""Injects real secrets into request headers in place of their placeholders, and redacts them from responses."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mitmproxy.http import Headers

from sandbox.egress.settings import Secret

from . import limits
from .enforcer import ProxyError

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}


class SecretInjector:
    """For one request and its response. `checks.secrets_for` chooses the secrets."""

    def __init__(self, secrets: Sequence[Secret]) -> None:
        self._secrets = secrets
        self._placeholders = {secret.value.encode(): secret.placeholder.encode() for secret in secrets}
        self.used: dict[str, None] = {}
        self._tail = b""
        self._window_bits = 0

    def inject(self, headers: Headers) -> None:
        """Also limits Accept-Encoding to what `redact_body` can decode."""
        headers.fields = tuple((name, self._inject_header(value)) for name, value in headers.fields)
        accepted = [name.strip() for name in headers.get("accept-encoding", "").lower().split(",")]
        readable = [name for name in accepted if name.partition(";")[0] in _WINDOW_BITS]
        headers["accept-encoding"] = ", ".join(readable) or "identity"

    def redact(self, headers: Headers) -> None:
        headers.fields = tuple((name, self._redact_bytes(value)) for name, value in headers.fields)

    def begin_body(self, headers: Headers) -> None:
        """Refuse a body that cannot be searched, and drop a Content-Length that redaction could falsify."""
        coding = headers.get("content-encoding", "identity").strip().lower()
        if coding in _WINDOW_BITS:
            self._window_bits = _WINDOW_BITS[coding]
            self._decompressor, self._compressor = (
                zlib.decompressobj(self._window_bits),
                zlib.compressobj(1, wbits=self._window_bits),
            )
        elif coding not in ("identity", ""):
            raise ProxyError(502, "the response has an encoding in which we cannot look for secrets")
        if self._window_bits or any(
            len(real) != len(placeholder) for real, placeholder in self._placeholders.items()
        ):
            headers.pop("content-length", None)

    def redact_body(self, data: bytes) -> Iterator[bytes]:
        """Yield the redacted pieces of the response. Empty `data` marks its end."""
        if not self._window_bits:
            yield self._redact_chunk(data) if data else self._tail
        elif not data:
            yield self._compressor.compress(self._redact_chunk(self._decompressor.flush()) + self._tail)
            yield self._compressor.flush()
        # Bounded steps, against a decompression bomb.
        while self._window_bits and data:
            try:
                plain = self._decompressor.decompress(data, limits.MAX_READ_BYTES)
            except zlib.error:
                raise ValueError from None
            data = self._decompressor.unconsumed_tail
            if self._decompressor.eof:
                data, self._decompressor = (
                    self._decompressor.unused_data,
                    zlib.decompressobj(self._window_bits),
                )
            yield self._compressor.compress(self._redact_chunk(plain)) + self._compressor.flush(
                zlib.Z_SYNC_FLUSH
            )

    def _redact_chunk(self, data: bytes) -> bytes:
        """A secret may span chunks. Only a tail that could start one is held back, so streams stay prompt."""
        data = self._redact_bytes(self._tail + data)
        first = max(0, len(data) - max(map(len, self._placeholders)) + 1)
        starts = (
            at for at in range(first, len(data)) if any(v.startswith(data[at:]) for v in self._placeholders)
        )
        cut = next(starts, len(data))
        self._tail = data[cut:]
        return data[:cut]

    def _redact_bytes(self, data: bytes) -> bytes:
        for real in sorted(self._placeholders, key=len, reverse=True):
            data = data.replace(real, self._placeholders[real])
        return data

    def _inject_header(self, value: bytes) -> bytes:
        if basic := re.fullmatch(rb"(?i)(basic +)(\S+)", value):
            with suppress(ValueError):
                login = b64decode(basic[2], validate=True)
                if (real := self._inject_bytes(login)) != login:
                    self._placeholders[b64encode(real)] = basic[2]
                    return basic[1] + b64encode(real)
        return self._inject_bytes(value)

    def _inject_bytes(self, text: bytes) -> bytes:
        for secret in self._secrets:
            if secret.placeholder.encode() in text:
                self.used[secret.name] = None
                text = text.replace(secret.placeholder.encode(), secret.value.encode())
        return text
