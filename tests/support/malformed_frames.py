"""HTTP/2 that breaks RFC 9113 or RFC 7541, in one way at a time."""

from support import frames as f
from support.floods import head
from support.frames import CANCEL, LARGEST_WINDOW, frame


def malformed_frames(port):
    """Each has a request that would be allowed, if the proxy overlooked what is wrong with it or before it."""
    get, post = head(port, "/ok/malformed"), head(port, "/ok/malformed", "POST")
    request, whole, block = f.headers(3, get), f.END_HEADERS | f.END_STREAM, f.block(get)
    before_a_request = {
        "DATA on stream 0": frame(f.DATA, 0, b"a"),
        "DATA on an idle stream": frame(f.DATA, 1, b"a"),
        "DATA with too much padding": frame(f.DATA, 1, b"\x09a", f.PADDED),
        "RST_STREAM on stream 0": frame(f.RST_STREAM, 0, CANCEL),
        "short RST_STREAM": frame(f.RST_STREAM, 1, b"a"),
        "short PRIORITY": frame(f.PRIORITY, 1, b"a"),
        "PRIORITY on stream 0": frame(f.PRIORITY, 0, bytes(5)),
        "short PING": frame(f.PING, 0, b"a"),
        "PING on a stream": frame(f.PING, 1, bytes(8)),
        "short SETTINGS": frame(f.SETTINGS, 0, b"a"),
        "SETTINGS on a stream": frame(f.SETTINGS, 1),
        "SETTINGS acknowledgement with a payload": frame(f.SETTINGS, 0, bytes(6), f.ACK),
        "ENABLE_PUSH of 2": f.settings({2: 2}),
        "INITIAL_WINDOW_SIZE too large": f.settings({4: 1 << 31}),
        "MAX_FRAME_SIZE of 0": f.settings({5: 0}),
        "short GOAWAY": frame(f.GOAWAY, 0, b"a"),
        "GOAWAY on a stream": frame(f.GOAWAY, 1, bytes(8)),
        "short WINDOW_UPDATE": frame(f.WINDOW_UPDATE, 0, b"a"),
        "WINDOW_UPDATE of 0": f.window_update(0, 0),
        "WINDOW_UPDATE that overflows": f.window_update(0, LARGEST_WINDOW),
        "WINDOW_UPDATE on an idle stream": f.window_update(1, 1),
        "PUSH_PROMISE": frame(f.PUSH_PROMISE, 1, (2).to_bytes(4) + block, f.END_HEADERS),
        "CONTINUATION with no HEADERS": frame(f.CONTINUATION, 1, block, f.END_HEADERS),
        "HEADERS with no CONTINUATION": frame(f.HEADERS, 1, block),
        "stream ids that go down": f.headers(5, head(port, "/no")),
        "frame over the size limit": frame(0xEE, 0, bytes(16385)),
    }
    frames = {
        "HEADERS on stream 0": f.headers(0, get),
        "HEADERS on an even stream": f.headers(2, get),
        "HEADERS with too much padding": frame(f.HEADERS, 3, b"\xff" + block, whole | f.PADDED),
        "HEADERS with no room for a pad length": frame(f.HEADERS, 3, b"", whole | f.PADDED),
        "HEADERS with a short priority": frame(f.HEADERS, 3, b"a", whole | f.HAS_PRIORITY),
        "HEADERS that depend on themselves": frame(
            f.HEADERS, 3, b"\0\0\0\3\0" + block, whole | f.HAS_PRIORITY
        ),
        "CONTINUATION on another stream": frame(f.HEADERS, 3, block) + frame(f.CONTINUATION, 5, b"", whole),
        "HPACK index 0": frame(f.HEADERS, 3, block + b"\x80", whole),
        "HPACK index past the table": frame(f.HEADERS, 3, block + b"\xff\x7f", whole),
        "HPACK integer with no end": frame(f.HEADERS, 3, block + b"\xff" * 9000, whole),
        "HPACK integer that is huge": frame(f.HEADERS, 3, block + b"\xff" * 9000 + b"\x01", whole),
        "HPACK string cut short": frame(f.HEADERS, 3, block + b"\x00\x09a", whole),
        "HPACK bad Huffman code": frame(f.HEADERS, 3, block + b"\x00\x01a\x84\xff\xff\xff\xff", whole),
        "HPACK table too large": frame(f.HEADERS, 3, b"\x3f\xff\xff\x7f" + block, whole),
    }
    fields = {
        "no fields": [],
        **{f"no {name}": [field for field in get if field[0] != name] for name, _ in get},
        **{f"two of {field[0]}": [field, *get] for field in get},
        **{f"empty {name}": list((dict(get) | {name: ""}).items()) for name in (":method", ":path")},
        **{
            f"not UTF-8 in {name}": list((dict(get) | {name: b"\xff"}).items())
            for name in (":method", ":authority")
        },
        "unknown pseudo-header": [(":other", "a"), *get],
        ":status in a request": [(":status", "200"), *get],
        "interim :status in a request": [(":status", "100"), *get],
        ":protocol without CONNECT": [(":protocol", "websocket"), *get],
        "pseudo-header after a field": [("a", "b"), *get],
        "CONNECT": [(":method", "CONNECT"), get[2]],
        "extended CONNECT": [(":method", "CONNECT"), (":protocol", "websocket"), *get[1:]],
        "Host that differs": [*get, ("host", "other.test")],
        **{f"name {name!r}": [*get, (name, "a")] for name in ("Upper", "", "a b", "a:b", "a\r\nb", b"\xff")},
        **{f"value {value!r}": [*get, ("a", value)] for value in ("b\r\nc: d", "b\nc", "b\0", " b")},
        **{
            f"{name} field": [*get, (name, "chunked")]
            for name in ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "te")
        },
        **{
            f"Content-Length {value[:9]!r}": [*post, ("content-length", value)]
            for value in ("5", "-1", "a", "", "9" * 5000)
        },
        "two Content-Lengths": [*post, ("content-length", "0"), ("content-length", "5")],
    }
    return (
        {name: sent + request for name, sent in before_a_request.items()}
        | frames
        | {name: f.headers(3, each) for name, each in fields.items()}
    )
