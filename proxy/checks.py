"""The proxy's stateless checks, grouped by the part of a connection that they examine. Nothing here does I/O.

Malformed input raises ValueError. Well-formed input gets a Verdict, which `enforcer.py` logs and acts on.
Matching a host, path or address against the rules is in `sandbox.policy.matcher`.
"""

import re
from base64 import b64decode
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from mitmproxy.http import Headers, Request
from mitmproxy.tls import ClientHello

from sandbox.egress.settings import ProxySettings, Secret
from sandbox.policy import hostnames
from sandbox.policy.matcher import Rules, Verdict, is_host_loopback
from sandbox.policy.rules import SCHEME_PORTS, parse_rule

from . import messages
from .errors import MalformedError
from .messages import list_items

BASIC_CREDENTIALS = re.compile(rb"(?i)(basic +)(\S+)")
_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]{0,31}")
_REQUEST_TARGET = re.compile(rb"\*|/[^\x00-\x20\x7f#]*")
is_token = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+").fullmatch
_LENGTH = re.compile(rb"0|[1-9][0-9]{0,17}")
_CR_LF_NUL = re.compile(rb"[\r\n\0]")
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")
_SCHEME_AND_HOST = re.compile(rb"^[A-Za-z]+://[^/?]*")
_PROXY_FIELDS = frozenset(
    {b"proxy-connection", b"proxy-authorization", b"proxy-authenticate", b"proxy-authentication-info"}
)
# RFC 9110 section 7.6.1. Alt-Svc is not among them, but would send the client to ports that no rule allows.
_HOP_BY_HOP = _PROXY_FIELDS | {
    *(b"connection", b"keep-alive", b"te", b"transfer-encoding", b"upgrade", b"http2-settings", b"alt-svc")
}
_FRAMING_AND_ROUTING = frozenset({b"content-length", b"host"})
_METHOD_OVERRIDES = frozenset({b"x-http-method-override", b"x-http-method", b"x-method-override"})
_PATH_OVERRIDES = frozenset({b"x-original-url", b"x-rewrite-url", b"x-original-uri", b"x-override-url"})
# RFC 9110 section 6.5.1: nothing that frames, routes or authenticates a request, or says how to read its content.
_FORBIDDEN_TRAILERS = (_HOP_BY_HOP | _FRAMING_AND_ROUTING | _METHOD_OVERRIDES | _PATH_OVERRIDES).union(
    (b"authorization", b"cookie", b"content-type", b"content-encoding", b"content-range"),
    (b"trailer", b"expect", b"destination", b"forwarded", b"x-forwarded-host"),
)
_MAX_METHODS_AND_PATHS = 8
_AS_HYPHENS = bytes.maketrans(b"_.", b"--")


class Destination(NamedTuple):
    """The origin that a request is for. The host is normalised."""

    scheme: str
    host: str
    port: int


# 1. The target: where the client asks to go.


def validate_target(name: str, port: int | None) -> tuple[str, int]:
    """Normalise a CONNECT or SOCKS5 target.

    Blocks allowlist bypass by a name that the rules and the resolver would read differently, such as
    `0x7f000001` or one with a NUL in it.
    """
    if not port or not 0 < port < 65536:
        raise ValueError
    return hostnames.normalise(name), port


def destination_of(request: Request) -> Destination:
    """The same for a request that comes without CONNECT, and names its target in an absolute URL."""
    name, port = hostnames.split_authority(request.data.authority.decode())
    return validate_destination(request.scheme, name, port)


def validate_destination(scheme: str, name: str, port: int | None) -> Destination:
    if scheme not in ("http", "https"):
        raise MalformedError("its URL is not an absolute one for http or https")
    return Destination(scheme, *validate_target(name, port or SCHEME_PORTS[scheme]))


# 2. The first bytes: a TLS ClientHello, or a protocol that the proxy cannot read.


def parse_client_hello(message: bytes) -> tuple[str | None, list[bytes]]:
    """Return the SNI and the ALPN protocols.

    Blocks domain fronting by an unreadable or second SNI, which may be the one that the origin acts on.
    """
    try:
        hello = ClientHello(message)
        sni_extensions = [body for kind, body in hello.extensions if kind == 0]
        if len(sni_extensions) != (hello.sni is not None):
            raise ValueError
        return hello.sni, hello.alpn_protocols
    except Exception:  # The parser is generated code, with errors of many types.
        raise ValueError from None


def sni_matches(sni: str | None, host: str) -> bool:
    """Block domain fronting: an SNI must match the CONNECT target, whether or not the TLS is inspected."""
    return not sni or _same_host(sni, host)


def check_uninspected(rules: Rules, host: str, port: int, has_addons: bool = False) -> Verdict:
    """Block bypass of addons and of method and path rules: bytes pass unread only where none needs them read."""
    return rules.uninspected(host, port, has_addons)


# 3. HTTP framing. These block request smuggling: bytes that the origin takes for a request, and we do not.


