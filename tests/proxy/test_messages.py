from hypothesis import given
from hypothesis import strategies as st
from mitmproxy.http import Headers, Request
from sandbox_first_proxy import messages

FIELDS = st.lists(st.tuples(st.sampled_from([b"A", b"a", b"B-c"]), st.sampled_from([b"", b"1", b"x, Y"])))


@given(FIELDS, FIELDS)
def test_a_look_up_agrees_with_mitmproxys_also_after_an_edit(first, added):
    headers = messages.headers(first)
    for field in [*added, (b"last", b"")]:
        for name in ("a", "b-c", "missing"):
            assert messages.value(headers, name.encode()) == (
                headers[name].encode() if name in headers else None
            )
        assert messages.size(headers) == len(bytes(headers))
        headers.add(*field)


def test_a_request_is_one_that_mitmproxy_would_have_made():
    parts = "a.test", 80, b"GET", b"http", b"", b"/", b"HTTP/1.1", Headers(a="b")
    ours = messages.request(*parts)
    assert ours.copy().get_state() == Request(*parts, None, None, ours.timestamp_start, None).get_state()
