import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import PolicyError, SandboxError
from sandbox.runtime import protocol

MESSAGES = st.fixed_dictionaries(
    {"op": st.text(), "argv": st.lists(st.binary().map(lambda word: word.decode(errors="surrogateescape")))},
    optional={"data": st.binary(min_size=1)},
)


@given(st.lists(MESSAGES, max_size=4), st.integers(1, 40))
def test_messages_arrive_whole_however_the_stream_is_split(messages, size):
    stream, reader = b"".join(map(protocol.encode, messages)), protocol.MessageReader()
    pieces = (stream[start : start + size] for start in range(0, len(stream), size))
    assert [message for piece in pieces for message in reader.feed(piece)] == messages


@pytest.mark.parametrize("text", [b"[]", b"{", b"\xff", b"[" * 100_000], ids=range(4))
def test_a_frame_that_is_no_json_object_is_an_error(text):
    with pytest.raises(ValueError):
        list(protocol.MessageReader().feed(len(text).to_bytes(4) + bytes(4) + text))


def test_another_protocol_is_refused_before_it_is_buffered():
    with pytest.raises(ValueError, match="too long"):
        list(protocol.MessageReader().feed(b"GET / HTTP/1.1\r\n"))


@pytest.mark.parametrize(
    ("error", "kind"),
    [(PolicyError("a"), PolicyError), (OSError(2, "a", "b"), SandboxError), (KeyError(), SandboxError)],
)
def test_an_error_keeps_its_kind_if_that_is_one_of_ours(error, kind):
    assert type(protocol.to_error(protocol.error_message(1, error))) is kind
