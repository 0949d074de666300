"""A real sandbox whose proxy is watched during a flood, and an origin that sends one."""

import socket
import threading
import time
from contextlib import suppress

from support import frames as f
from support.env import memory_peak, wait_for
from support.frames import CLIENT_PREFACE, SERVER_PREFACE
from support.origins import NAME, Origin, network_events, origin_flags, tcp_server
from support.raw_client import SandboxedClient, shrink_buffers, take_frames

MIB = 1 << 20


class Run:
    """A sandbox that may reach an ordinary origin and `ports`. Its proxy has already served a request."""

    def __init__(self, env, *ports):
        self.env, self.origin = env, Origin(env)
        rules = [f"GET,POST {NAME}:{port}/ok/**" for port in (self.origin.port, *ports)]
        flags = [word for rule in rules for word in ("--allow", rule)]
        self.client = SandboxedClient(env, [*flags, *origin_flags(env, None, allow=False)])
        self.check_ordinary_request()
        self.proxy = env.proxy()

    def check_ordinary_request(self):
        port = self.origin.port
        [answer] = self.client.play(http2(port, f.headers(1, head(port, "/ok/ordinary")), streams=[1]))
        assert b"hello" in answer

    def count_in_record(self, text):
        """The last line of a live record may be incomplete, so this does not parse it."""
        [record] = self.env.state.glob("runs/*.jsonl")
        return record.read_text().count(text)

    def wait_until_idle(self):
        def is_idle():
            before = self.proxy.cpu_times()
            time.sleep(0.05)
            return self.proxy.status() == "sleeping" and self.proxy.cpu_times() == before

        wait_for(is_idle)

    def check_flat(self, flood, mib):
        """Calls `flood(1)` and then `flood(10)`. The second may take twice the memory of the first, and some slack.

        How many frames one read holds depends on scheduling, and their events can take most of the bound `mib`.
        """
        start, growth = memory_peak(self.proxy), []
        for scale in (1, 10):
            flood(scale)
            self.wait_until_idle()
            growth.append((memory_peak(self.proxy) - start) / MIB)
        print("the peak grew by {:.1f} MiB, and by {:.1f} MiB at ten times the flood".format(*growth))
        self.finish()
        assert growth[1] < mib and growth[1] < 2 * growth[0] + 0.75 * mib, growth

    def finish(self):
        self.check_ordinary_request()
        self.client.finish()
        assert [event for event in self.env.events() if event["type"] == "proxy"] == []
        reasons = {event["reason"] for event in network_events(self.env)}
        assert [each for each in reasons if "error of its own" in each or "out of memory" in each] == []


def head(port, path="/ok/", method="GET"):
    return [(":method", method), (":scheme", "https"), (":authority", f"{NAME}:{port}"), (":path", path)]


def http2(port, data, alpn="h2", **options):
    return {"target": f"{NAME}:{port}", "alpn": alpn, "data": CLIENT_PREFACE + data, **options}


def on_streams(count, make):
    return b"".join(map(make, range(1, 2 * count, 2)))


class HostileOrigin:
    """Once it has `requests` requests on a connection, it sends `pieces`, for as long as the proxy takes them."""

    def __init__(self, env, is_http2, reads=True, requests=1):
        self._is_http2, self._reads, self._requests = is_http2, reads, requests
        self.pieces, self.done = [], threading.Event()
        server = tcp_server(env, self._serve)
        self.port = server.port
        if not reads:
            shrink_buffers(server.socket)
        self._test_ended = threading.Event()
        env.cleanup.callback(self._test_ended.set)

    def flood(self, run, pieces, read=True):
        self.pieces = pieces
        self.done.clear()
        if self._is_http2:
            data = on_streams(self._requests, lambda stream: f.headers(stream, head(self.port)))
            wire = http2(self.port, data, alpn=None, streams=[1])
        else:
            wire = {
                "data": f"GET http://{NAME}:{self.port}/ok/ HTTP/1.1\r\nConnection: close\r\n\r\n".encode()
            }
        [answer] = run.client.play(wire | {"read": read})
        wait_for(self.done.is_set)
        return answer

    def _serve(self, sock):
        if self._is_http2:
            sock.sendall(SERVER_PREFACE)
            sock.recv(len(CLIENT_PREFACE) - len(SERVER_PREFACE), socket.MSG_WAITALL)
        buffer, count = bytearray(), 0
        while count < self._requests and (data := sock.recv(65536)):
            buffer += data
            count += sum(kind == f.HEADERS for kind, *_ in take_frames(buffer)) if self._is_http2 else 1
        if self._reads:
            threading.Thread(target=self._discard, args=(sock,), daemon=True).start()
        with suppress(OSError):
            for piece in self.pieces:
                sock.sendall(piece)
        self.done.set()
        self._test_ended.wait()

    def _discard(self, sock):
        with suppress(OSError):
            while sock.recv(65536):
                pass
