"""Whatever comes over a control channel may be anything."""

import os
import socket

from hypothesis import given
from hypothesis import strategies as st

from sandbox.backends.bubblewrap.supervisor import MESSAGE
from sandbox.backends.bubblewrap.supervisor_client import SupervisorClient, _Supervised
from sandbox.egress.channel import Channel

NUMBERS = st.integers(-(2**31), 2**31 - 1)


@given(st.binary(max_size=30) | st.builds(MESSAGE.pack, st.sampled_from([b"X", b"Z"]), NUMBERS, NUMBERS))
def test_the_inside_can_report_nothing_but_an_exit_status(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        child = _Supervised(SupervisorClient(ours, {}), 0, ours)
        while (status := child.poll()) is None:
            pass
    assert -65 <= status <= 255


@given(
    st.lists(
        st.sampled_from([b'{"op": "reply"}', b"\n", b"[" * 5000, b"1", b"{}", b"\xff"])
        | st.binary(max_size=3)
    )
)
def test_the_proxys_channel_gives_whole_messages_or_ends(pieces):
    reading, writing = os.pipe()
    os.write(writing, b"".join(pieces)[:60000])
    channel = Channel(reading, writing)
    try:
        messages = channel.receive(0)
    except EOFError:
        messages = []
    channel.close()
    assert all("op" in message for message in messages)
