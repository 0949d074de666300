"""A response that curl or a browser reads arrives, and one that cannot be read gets its true cause."""

import gzip

import h11
import pytest
from support.env import ok
from support.origins import NAME, origin_flags, tcp_server

OK, BODY = b"HTTP/1.1 200 OK\r\n", b"Content-Length: 2\r\n\r\nok"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
READABLE = {
    "early_hints": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + BODY,
    "unasked_continue": b"HTTP/1.1 100 Continue\r\nContent-Length: 5\r\n\r\n" + OK + BODY,
    "chunks_and_length": OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
    "folded": OK + b"X-A: b\r\n c\r\n" + BODY,
    "bare_lf": b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok",
    "until_closed": b"HTTP/1.0 200\r\n\r\nok",
    "same_length_twice": OK + b"Content-Length: 2\r\n" + BODY,
    "length_list": OK + b"Content-Length: 2, 2\r\n\r\nok",
    "padded_length": OK + b"Content-Length: 0002 \r\n\r\nok",
    "length_that_is_no_number": OK + b"Content-Length: unknown\r\n\r\nok",
    "latin_1": OK + b"Content-Disposition: attachment; filename=caf\xe9\r\n" + BODY,
    "space_before_colon": OK + b"X-A : b\r\n" + BODY,
    "odd_names": OK + b"X A: b\r\n: c\r\nX(\xe9): d\r\nno colon\r\n" + BODY,
    "cr_and_nul": OK + b"X: a\rSet-Cookie: b\0\r\n" + BODY,
    "status_999": b"HTTP/1.1 999 Nope\r\n" + BODY,
    "odd_status_line": b"\r\nhttp/1.1  200  All \xe9 fine\r\n" + BODY,
    "long_headers": OK + b"X-A: %s\r\n" % (b"a" * 30000) * 3 + BODY,
    "odd_chunks": CHUNKED + b"000000000000000001 ;a=b\no\n1\r\nk\r\n0\r\nX : y\r\n\r\n",
    "chunked_twice": OK + b"Transfer-Encoding: Chunked\r\n" * 2 + b"\r\n2\r\nok\r\n0\r\n\r\n",
    "chunked_in_1_0": CHUNKED.replace(b"1.1", b"1.0") + b"2\r\nok\r\n0\r\n\r\n",
    "identity": OK + b"Transfer-Encoding: identity\r\n" + BODY,
    "gzip_for_one_hop": OK + b"Transfer-Encoding: gzip\r\n\r\n" + gzip.compress(b"ok"),
    "more_than_its_length": OK + BODY + b"\r\nextra",
}
UNREADABLE = {
    "does not start with an HTTP status line": b"SSH-2.0-OpenSSH\r\n",
    "two different Content-Lengths": OK + b"Content-Length: 1\r\n" + BODY,
    "over the limit of 320 KiB": OK + b"X: " + b"a" * 400_000,
    "before the end of its response's headers": OK + b"X: a",
    "closed the connection without an answer": b"",
}


def serve(env, answers, context=None):
    def respond(connection):
        with context.wrap_socket(connection, server_side=True) if context else connection as client:
            client.sendall(answers[int(client.recv(9999).split()[1][1:])])

    return tcp_server(env, respond).port


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_odd_responses_reach_curl(env, origin, version):
    port = serve(env, list(READABLE.values()), origin.context)
    url = f"https://{NAME}:{port}/[0-{len(READABLE) - 1}]"
    output = ok(
        env.run(
            "curl", "-sS", "--compressed", f"--http{version}", "-w", "\n", url, flags=origin_flags(env, port)
        )
    )
    assert dict(zip(READABLE, output.splitlines(), strict=True)) == dict.fromkeys(READABLE, "ok")


def test_what_the_client_gets_can_be_read_in_only_one_way(env, start_proxy):
    port = serve(env, list(READABLE.values()))
    proxy = start_proxy(allow=[f"{NAME}:{port}"])
    for number in range(len(READABLE)):
        answer = proxy.send(f"GET http://{NAME}:{port}/{number} HTTP/1.1\r\n\r\n".encode())
        strict = h11.Connection(h11.CLIENT, 1 << 20)
        strict.send(h11.Request(method="GET", target="/", headers=[("Host", NAME)]))
        strict.receive_data(answer)
        while not isinstance(event := strict.next_event(), h11.EndOfMessage):
            assert event is not h11.NEED_DATA
        assert strict.trailing_data[0] == b"" and b"\rSet-Cookie" not in answer


def test_a_response_whose_chunks_are_malformed_is_cut_off(env):
    endings = {
        "longer than its size": b"1\r\nab\r\n0\r\n\r\n",
        "malformed chunk size": b"0x1\r\na\r\n0\r\n\r\n",
        "trailers are too long": b"0\r\n" + b"X: %s\r\n" % (b"a" * 1000) * 70 + b"\r\n",
        "line in its chunked body is too long": b"1;" + b"a" * 70000,
    }
    port = serve(env, [CHUNKED + ending for ending in endings.values()])
    script = "; ".join(
        f"curl -s http://{NAME}:{port}/{number} >&2; echo $?" for number in range(len(endings))
    )
    assert "0" not in env.sh(script, origin_flags(env, port)).stdout.split()
    errors = [event["error"] for event in env.events() if event["type"] == "outcome"]
    assert all(cause in error for cause, error in zip(endings, errors, strict=True))


def test_an_unreadable_response_gets_its_true_cause_and_the_debug_switch_shows_more(env):
    port = serve(env, list(UNREADABLE.values()))
    argv, flags = ("curl", "-s", f"http://{NAME}:{port}/[0-{len(UNREADABLE) - 1}]"), origin_flags(env, port)
    result = env.run(*argv, flags=flags)
    errors = [event["error"] for event in env.events() if event["type"] == "outcome"]
    assert all(
        cause in error and error in result.stdout for cause, error in zip(UNREADABLE, errors, strict=True)
    )
    details = env.run(*argv, flags=[*flags, "--debug-proxy"]).stderr
    assert "connected to 127.0.0.1" in details and "MalformedError" in details and result.stderr == ""
