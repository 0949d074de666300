"""A seeded generator of HTTP/1 and HTTP/2 conversations: valid requests, mixed with attempts at smuggling.

Text is Latin-1. Every request has a name of its own in its path, and so has each one that is hidden in another.
"""

import random
from dataclasses import dataclass, field

from support import frames
from support.mutations import HTTP1_MUTATIONS, HTTP2_MUTATIONS
from support.origins import NAME


@dataclass
class Request:
    name: str
    authority: str
    method: str
    path: str
    body: str
    is_chunked: bool  # In HTTP/2, it has no Content-Length.
    fields: list = field(default_factory=list)
    trailers: list = field(default_factory=list)
    framing: list | None = None  # Fields in place of the true framing.
    version: str = "HTTP/1.1"
    line_end: str = "\r\n"
    size_line: str = "@\r\n"
    chunk_end: str = "\r\n"
    edit_pseudo: object = list

    @property
    def hidden(self):
        return f"GET /theirs/in-{self.name} HTTP/1.1\r\nHost: {self.authority}\r\n\r\n"


def _framing(request, chunked):
    if request.framing is not None:
        return request.framing
    return (
        chunked if request.is_chunked else [("content-length", str(len(request.body)))] * bool(request.body)
    )


def _pieces(rng, body):
    cut = rng.randint(0, len(body))
    return [piece for piece in (body[:cut], body[cut:]) if piece]


def as_http1(rng, request, prefix):
    fields = [
        ("Host", request.authority),
        *request.fields,
        *_framing(request, [("Transfer-Encoding", "chunked")]),
    ]
    lines = [f"{request.method} {prefix}{request.path} {request.version}", *map(": ".join, fields), "", ""]
    body = request.body
    if request.is_chunked:
        body = "".join(
            request.size_line.replace("@", f"{len(piece):x}") + piece + request.chunk_end
            for piece in _pieces(rng, body)
        )
        body += "\r\n".join(["0", *map(": ".join, request.trailers), "", ""])
    return (request.line_end.join(lines) + body).encode("latin-1")


def as_http2(rng, request, scheme, stream):
    def encoded(fields):
        return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields]

    pseudo = {
        ":method": request.method,
        ":scheme": scheme,
        ":authority": request.authority,
        ":path": request.path,
    }
    head = request.edit_pseudo(list(pseudo.items())) + request.fields + _framing(request, [])
    pieces, trailers = _pieces(rng, request.body.encode("latin-1")), request.trailers
    sent = frames.headers(stream, encoded(head), end=not (pieces or trailers))
    for number, piece in enumerate(pieces, 1):
        sent += frames.data(stream, piece, number == len(pieces) and not trailers, rng.choice([0, 0, 9]))
    return sent + (frames.headers(stream, encoded(trailers)) if trailers else b"")


def _valid_request(rng, name, authority):
    method = rng.choice(["GET", "GET", "HEAD", "OPTIONS", "POST", "POST", "PUT"])
    size = rng.choice([0, 1, 30, 30, 5000]) if method in ("POST", "PUT") else 0
    folder = rng.choice(["mine", "mine/a", "shared" if method == "GET" else "mine"])
    path = f"/{folder}/{name}{rng.choice(['', '', '?a=b'])}"
    body = rng.randbytes(size).decode("latin-1")
    return Request(name, authority, method, path, body, is_chunked=bool(size) and rng.random() < 0.5)


@dataclass
class Conversation:
    """The requests on one connection. `wire` has the arguments for `raw_client.converse`."""

    requests: list
    is_valid: bool
    wire: dict


def conversation(rng, name, listener):
    authority, scheme = f"{NAME}:{listener.port}", "https" if listener.tls else "http"
    ways = ["absolute", "http/1.1", "h2", "h2"] if listener.tls else ["absolute", "http/1.1"]
    way = "h2" if listener.http2 and not listener.tls else rng.choice(ways)
    requests = [_valid_request(rng, f"{name}r{number}e", authority) for number in range(rng.randint(1, 4))]
    is_valid = rng.random() < 0.15
    for request in () if is_valid else rng.sample(requests, rng.randint(1, min(2, len(requests)))):
        for mutate in rng.sample(HTTP2_MUTATIONS if way == "h2" else HTTP1_MUTATIONS, rng.choice([1, 1, 2])):
            mutate(rng, request)
    wire = {} if way == "absolute" else {"target": authority, "alpn": way if listener.tls else None}
    if way == "h2":
        wire["streams"] = streams = range(1, 2 * len(requests), 2)
        sent = [as_http2(rng, each, scheme, stream) for each, stream in zip(requests, streams, strict=True)]
        wire["data"] = frames.CLIENT_PREFACE + b"".join(sent)
    else:
        requests[-1].fields += [("Connection", "close")] * is_valid
        prefix = f"{scheme}://{authority}" if way == "absolute" else ""
        sent = b"".join(as_http1(rng, each, prefix) for each in requests)
        # The empty lines end a head that a mutation has left open, for which the proxy would wait.
        wire |= {"data": sent} if is_valid else {"data": sent + b"\r\n\r\n", "half_close": True}
    return Conversation(requests, is_valid, wire)


def conversations(seed, listeners, count):
    rng = random.Random(seed)
    return [conversation(rng, f"s{seed}c{number}", rng.choice(listeners)) for number in range(count)]
