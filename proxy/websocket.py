"""Reads WebSocket frames with wsproto, where a secret or a capture needs it. Otherwise they are relayed unread."""

from collections.abc import Iterator

from wsproto.frame_protocol import Frame, FrameProtocol, Opcode, ParseFailed

from .errors import MalformedError
from .secrets import SecretInjector


class FrameReader:
    """A frame is yielded in pieces as it arrives, so a huge one takes no memory."""

    def __init__(self, from_client: bool) -> None:
        self._protocol = FrameProtocol(client=not from_client, extensions=[])

    def read(self, data: bytes) -> Iterator[Frame]:
        self._protocol.receive_bytes(data)
        try:
            yield from self._protocol.received_frames()
        except ParseFailed:
            raise MalformedError("a WebSocket frame is malformed") from None


def payload_of(frame: Frame) -> bytes:
    """Of any frame but a close."""
    assert not isinstance(frame.payload, tuple)
    return frame.payload.encode() if isinstance(frame.payload, str) else bytes(frame.payload)


class WebSocketRedactor:
    """Takes secrets out of an origin's frames. Nothing is held back past the end of a message."""

    def __init__(self, injector: SecretInjector) -> None:
        self._injector = injector
        self._reader, self._writer = (
            FrameReader(from_client=False),
            FrameProtocol(client=False, extensions=[]),
        )

    def redact(self, data: bytes) -> bytes:
        return b"".join(map(self._rewrite, self._reader.read(data)))

    def _rewrite(self, frame: Frame) -> bytearray:
        injector, writer = self._injector, self._writer
        if isinstance(frame.payload, tuple):
            code, reason = frame.payload
            return writer.close(code, injector.redact_bytes(reason.encode()).decode() or None)
        if frame.opcode in (Opcode.PING, Opcode.PONG):
            send = writer.ping if frame.opcode == Opcode.PING else writer.pong
            return send(injector.redact_bytes(payload_of(frame))[:125])
        payload = injector.redact_piece(payload_of(frame), is_last=frame.message_finished)
        return writer.send_data(
            payload.decode() if frame.opcode == Opcode.TEXT else payload, frame.message_finished
        )
