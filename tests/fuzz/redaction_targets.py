"""Secrets in bodies and WebSocket messages, on their way to the client and to the capture."""

import gzip
import json
import zlib
from base64 import b64decode
from contextlib import suppress

import brotli
import zstandard
from fuzz.harness import HOST, KEY, PLACEHOLDER, SECRET, RecordingEnforcer, run, seed, target
from mitmproxy.http import Headers, Request, Response
from mitmproxy.io import tnetstring
from sandbox_first_proxy.capture import CaptureFilter, FlowRecorder
from sandbox_first_proxy.errors import MalformedError
from sandbox_first_proxy.limits import KeptBytes
from sandbox_first_proxy.secrets import SecretInjector
from sandbox_first_proxy.websocket import WebSocketRedactor
from wsproto.frame_protocol import FrameProtocol, ParseFailed

from sandbox.egress.settings import CaptureFormat, Secret

SHORT = Secret("SHORT", "A_LONGER_PLACEHOLDER", "pässwort", [HOST])
EXTENDED = Secret("EXTENDED", "PLACEHOLDER_FOR_THE_OTHER_KEY", KEY.value + ":private", [HOST])


def gzip_members(data: bytes) -> bytes:
    return gzip.compress(data[:5], mtime=0) + gzip.compress(data[5:], mtime=0)


CODINGS = [
    ("identity", bytes, bytes),
    ("gzip", lambda data: gzip.compress(data, mtime=0), gzip.decompress),
    ("gzip", gzip_members, gzip.decompress),
    ("deflate", zlib.compress, zlib.decompress),
    ("br", lambda data: brotli.compress(data, quality=1), brotli.decompress),
    ("zstd", zstandard.compress, zstandard.decompress),
]


def redacted(data: bytes, secrets) -> bytes:
    for secret in sorted(secrets, key=lambda secret: -len(secret.value)):
        data = data.replace(secret.value.encode(), secret.placeholder.encode())
    return data


@target(
    *(seed(b"a sk-fake-" + SECRET * 2 + SHORT.value.encode() + SECRET[:9], coding) for coding in range(4)),
    seed(gzip_members(SECRET), 4 | 1),
    seed(SECRET + b" " + EXTENDED.value.encode(), 8, b"\0\0\0"),
    seed(EXTENDED.value.encode(), 8, bytes([len(SECRET), 0, 0])),
)
def secret_in_body(case):
    """With option 4 the payload is already compressed. With option 8, one secret is the start of another."""
    coding, pack, unpack = CODINGS[case.options & 3]
    is_packed, secrets = case.options & 4, [KEY, EXTENDED if case.options & 8 else SHORT]
    wire = case.payload if is_packed else pack(case.payload)

    def redact(pieces):
        injector = SecretInjector(secrets)
        injector.begin_body(Headers(content_encoding=coding))
        try:
            return unpack(b"".join(out for piece in (*pieces, b"") for out in injector.redact_body(piece)))
        except MalformedError:
            return None

    body = redact(case.cut(wire))
    assert not any(secret.value.encode() in (body or b"") for secret in secrets)
    assert body == (redact([wire] if wire else []) if is_packed else redacted(case.payload, secrets))


def frames(case, from_client: bool = False) -> bytes:
    """Frames are separated by `|`, and each is its first byte and its payload. Option 128 takes raw frames."""
    if case.options & 128:
        return case.payload
    wire = b""
    for frame in filter(None, case.payload.split(b"|")):
        size = len(frame) - 1
        length = bytes([min(size, 126) | from_client << 7]) + (size.to_bytes(2) if size > 125 else b"")
        wire += frame[:1] + length + bytes(4 * from_client) + frame[1:]
    return wire


def read_messages(wire: bytes) -> list[tuple[int, bytes]]:
    """The whole messages and control frames. Raises ParseFailed."""
    protocol, messages, current = FrameProtocol(client=True, extensions=[]), [], b""
    protocol.receive_bytes(wire)
    for frame in protocol.received_frames():
        payload = frame.payload[1] if isinstance(frame.payload, tuple) else frame.payload
        payload = payload.encode() if isinstance(payload, str) else bytes(payload)
        if frame.opcode.iscontrol():
            messages.append((frame.opcode, payload))
        elif frame.message_finished:
            messages.append((frame.opcode, current + payload))
            current = b""
        else:
            current += payload
    return messages


_MESSAGES = (
    b"\x81" + SECRET + SHORT.value.encode() + b"|\x82\xff" + SECRET[:9],
    b"\x01a" + SECRET[:9] + b"|\x89" + SECRET + b"|\x80" + SECRET[9:] + b"|\x8a",
    b"\x82" + bytes(130) + b"|\x88\3\xe8" + SECRET,
)


