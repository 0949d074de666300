"""Sends prepared bytes through the proxy. It needs only Python's library, so it also runs inside a sandbox."""

import os
import pickle
import select
import socket
import ssl
import sys
from contextlib import suppress
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 30
_STALL_SECONDS = 0.3
_DATA, _HEADERS, _RST_STREAM, _PING, _END_STREAM = 0, 1, 3, 6, 1
LAST_PING = b"the last"
_unread = []


def shrink_buffers(sock):
    """Small segments keep the peer's send buffer small too, so its writes soon block if nothing is read."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)


def take_frames(buffer):
    """Remove the whole HTTP/2 frames from a bytearray, and yield each as (type, flags, stream, payload)."""
    while len(buffer) >= (end := 9 + int.from_bytes(buffer[:3], "big")):
        frame = buffer[3], buffer[4], int.from_bytes(buffer[5:9], "big"), bytes(buffer[9:end])
        del buffer[:end]
        yield frame


def converse(proxy, context, data, target=None, alpn=None, streams=None, half_close=False, read=True):
    """Send `data` on a new connection: after a CONNECT to `target` if given, and in TLS if `alpn` is.

    Returns the answer, once the connection or all the HTTP/2 `streams` have ended. Stream 0 ends with the reply
    to `LAST_PING`. Without `read`, it sends until the proxy takes no more, and leaves the connection open.
    """
    sock = socket.socket()
    if not read:
        shrink_buffers(sock)
    sock.settimeout(TIMEOUT_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.connect(proxy)
    if target:
        sock.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
        assert sock.recv(99).startswith(b"HTTP/1.1 200")
    if alpn:
        context.set_alpn_protocols([alpn])
        sock = context.wrap_socket(sock, server_hostname=target.partition(":")[0])
    sock.setblocking(False)
    if read:
        with sock:
            return _send_and_read(sock, memoryview(data), streams and set(streams), half_close)
    _unread.append(sock)
    rest = memoryview(data)
    while rest and select.select([], [sock], [], _STALL_SECONDS)[1]:
        rest = _send_some(sock, rest)
    return b""


def _send_some(sock, rest):
    try:
        return rest[sock.send(rest[: 1 << 16]) :]
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return rest
    except OSError:  # The proxy has ended the connection.
        return rest[:0]


def _send_and_read(sock, rest, streams, half_close):
    answer, unparsed = bytearray(), bytearray()
    while streams is None or streams:
        readable, writable, _ = select.select([sock], [sock] if rest else [], [], TIMEOUT_SECONDS)
        assert readable or writable, f"the proxy fell silent after {bytes(answer[-300:])}"
        if writable and not (rest := _send_some(sock, rest)) and half_close:
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_WR)
        try:
            if not (data := sock.recv(1 << 16)):
                break
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            continue
        except OSError:
            break
        answer += data
        if streams:
            unparsed += data
            for kind, flags, stream, payload in take_frames(unparsed):
                is_last = kind in (_DATA, _HEADERS) and flags & _END_STREAM
                if is_last or kind == _RST_STREAM or (kind, payload) == (_PING, LAST_PING):
                    streams.discard(stream)
    return bytes(answer)


class SandboxedClient:
    """This file, running in a real sandbox. Conversations and answers pass through files in the workspace."""

    def __init__(self, env, flags):
        self._work = env.work
        with open(__file__) as source:
            (env.work / "raw_client.py").write_text(source.read())
        self._process = env.start("python3 raw_client.py", flags)

    def play(self, *conversations):
        """Each is a dict of arguments for `converse`. The connections that were last left open are closed."""
        (self._work / "conversations").write_bytes(pickle.dumps(conversations))
        print(file=self._process.stdin, flush=True)
        assert self._process.stdout.readline(), self._process.stderr.read()
        return pickle.loads((self._work / "answers").read_bytes())

    def finish(self):
        """End the run, which completes its record."""
        errors = self._process.communicate(timeout=TIMEOUT_SECONDS)[1]
        assert self._process.returncode == 0, errors


def _main():
    proxy, context = urlsplit(os.environ["http_proxy"]), ssl.create_default_context()
    print(flush=True)
    while sys.stdin.readline():
        while _unread:
            _unread.pop().close()
        with open("conversations", "rb") as given, open("answers", "wb") as answers:
            address = proxy.hostname, proxy.port
            pickle.dump([converse(address, context, **each) for each in pickle.load(given)], answers)
        print(flush=True)


if __name__ == "__main__":
    _main()
