"""HTTP/2 frames built by hand, with none of the checks that a real client or server makes."""

import struct

from hpack import Encoder, NeverIndexedHeaderTuple
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PriorityFrame,
    PushPromiseFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)
from support.raw_client import take_frames

DATA, HEADERS, PRIORITY = DataFrame.type, HeadersFrame.type, PriorityFrame.type
RST_STREAM, SETTINGS, PUSH_PROMISE = RstStreamFrame.type, SettingsFrame.type, PushPromiseFrame.type
PING, GOAWAY = PingFrame.type, GoAwayFrame.type
WINDOW_UPDATE, CONTINUATION = WindowUpdateFrame.type, ContinuationFrame.type
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 1, 1, 4, 8, 32
CANCEL, LARGEST_WINDOW = (8).to_bytes(4), (1 << 31) - 1
SERVER_PREFACE = SettingsFrame().serialize()
CLIENT_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SERVER_PREFACE


def frame(kind, stream=0, payload=b"", flags=0, length=None):
    """Unlike hyperframe, this takes any stream id and payload, and a false `length`."""
    size = len(payload) if length is None else length
    return size.to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload


def block(fields):
    """A header block that leaves the dynamic table alone, so it can be sent anywhere and any number of times."""
    return Encoder().encode([NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


def headers(stream, fields, end=True):
    return frame(HEADERS, stream, block(fields), END_HEADERS | (END_STREAM if end else 0))


def data(stream, payload, end=True, padding=0):
    flags = ["END_STREAM"] * end + ["PADDED"] * bool(padding)
    return DataFrame(stream, payload, flags=flags, pad_length=padding).serialize()


def settings(values):
    return frame(SETTINGS, 0, b"".join(struct.pack("!HI", *item) for item in values.items()))


def window_update(stream, increment):
    return frame(WINDOW_UPDATE, stream, increment.to_bytes(4))


def parse(answer):
    return list(take_frames(bytearray(answer)))