def validate_request(request: Request) -> None:
    """Reject a request, HTTP/1 or HTTP/2, that two parsers might frame or split differently."""
    if not _METHOD.fullmatch(request.data.method):
        raise MalformedError("its method is malformed")
    if not _REQUEST_TARGET.fullmatch(request.data.path):
        raise MalformedError(
            "its path does not start with a slash, or has a space, a control character or a #"
        )
    _validate_fields(request.headers)
    framing = [
        (name, value)
        for field, value in request.headers.fields
        if (name := field.lower()) in (b"content-length", b"transfer-encoding")
    ]
    if len(framing) > 1:
        raise MalformedError("it has more than one Content-Length or Transfer-Encoding")
    for name, value in framing:
        if name == b"content-length" and not _LENGTH.fullmatch(value):
            raise MalformedError("its Content-Length is not a plain number")
        if name == b"transfer-encoding" and not (value.lower() == b"chunked" and request.is_http11):
            raise MalformedError("its Transfer-Encoding is not HTTP/1.1's plain `chunked`")


def normalise_request(request: Request, destination: Destination) -> None:
    """Give a valid request the one form in which it is checked, logged and sent. Its path stays as it was written."""
    data = request.data
    data.method, data.scheme, data.host, data.port = (
        data.method.upper(),
        destination.scheme.encode(),
        *destination[1:],
    )
    data.path = escape_non_ascii(data.path)
    if not messages.value(data.headers, b"host"):
        request.headers.pop("host", None)
        port = None if destination.port == SCHEME_PORTS[destination.scheme] else destination.port
        request.headers.insert(
            0, b"Host", data.authority or hostnames.join_authority(destination.host, port).encode()
        )


def escape_non_ascii(target: bytes) -> bytes:
    """Some clients send such bytes as they are, and servers guess at their encoding."""
    if target.isascii():
        return target
    return _NOT_ASCII.sub(lambda found: quote_from_bytes(found[0]).encode(), target)


def strip_hop_by_hop(headers: Headers) -> Headers:
    """Each side of the proxy has its own framing, upgrades and proxy credentials. None may cross.

    Nor may a field that Connection names, unless that would change where the message goes or ends.
    """
    named = _named_in_connection(headers)
    return _without(headers, _HOP_BY_HOP | named)


def drop_connection_options(request: Request) -> None:
    """Drop the fields that Connection names before any addon runs, or it could name one that an addon adds."""
    if named := _named_in_connection(request.headers) - _HOP_BY_HOP - {b"close"}:
        dropped = named | {b"connection"}
        request.headers = _without(request.headers, dropped)


def strip_proxy_fields(headers: Headers) -> Headers:
    return _without(headers, _PROXY_FIELDS)


def count_body(remaining: int, size: int) -> int:
    """Return what is left of a Content-Length after `size` more bytes. Excess would start a new message."""
    if size > remaining:
        raise MalformedError("a body is longer than its Content-Length")
    return remaining - size


def validate_body_end(remaining: int | None) -> None:
    """A body that ends short of its Content-Length would swallow the start of the next message."""
    if remaining:
        raise MalformedError("a body is shorter than its Content-Length")


def filter_trailers(trailers: Headers | None) -> Headers | None:
    """Some servers merge a request's trailers into its headers, which have already been checked."""
    if not trailers:
        return None
    _validate_fields(trailers)
    return Headers(
        [field for field in trailers.fields if _as_servers_read(field[0]) not in _FORBIDDEN_TRAILERS]
    )


def may_upgrade(request: Request, has_body: bool) -> bool:
    """Only a WebSocket handshake may switch protocols. Another, such as h2c, would carry unchecked requests."""
    return (messages.value(request.headers, b"upgrade") or b"").lower() == b"websocket" and not has_body


# 4. What the request asks for.


def check_request(rules: Rules, destination: Destination, request: Request) -> Verdict:
    """Block domain fronting by Host or :authority, and bypass of rules by method and path override headers.

    Web frameworks obey those headers in place of the request line, so every combination must be allowed.
    """
    _, host, port = destination
    methods, paths, hosts = [request.method], [path_of(request.data.path)], []
    for name, value in request.headers.fields:
        name = _as_servers_read(name)
        if name == b"host":
            hosts.append(value)
        elif name in _METHOD_OVERRIDES:
            methods += value.decode("latin-1").upper().replace(",", " ").split()
        elif name in _PATH_OVERRIDES or (name == b"destination" and request.method in ("COPY", "MOVE")):
            paths.append("/" + path_of(_SCHEME_AND_HOST.sub(b"", value)).removeprefix("/"))
    authorities = filter(None, (*hosts, request.data.authority))
    if len(hosts) > 1 or not all(_authority_matches(authority, destination) for authority in authorities):
        return Verdict(False, "the request names another host than its connection does")
    if request.method == "CONNECT" or len(methods) + len(paths) > _MAX_METHODS_AND_PATHS:
        # A nested CONNECT would make the origin a proxy, and too many overrides are too costly to check.
        return Verdict(False, "the request asks the origin to act on another one")
    verdicts = [rules.request(host, port, method[:64], path) for method in methods for path in paths]
    verdicts.sort(key=lambda verdict: not verdict.observed)
    return next((verdict for verdict in verdicts if not verdict.allowed), verdicts[0])


