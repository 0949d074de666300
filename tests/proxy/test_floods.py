"""Floods and malformed frames, from a client or an origin, against the confined proxy of a real sandbox.

Each flood is sent twice, the second time ten times as large, and its bound is for both together.
With `-s`, each flood prints how much the proxy's peak memory grew.
"""

import socket

import pytest
from sandbox_first_proxy import limits
from support import frames as f
from support.env import wait_for
from support.floods import MIB, HostileOrigin, Run, head, http2, on_streams
from support.frames import CANCEL, LARGEST_WINDOW, frame
from support.malformed_frames import malformed_frames
from support.origins import Origin, network_events, nginx
from support.raw_client import LAST_PING

PING = frame(f.PING, 0, bytes(8))
# One field of 4000 bytes goes into the dynamic table, and each further byte of the block repeats it.
HPACK_BOMB = b"\x40\x01a\x7f\xa1\x1e" + b"b" * 4000 + b"\xbe" * 12000


def then_ping(port, data):
    """It is over when the proxy has worked through `data`, or has ended the connection."""
    return http2(port, data + frame(f.PING, 0, LAST_PING), streams=[0])


def was_cut_off(answer):
    kinds = [kind for kind, *_ in f.parse(answer)]
    assert (f.GOAWAY in kinds) != (LAST_PING in answer)
    return f.GOAWAY in kinds


def resets(port, count, reset):
    start = f.block(head(port, method="POST"))
    return on_streams(count, lambda stream: frame(f.HEADERS, stream, start, f.END_HEADERS) + reset(stream))


def open_post(port):
    return f.headers(1, head(port, method="POST"), end=False)


def unknown_settings(count):
    """Each has an identifier of its own. RFC 9113 section 6.5.2 says to ignore them."""
    return b"".join(f.settings(dict.fromkeys(range(at, at + 100), 1)) for at in range(100, count, 100))


