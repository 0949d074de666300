"""Injects real secrets into a request in place of their placeholders, and redacts them from responses."""

import json
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from urllib.parse import quote

from mitmproxy.http import Headers, Request, Response

from sandbox.egress.settings import Secret
from sandbox.policy import hostnames

from . import checks, limits
from .access_log import TransferOutcome
from .enforcer import Enforcer
from .errors import MalformedError, ProxyError

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_ORDINARY_HEADER = re.compile(rb"(?i)host|user-agent|connection|transfer-encoding|(accept|content)(-.*)?")
_SAFE_IN_PATH = "!$&'()*+,=:@"


@cache
def _spellings(value: str) -> set[bytes]:
    """A value as servers echo it: plain, in JSON, or percent-encoded once or twice by the usual encoders."""
    once = {quote(value, safe) for safe in ("", "/", "!*'()", _SAFE_IN_PATH, _SAFE_IN_PATH + "/;?#")}
    once |= {text.replace("%20", "+") for text in once}
    encoded = once | {quote(text, safe) for text in once for safe in ("", "/")}
    encoded |= {re.sub("%(25)?..", lambda escape: escape[0].lower(), text) for text in encoded}
    in_json = json.dumps(value)[1:-1]
    return {text.encode() for text in (value, in_json, in_json.replace("/", "\\/"), *encoded)}


class SecretInjector:
    """For one request and its response. `checks.secrets_for` chooses the secrets."""

    def __init__(self, secrets: Sequence[Secret], redact_only: bool = False) -> None:
        self._secrets = () if redact_only else secrets
        self._placeholders = {
            spelling: secret.placeholder.encode()
            for secret in secrets
            for spelling in _spellings(secret.value)
        }
        self.used: dict[str, None] = {}
        self._tail = b""
        self._window_bits = 0

    def inject(self, headers: Headers) -> None:
        """Also limits Accept-Encoding to what `redact_body` can decode."""
        headers.fields = tuple((name, self._inject_header(value)) for name, value in headers.fields)
        accepted = [name.strip() for name in headers.get("accept-encoding", "").lower().split(",")]
        readable = [name for name in accepted if name.partition(";")[0] in _WINDOW_BITS]
        headers["accept-encoding"] = ", ".join(readable) or "identity"

    def inject_into_url(self, target: bytes) -> bytes:
        """Only the secrets that the user has let into URLs, which servers log and echo far more than headers."""
        path, mark, query = target.partition(b"?")
        for secret in self._secrets:
            if secret.in_url and (placeholder := secret.placeholder.encode()) in target:
                self.used[secret.name] = None
                in_path, in_query = (quote(secret.value, safe).encode() for safe in (_SAFE_IN_PATH, ""))
                path, query = path.replace(placeholder, in_path), query.replace(placeholder, in_query)
        return path + mark + query

    @property
    def longest(self) -> int:
        return max(map(len, self._placeholders), default=0)

    def redact_head(self, response: Response) -> None:
        response.data.reason = self.redact_bytes(response.data.reason)
        self.redact(response.headers)

    def redact(self, headers: Headers) -> None:
        headers.fields = tuple(
            (self.redact_bytes(name), self.redact_bytes(value)) for name, value in headers.fields
        )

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
            yield self.redact_piece(data, is_last=not data)
        elif not data:
            yield self._compressor.compress(self.redact_piece(self._decompressor.flush(), is_last=True))
            yield self._compressor.flush()
        # Bounded steps, against a decompression bomb.
        while self._window_bits and data:
            try:
                plain = self._decompressor.decompress(data, limits.MAX_READ_BYTES)
            except zlib.error:
                raise MalformedError("its response cannot be decompressed, to look for secrets") from None
            data = self._decompressor.unconsumed_tail
            if self._decompressor.eof:
                data, self._decompressor = (
                    self._decompressor.unused_data,
                    zlib.decompressobj(self._window_bits),
                )
            yield self._compressor.compress(self.redact_piece(plain)) + self._compressor.flush(
                zlib.Z_SYNC_FLUSH
            )

    def redact_piece(self, data: bytes, is_last: bool = False) -> bytes:
        """A secret may span chunks. Only a tail that could start one is held back, so streams stay prompt."""
        data, values = self._tail + data, self._placeholders
        cut = len(data)
        for at in () if is_last else range(max(0, len(data) - self.longest + 1), len(data)):
            rest = data[at:]
            could_start = any(value.startswith(rest) and value != rest for value in values)
            # One that is already whole must not be cut in two.
            if could_start and not any(
                value in data[max(0, at - len(value) + 1) : at + len(value) - 1] for value in values
            ):
                cut = at
                break
        self._tail = data[cut:]
        return self.redact_bytes(data[:cut])

    def redact_bytes(self, data: bytes) -> bytes:
        for real in sorted(self._placeholders, key=len, reverse=True):
            data = data.replace(real, self._placeholders[real])
        return data

    def _inject_header(self, value: bytes) -> bytes:
        if basic := checks.BASIC_CREDENTIALS.fullmatch(value):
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


