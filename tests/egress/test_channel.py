"""Whatever comes over the proxy's control channel may be anything."""

import os
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.egress import channel
from sandbox.egress.channel import Channel

LINES = st.lists(st.integers(0, 99), min_size=1, max_size=5)


def received(*pieces):
    """The messages that arrive when each piece is written and then read."""
    messages = []
    with closing(Channel(*(fds := os.pipe()))) as reader:
        for piece in pieces:
            os.write(fds[1], piece)
            messages += reader.receive(0)
    return messages


@given(LINES, st.integers(1, 60))
def test_the_control_channel_returns_whole_messages_however_they_are_cut(serials, step):
    data = (
        b"".join(b'{"op": "reply", "serial": %d}\n' % serial for serial in serials) + b'{"op": "unfinished"}'
    )
    messages = received(*(data[at : at + step] for at in range(0, len(data), step)))
    assert messages == [{"op": "reply", "serial": serial} for serial in serials]


def test_a_line_that_is_not_a_message_ends_the_control_channel():
    for line in (b"", b"1", b"[]", b"{}", b"null", b'"op"', b"\xff", b'{"op": ', b"[" * 60000):
        with pytest.raises(EOFError):
            received(b'{"op": "reply"}\n', line + b"\n")


def test_an_endless_line_ends_the_control_channel(monkeypatch):
    monkeypatch.setattr(channel, "_MAX_MESSAGE_BYTES", 100)
    assert received(b" " * 50, b'{"op": "reply"}\n') == [{"op": "reply"}]
    with pytest.raises(EOFError):
        received(*[b" " * 50] * 4)
