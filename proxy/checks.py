"""The proxy's stateless checks, grouped by the part of a connection that they examine. Nothing here does I/O.

Malformed input raises ValueError. Well-formed input gets a Verdict, which `enforcer.py` logs and acts on.
Matching a host, path or address against the rules is in `sandbox.policy.matcher`.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mitmproxy.http import Headers, Message, Request
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.tls import ClientHello

from sandbox.egress.settings import Secret
from sandbox.policy import hostnames
from sandbox.policy.matcher import Rules, Verdict
from sandbox.policy.rules import SCHEME_PORTS, parse_rule

_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]{0,31}")
_REQUEST_TARGET = re.compile(rb"\*|/[^\x00-\x20\x7f#]*")
_CR_LF_NUL = re.compile(rb"[\r\n\0]")
# Alt-Svc is not hop-by-hop, but it would send the client to ports and protocols that no rule allows.
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
    | {b"transfer-encoding", b"upgrade", b"http2-settings", b"alt-svc"}
)
_FORBIDDEN_TRAILER = re.compile(rb"(?i)^host$|method|^content-length$")
_METHOD_OVERRIDES = frozenset({b"x-http-method-override", b"x-http-method", b"x-method-override"})
_PATH_OVERRIDES = frozenset({b"x-original-url", b"x-rewrite-url"})
_MAX_METHODS_AND_PATHS = 8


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
    if not port:
        raise ValueError
    return hostnames.normalise(name), port


def destination_of(request: Request) -> Destination:
    """The same for a request that comes without CONNECT, and names its target in an absolute URL."""
    name, port = hostnames.split_authority(request.data.authority.decode())
    if request.scheme not in ("http", "https"):
        raise ValueError
    return Destination(request.scheme, *validate_target(name, port or SCHEME_PORTS[request.scheme]))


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


def check_uninspected(rules: Rules, host: str, port: int) -> Verdict:
    """Block bypass of method and path rules: bytes are relayed unread only where no rule needs them read."""
    return rules.uninspected(host, port)


# 3. HTTP framing. These block request smuggling: bytes that the origin takes for a request, and we do not.


def validate_message(message: Message) -> None:
    """Reject a request or response, HTTP/1 or HTTP/2, that two parsers might frame or split differently."""
    validate_headers(message)
    _reject_line_breaks(message.headers)
    if message.headers.get("transfer-encoding", "chunked").lower() != "chunked":
        raise ValueError
    if isinstance(message, Request) and not (
        _METHOD.fullmatch(message.data.method) and _REQUEST_TARGET.fullmatch(message.data.path)
    ):
        raise ValueError


def strip_hop_by_hop(headers: Headers) -> Headers:
    """Each side of the proxy has its own framing, upgrades and proxy credentials. None may cross."""
    return Headers([field for field in headers.fields if field[0].lower() not in _HOP_BY_HOP])


def count_body(remaining: int, size: int) -> int:
    """Return what is left of a Content-Length after `size` more bytes. Excess would start a new message."""
    if size > remaining:
        raise ValueError
    return remaining - size


def validate_body_end(remaining: int | None) -> None:
    """A body that ends short of its Content-Length would swallow the start of the next message."""
    if remaining:
        raise ValueError


def filter_trailers(trailers: Headers | None) -> Headers | None:
    """Some servers merge a request's trailers into its headers, which have already been checked."""
    if not trailers:
        return None
    _reject_line_breaks(trailers)
    return Headers([field for field in trailers.fields if not _FORBIDDEN_TRAILER.search(field[0])])


def may_upgrade(request: Request, has_body: bool) -> bool:
    """Only a WebSocket handshake may switch protocols. Another, such as h2c, would carry unchecked requests."""
    return request.headers.get("upgrade", "").lower() == "websocket" and not has_body


# 4. What the request asks for.


def check_request(rules: Rules, destination: Destination, request: Request) -> Verdict:
    """Block domain fronting by Host or :authority, and bypass of rules by method and path override headers.

    Web frameworks obey those headers in place of the request line, so every combination must be allowed.
    """
    _, host, port = destination
    methods, paths, hosts = [request.method], [path_of(request.data.path)], []
    for name, value in request.headers.fields:
        name = name.lower().replace(b"_", b"-")  # CGI and WSGI servers cannot tell the two apart.
        if name == b"host":
            hosts.append(value)
        elif name in _METHOD_OVERRIDES:
            methods += value.decode("latin-1")[:64].upper().replace(",", " ").split()
        elif name in _PATH_OVERRIDES:
            paths.append(path_of(value))
    authorities = filter(None, (*hosts, request.data.authority))
    if len(hosts) > 1 or not all(_authority_matches(authority, destination) for authority in authorities):
        return Verdict(False, "the request names another host than its connection does")
    if request.method == "CONNECT" or len(methods) + len(paths) > _MAX_METHODS_AND_PATHS:
        # A nested CONNECT would make the origin a proxy, and too many overrides are too costly to check.
        return Verdict(False, "the request asks the origin to act on another one")
    verdicts = [rules.request(host, port, method, path) for method in methods for path in paths]
    return next((verdict for verdict in verdicts if not verdict.allowed), verdicts[0])


def path_of(request_target: bytes) -> str:
    """Without the query, which is neither matched nor logged."""
    return request_target.partition(b"?")[0].decode(errors="surrogateescape")


# 5. Secrets.


def secrets_for(secrets: Sequence[Secret], destination: Destination) -> list[Secret]:
    """Block credential theft: a secret is injected only for its own hosts and ports, and only over TLS."""
    scheme, host, port = destination
    return [
        secret
        for secret in secrets
        if scheme == "https"
        and any(
            rule.matches_host(host) and rule.port in (None, port) for rule in map(parse_rule, secret.hosts)
        )
    ]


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


def _reject_line_breaks(headers: Headers) -> None:
    """Block header injection (CRLF injection)."""
    if any(_CR_LF_NUL.search(name + value) for name, value in headers.fields):
        raise ValueError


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