# The frames for a port and a scale, the bound in MiB, and whether the proxy ends the connection at scale 10.
CLIENT_FLOODS = {
    "rapid reset": (
        lambda port, n: resets(port, 1100 * n, lambda s: frame(f.RST_STREAM, s, CANCEL)),
        12,
        True,
    ),
    "provoked reset": (
        lambda port, n: resets(port, 1100 * n, lambda s: f.window_update(s, LARGEST_WINDOW)),
        12,
        True,
    ),
    "empty CONTINUATION": (lambda _, n: frame(f.HEADERS, 1) + frame(f.CONTINUATION, 1) * 10000 * n, 4, True),
    "full CONTINUATION": (
        lambda _, n: frame(f.HEADERS, 1) + frame(f.CONTINUATION, 1, bytes(16384)) * 100 * n,
        8,
        True,
    ),
    "PING": (lambda _, n: PING * 4000 * n, 4, False),
    "SETTINGS": (lambda _, n: f.settings({4: 1000}) * 2000 * n, 4, False),
    "unknown SETTINGS": (lambda _, n: unknown_settings(3000 * n), 4, None),
    "empty DATA": (lambda port, n: open_post(port) + frame(f.DATA, 1) * 4000 * n, 4, False),
    "PRIORITY": (lambda _, n: on_streams(4000 * n, lambda s: frame(f.PRIORITY, s, bytes(5))), 4, False),
    "WINDOW_UPDATE": (lambda _, n: f.window_update(0, 1) * 4000 * n, 4, False),
    "HPACK bomb": (
        lambda port, n: on_streams(
            10 * n, lambda s: frame(f.HEADERS, s, f.block(head(port)) + HPACK_BOMB, f.END_HEADERS)
        ),
        4,
        True,
    ),
    "frame of 16 MiB": (lambda _, n: frame(f.DATA, 1, bytes(n * 3 * MIB // 2), length=16 * MIB - 1), 4, True),
}


@pytest.mark.parametrize("name", CLIENT_FLOODS)
def test_a_clients_flood_leaves_memory_flat(env, name):
    make, mib, is_cut_off = CLIENT_FLOODS[name]
    silent = env.cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    run, answers = Run(env, silent), []
    run.check_flat(lambda scale: answers.extend(run.client.play(then_ping(silent, make(silent, scale)))), mib)
    assert is_cut_off in (None, was_cut_off(answers[-1]))


@pytest.mark.parametrize("asks_for", ["pings", "refusals"])
def test_a_client_that_never_reads_leaves_memory_flat(env, asks_for):
    run = Run(env)
    port = run.origin.port
    refused = f.block(head(port, "/no"))

    def flood(scale):
        if asks_for == "pings":
            data = PING * 50000 * scale
        else:
            data = f.window_update(0, 1 << 30) + on_streams(
                5000 * scale, lambda stream: frame(f.HEADERS, stream, refused, 5) + PING * 30
            )
        run.client.play(http2(port, data, read=False))

    run.check_flat(flood, 8)


def leave_downloads_unread(run, port, name, mib, origin=None):
    """The client asks for a file on every stream, opens its windows wide and reads nothing."""
    (run.env.home / "ok").mkdir(exist_ok=True)
    with open(run.env.home / f"ok/{name}", "wb") as file:
        file.truncate(mib * MIB)
    requests = on_streams(limits.MAX_STREAMS, lambda stream: f.headers(stream, head(port, f"/ok/{name}")))
    windows = f.settings({4: LARGEST_WINDOW}) + f.window_update(0, 1 << 30)
    run.client.play(http2(port, windows + requests, read=False))
    wait_for(lambda: run.count_in_record(f'"/ok/{name}"') == limits.MAX_STREAMS)
    if origin:  # It takes a while over so many handshakes, and meanwhile the proxy is idle.
        wait_for(lambda: origin.paths.count(f"/ok/{name}") == limits.MAX_STREAMS, 60)
    run.wait_until_idle()


@pytest.mark.parametrize("version", ["HTTP/1", "HTTP/2"])
def test_a_hundred_unread_downloads_are_not_buffered(env, version):
    """They come to 400 MiB, and then to 4000 MiB."""
    origin = Origin(env, folder=env.home) if version == "HTTP/1" else None
    port = origin.port if origin else nginx(env)
    run = Run(env, port)
    run.check_flat(lambda scale: leave_downloads_unread(run, port, scale, 4 * scale, origin), 128)
    outcomes = [event for event in env.events() if event["type"] == "outcome"]
    assert sum(event["status"] == 200 and bool(event["error"]) for event in outcomes) > limits.MAX_STREAMS


def test_the_memory_of_abandoned_downloads_is_used_again(env):
    """One connection, and then five more. Each is closed before the next is opened."""
    run = Run(env, port := nginx(env))

    def flood(scale):
        for number in range(1 if scale == 1 else 5):
            leave_downloads_unread(run, port, f"{scale}-{number}", 4)

    run.check_flat(flood, 128)


H1_OK, H2_OK = b"HTTP/1.1 200 OK\r\n", f.headers(1, [(":status", "200")])
H1_CHUNKED, H1_FIELDS = (
    H1_OK + b"Transfer-Encoding: chunked\r\n\r\n",
    b"X-Note: abcdefghijklmnopqrstuv\r\n" * 32768,
)
H1_EARLY_HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: " + b"a" * 2000 + b"\r\n\r\n"
H2_EARLY_HINTS = f.headers(1, [(":status", "103"), ("link", "a" * 2000)], end=False)
LARGEST_CONTINUATION = frame(f.CONTINUATION, 1, bytes(limits.MAX_READ_BYTES))
# The pieces for a scale, the bound in MiB, and whether the request fails at scale 10.
ORIGIN_FLOODS = {
    "HTTP/1 1xx": (lambda n: [H1_EARLY_HINTS * 250] * n + [H1_OK + b"Content-Length: 0\r\n\r\n"], 4, False),
    "HTTP/1 headers": (lambda n: [H1_OK] + [H1_FIELDS] * 2 * n, 4, True),
    "HTTP/1 trailers": (lambda n: [H1_CHUNKED + b"0\r\n"] + [H1_FIELDS] * 2 * n, 4, True),
    "HTTP/1 chunk extension": (lambda n: [H1_CHUNKED + b"1;"] + [b"a" * MIB] * 2 * n, 4, True),
    "HTTP/2 1xx": (lambda n: [H2_EARLY_HINTS * 250] * n + [H2_OK], 4, False),
    "HTTP/2 PING": (lambda n: [PING * 4000] * n + [H2_OK], 24, None),
    "HTTP/2 PING, with no reply read": (lambda n: [PING * 40000] * n + [H2_OK], 24, True),
    "HTTP/2 empty CONTINUATION": (
        lambda n: [frame(f.HEADERS, 1)] + [frame(f.CONTINUATION, 1) * 10000] * n,
        4,
        True,
    ),
    "HTTP/2 full CONTINUATION": (lambda n: [frame(f.HEADERS, 1)] + [LARGEST_CONTINUATION] * 80 * n, 40, True),
    "HTTP/2 HPACK bomb": (
        lambda n: [frame(f.HEADERS, 1, b"\x88" + HPACK_BOMB + b"\xbe" * 20000 * n, 5)],
        4,
        True,
    ),
}


@pytest.mark.parametrize("name", ORIGIN_FLOODS)
def test_an_origins_flood_leaves_memory_flat(env, name):
    make, mib, fails = ORIGIN_FLOODS[name]
    hostile = HostileOrigin(env, name.startswith("HTTP/2"), reads="no reply" not in name)
    run = Run(env, hostile.port)
    run.check_flat(lambda scale: hostile.flood(run, make(scale)), mib)
    last = network_events(env, port=hostile.port, verdict="allow")[-1]
    [outcome] = [event for event in env.events() if event["type"] == "outcome" and event["id"] == last["id"]]
    assert fails in (None, bool(outcome["error"]))


def test_large_interim_responses_do_not_pile_up_for_a_client_that_never_reads(env):
    """No flow control window covers them. Each of ten streams gets 2 of 200 KB, and then 20."""
    hostile = HostileOrigin(env, is_http2=True, requests=10)
    run = Run(env, hostile.port)
    hints = f.block([(":status", "103"), *[("link", "a" * 5000)] * 40])
    one_each = on_streams(10, lambda stream: frame(f.HEADERS, stream, hints, f.END_HEADERS))
    run.check_flat(lambda scale: hostile.flood(run, [one_each] * 2 * scale, read=False), 32)


def test_a_malformed_frame_never_reaches_the_origin_or_upsets_the_proxy(env):
    run = Run(env)
    origin, reached, upset = run.origin, [], []
    for name, data in malformed_frames(origin.port).items():
        requests, errors = len(origin.requests), run.count_in_record("error of its own")
        run.client.play(http2(origin.port, data, streams=[3]))
        reached += [name] * (len(origin.requests) > requests)
        upset += [name] * (run.count_in_record("error of its own") > errors)
    assert (reached, upset) == ([], [])
    run.finish()
    assert set(origin.paths) == {"/ok/ordinary"}