class WithheldHeaders:
    """Keeps the real tokens that our own code sends, as to an MCP server, from addons and the capture."""

    def __init__(self, headers: Headers, destination: checks.Destination) -> None:
        self._destination = destination
        self._values = {
            b"withheld-%d" % number: value
            for number, (name, value) in enumerate(headers.fields)
            if not _ORDINARY_HEADER.fullmatch(name)
        }
        headers.fields = tuple(
            (name, mask if (mask := b"withheld-%d" % number) in self._values else value)
            for number, (name, value) in enumerate(headers.fields)
        )

    def restore(self, headers: Headers, destination: checks.Destination) -> None:
        """Not if an addon has sent the request elsewhere."""
        if destination == self._destination:
            headers.fields = tuple((name, self._values.get(value, value)) for name, value in headers.fields)


class PlaceholderWatch:
    """Reports each placeholder that one request sends as it is. The origin would only say that the key is wrong."""

    def __init__(self, enforcer: Enforcer, destination: checks.Destination, outcome: TransferOutcome) -> None:
        self._secrets, self._launcher = enforcer.settings.secrets, enforcer.launcher
        self._destination, self._outcome = destination, outcome
        self._is_local = bool(self._secrets) and checks.is_local(enforcer.settings, destination)
        self._tail = b""

    def check_head(self, request: Request) -> None:
        if self._secrets:
            url, headers = checks.searchable_head(request)
            self._check(url, "URL")
            self._check(headers, "headers")

    def check_body(self, data: bytes) -> None:
        if self._secrets:
            self._check(data := self._tail + data, "body")
            self._tail = data[-max(len(secret.placeholder) for secret in self._secrets) :]

    def _check(self, data: bytes, part: str) -> None:
        for secret in self._secrets:
            if secret.placeholder.encode() in data:
                self._outcome.unreplaced += [secret.name] * (secret.name not in self._outcome.unreplaced)
                if part == "body" and secret.name not in self._outcome.misused:
                    self._outcome.misused += checks.misused([secret], self._destination.host, data)
                target = hostnames.join_authority(*self._destination[1:])
                self._launcher.warn(
                    f"the placeholder for {secret.name} went to {target} unreplaced, in a request's {part}: "
                    + self._reason(secret, part)
                )

    def _reason(self, secret: Secret, part: str) -> str:
        if not checks.secrets_for([secret], self._destination._replace(scheme="https")):
            unreachable = "" if secret.value else ", which no allow rule names"
            return f"it is a secret only for {', '.join(secret.hosts) or 'no host'}{unreachable}"
        if not checks.secrets_for([secret], self._destination, self._is_local):
            reason = "a secret is sent only over TLS, or to a port of the host's loopback that it names"
            hint = f"\nto send it there: --secret {secret.name}@localhost:{self._destination.port}"
            return reason + hint * self._is_local
        if self._outcome.observed and part != "body":
            return (
                "a secret goes only into requests that an allow rule covers, and this one was only observed"
            )
        if secret.scope and part == "headers":
            return f"it is a secret only for some requests there, such as '{secret.scope[0]}'"
        hint = f"\nto put it into paths and queries too: --secret-in-url {secret.name}"
        return "a secret goes only into the values of headers" + hint * (part == "URL")
