"""What a request asks for, and whether it may have it."""

from mitmproxy.http import Request

from sandbox.policy import hostnames, urlpaths
from sandbox.policy.matcher import Verdict
from sandbox.policy.rules import SCHEME_PORTS

from .access_log import Attempt
from .enforcer import ClientContext, Enforcer
from .pool import Origin

# Web frameworks take these in place of the request's own method and path.
_OTHER_METHODS = frozenset({b"x-http-method-override", b"x-http-method", b"x-method-override"})
_OTHER_PATHS = frozenset({b"x-original-url", b"x-rewrite-url"})


def agrees(name: str, host: str) -> bool:
    try:
        return hostnames.canonical(hostnames.normalise(name)) == hostnames.canonical(host)
    except ValueError:
        return False


def place_of(request: Request) -> Origin:
    """Where a request to a plain proxy is meant to go. Raises ValueError."""
    host, port = hostnames.split_authority(request.data.authority.decode())
    if request.scheme not in ("http", "https"):
        raise ValueError
    return Origin(request.scheme, hostnames.normalise(host), port or SCHEME_PORTS[request.scheme])


async def judge(
    enforcer: Enforcer, context: ClientContext, place: Origin, request: Request
) -> tuple[Attempt, Verdict]:
    _, host, port = place
    path = _path(request.data.path)
    attempt = Attempt("http", host, port, request.method, urlpaths.normalise(path), context.call)
    verdict = await enforcer.connection(context, host, port)
    if not verdict.allowed:
        return attempt, verdict
    methods, paths, names = [request.method], [path], []
    for name, value in request.headers.fields:
        name = name.lower().replace(b"_", b"-")
        if name == b"host":
            names.append(value)
        elif name in _OTHER_METHODS:
            methods += value.decode("latin-1")[:64].upper().replace(",", " ").split()
        elif name in _OTHER_PATHS:
            paths.append(_path(value))
    if len(names) > 1 or not all(_names(each, place) for each in (*names, request.data.authority) if each):
        # A shared front would deliver it to that other site.
        return attempt, Verdict(False, "the request names another host than its connection does")
    if request.method == "CONNECT" or len(methods) + len(paths) > 8:
        return attempt, Verdict(False, "the request asks the origin to act on another one")
    verdicts = [context.rules.request(host, port, method, each) for method in methods for each in paths]
    return attempt, next((each for each in verdicts if not each.allowed), verdicts[0])


def _path(target: bytes) -> str:
    return target.partition(b"?")[0].decode(errors="surrogateescape")


def _names(authority: bytes, place: Origin) -> bool:
    try:
        name, port = hostnames.split_authority(authority.decode())
    except ValueError:
        return False
    return agrees(name, place.host) and port in (None, place.port)