def is_safe(request: Request) -> bool:
    """Whether a request asks the origin to change nothing (RFC 9110 section 9.2.1), so that it may be sent twice."""
    is_overridden = any(_as_servers_read(name) in _METHOD_OVERRIDES for name, _ in request.headers.fields)
    return request.method in ("GET", "HEAD", "OPTIONS") and not is_overridden


def path_of(request_target: bytes) -> str:
    """Without the query, which is neither matched nor logged."""
    return request_target.partition(b"?")[0].decode(errors="surrogateescape")


# 5. Secrets.


def secrets_for(secrets: Sequence[Secret], destination: Destination, is_local: bool = False) -> list[Secret]:
    """Block credential theft: a secret is injected only for its own hosts and ports, and only over TLS.

    A destination that `is_local` needs no TLS, if the secret names its port: any program may listen on the others.
    """
    scheme, host, port = destination
    ports = (None, port) if scheme == "https" else (port,) if is_local else ()
    return [
        secret
        for secret in secrets
        if secret.value
        and any(rule.matches_host(host) and rule.port in ports for rule in map(parse_rule, secret.hosts))
    ]


def is_in_scope(secret: Secret, destination: Destination, request: Request) -> bool:
    """A token for one repository must not open the others when a wider rule allows their host."""
    return not secret.scope or check_request(Rules(secret.scope), destination, request).allowed


def searchable_head(request: Request) -> tuple[bytes, bytes]:
    """The URL and the headers, to look for placeholders in: as they are written, and decoded."""
    lines: list[bytes] = []
    for name, value in request.headers.fields:
        lines += name, value
        if basic := BASIC_CREDENTIALS.fullmatch(value):
            with suppress(ValueError):
                lines.append(b64decode(basic[2]))
    return request.data.path + b"\n" + unquote_to_bytes(request.data.path), b"\n".join(lines)


def misused(secrets: Sequence[Secret], host: str, data: bytes) -> list[str]:
    """The names of the secrets whose placeholder is in `data`, although `host` is not one of theirs."""
    return [
        secret.name
        for secret in secrets
        if secret.placeholder.encode() in data
        and not any(parse_rule(own).matches_host(host) for own in secret.hosts)
    ]


def is_local(settings: ProxySettings, destination: Destination) -> bool:
    """Whether plain HTTP stays on the host's loopback. No upstream proxy is ever used for that."""
    _, host, port = destination
    is_loopback = is_host_loopback(host, port, settings.resolve, dict(settings.publish))
    return is_loopback and settings.placement.reaches_loopback


# 6. The addresses that the name resolved to.


def filter_addresses(
    rules: Rules, host: str, port: int, found: list[str], *, own: Collection[str], fixed: bool, need_all: bool
) -> list[str] | Verdict:
    """Block SSRF: return the addresses that may be connected to, or the refusal.

    The caller connects to these and never resolves the name again, which blocks DNS rebinding. `own` are this
    machine's addresses, and `fixed` means that the user chose the address. An upstream proxy picks the
    address itself, so there `need_all` is set.
    """
    verdicts = {ip: rules.address(host, port, ip, fixed=fixed, own=ip in own) for ip in found}
    usable = [ip for ip, verdict in verdicts.items() if verdict.allowed]
    if len(usable) < len(found) and (need_all or not usable):
        return next(verdict for verdict in verdicts.values() if not verdict.allowed)
    return usable


def _named_in_connection(headers: Headers) -> set[bytes]:
    return set(list_items(headers, b"connection")) - _FRAMING_AND_ROUTING


def _without(headers: Headers, names: Collection[bytes]) -> Headers:
    return messages.headers([field for field in headers.fields if field[0].lower() not in names])


def _validate_fields(headers: Headers) -> None:
    """Block header injection (CRLF injection)."""
    for name, value in headers.fields:
        if not is_token(name):
            raise MalformedError("a header's name has a space or another character that is not allowed")
        if _CR_LF_NUL.search(value):
            raise MalformedError("a header is folded, or has a CR, LF or NUL in it")


def _as_servers_read(name: bytes) -> bytes:
    """CGI, WSGI and PHP servers cannot tell a hyphen in a field's name from an underscore or a dot."""
    return name.lower().translate(_AS_HYPHENS)


@lru_cache(maxsize=16)
def _authority_matches(authority: bytes, destination: Destination) -> bool:
    try:
        name, port = hostnames.split_authority(authority.decode())
    except ValueError:
        return False
    return _same_host(name, destination.host) and port in (None, destination.port)


def _same_host(name: str, host: str) -> bool:
    try:
        return hostnames.canonical(hostnames.normalise(name)) == hostnames.canonical(host)
    except ValueError:
        return False