@target(*map(seed, _MESSAGES), seed(b"\x81\x15" + SECRET + b"\x88\0", 128))
def secret_in_websocket(case):
    wire, secrets = frames(case), [KEY, SHORT]
    redactor, sent = WebSocketRedactor(SecretInjector(secrets)), b""
    with suppress(MalformedError):
        for piece in case.cut(wire):
            sent += redactor.redact(piece)
    messages = read_messages(sent)
    assert not any(SECRET in payload for _, payload in messages)
    with suppress(ParseFailed):
        for (opcode, payload), got in zip(read_messages(wire), messages, strict=True):
            expected = redacted(payload, secrets)
            # A control frame has no room for a longer placeholder.
            is_cut = opcode.iscontrol() and len(expected) > 123
            assert got == (opcode, expected[: len(got[1])] if is_cut else expected)


class SilentClient:
    body_pending = True

    trailers = None

    def __init__(self, pieces) -> None:
        self.request, self._pieces = Request.make("POST", f"https://{HOST}/"), iter(pieces)

    async def receive(self) -> bytes:
        return next(self._pieces, b"")

    async def send(self, *_) -> None:
        pass

    send_response = end = send


MAX_BODY_BYTES = 100


def capture(response: Response, uploaded, downloaded, is_har: bool):
    """The flow that the launcher is sent for one exchange."""
    enforcer = RecordingEnforcer(secrets=[KEY], capture=CaptureFormat(is_har, MAX_BODY_BYTES))
    kept_before = KeptBytes.total
    recorder = CaptureFilter(FlowRecorder(enforcer.settings, enforcer.launcher), SilentClient(uploaded))

    async def exchange():
        await recorder.send_response(response, True)
        while await recorder.receive():
            pass
        for piece in downloaded:
            await recorder.send(piece)
        recorder.close()

    run(exchange())
    assert KeptBytes.total == kept_before
    assert [message["op"] for message in enforcer.messages] == ["capture"]
    encoded = b64decode(enforcer.messages[0]["piece"])
    assert SECRET not in encoded
    return json.loads(encoded) if is_har else tnetstring.loads(encoded)


@target(
    *(seed(b"no secret", coding) for coding in range(6)),
    *(seed(b"a" * 90 + SECRET, coding) for coding in (0, 1, 3, 4, 5)),
    *(seed(CODINGS[coding][1](SECRET), 8 | coding) for coding in (1, 4, 5)),
    seed(b"\xff" + SECRET, 16),
    seed(b"12345" + SECRET, 2),  # In the second member of a gzip stream.
    seed(b"\x1f\x8b\x08\x08" + bytes(6) + SECRET, 8 | 1),  # As the file name in a gzip header.
)
def captured_body(case):
    """With option 8 the payload is already compressed. Option 16 is for HAR."""
    coding, pack, unpack = CODINGS[(case.options & 7) % len(CODINGS)]
    is_packed, is_har = case.options & 8, bool(case.options & 16)
    response = Response.make(200)
    response.headers["Content-Encoding"] = coding
    flow = capture(response, [], case.cut(wire := case.payload if is_packed else pack(case.payload)), is_har)
    if is_har:
        return
    body, headers = flow["response"]["content"], Headers(flow["response"]["headers"])
    assert len(body) <= MAX_BODY_BYTES
    if is_packed:
        return
    if "content-encoding" in headers or (body == wire and coding != "identity"):
        body = unpack(body)
        assert SECRET not in body, "the capture holds a compressed secret"
    expected = case.payload.replace(SECRET, PLACEHOLDER)
    assert body == expected or "truncated" in flow["comment"]


@target(
    *(seed(messages, options) for messages in _MESSAGES for options in (0, 1, 2)),
    seed(b"\x81\x15" + SECRET + b"\x88\0", 128),
)
def captured_websocket(case):
    """Option 1 is for the client's frames, and option 2 for HAR."""
    from_client, is_har = bool(case.options & 1), bool(case.options & 2)
    pieces = case.cut(frames(case, from_client))
    flow = capture(Response.make(101), pieces * from_client, pieces * (not from_client), is_har)
    if not is_har and not case.options & 128:
        kept = [(opcode, content) for opcode, _, content, *_ in flow["websocket"]["messages"]]
        assert all(len(content) <= MAX_BODY_BYTES for _, content in kept)
        with suppress(ParseFailed):
            sent = [(kind, redacted(data, [KEY])) for kind, data in read_messages(frames(case)) if kind < 8]
            assert kept == sent or "truncated" in flow["comment"]
