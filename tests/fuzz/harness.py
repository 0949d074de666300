"""What the fuzz targets share: the input format, in-memory sockets, and an event loop that never sleeps."""

import asyncio
import itertools
import json
import selectors
import socket
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

from sandbox_first_proxy.enforcer import Enforcer
from sandbox_first_proxy.errors import CONNECTION_ERRORS, ProxyError
from sandbox_first_proxy.sockets import AsyncSocket

from sandbox.egress.settings import ProxySettings, Secret

HOST = "a.test"
SECRET, PLACEHOLDER = b"sk-fake-sk-0123456789", b"PLACEHOLDER_FOR_A_KEY"
KEY = Secret("KEY", PLACEHOLDER.decode(), SECRET.decode(), [HOST])
EXPECTED_ERRORS = (ProxyError, *CONNECTION_ERRORS)


class Case(NamedTuple):
    """An input is a byte of options, three read sizes that are used in turn, and the payload."""

    options: int
    sizes: bytes
    payload: bytes

    def cut(self, data: bytes | None = None) -> list[bytes]:
        """The payload, or `data`, in pieces. A size of 0 takes all the rest."""
        data, pieces, start = self.payload if data is None else data, [], 0
        for size in itertools.cycle(self.sizes):
            if start >= len(data):
                break
            pieces.append(data[start : start + (size or len(data))])
            start += len(pieces[-1])
        return pieces


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]


def seed(payload: bytes, options: int = 0, sizes: bytes = b"\7\1\x20") -> bytes:
    return bytes([options]) + sizes + payload


def target(*seeds: bytes):
    """Make a function of a `Case` into a target, whose `check` takes any bytes."""

    def decorate(function):
        def check(data: bytes) -> None:
            data = data.ljust(4, b"\0")
            function(Case(data[0], data[1:4], data[4:]))

        return Target(check, list(seeds))

    return decorate


class Peer:
    """In place of a kernel socket. It sends its pieces one at a time, and closes after `linger` seconds."""

    def __init__(self, pieces=(), linger: float = 0) -> None:
        self.pieces, self.linger = [piece for piece in reversed(pieces) if piece], linger
        self.arrived, self.written, self.has_ended = b"", b"", False

    @property
    def unread(self) -> bytes:
        return self.arrived + b"".join(reversed(self.pieces))

    async def wait(self) -> None:
        if not self.arrived:
            await asyncio.sleep(1e-6 if self.pieces else self.linger)
            self._deliver()

    def recv(self, size: int, flags: int = 0) -> bytes:
        if flags & socket.MSG_PEEK:
            self._deliver()
            return self.arrived[:size]
        if not self.arrived and not self.has_ended:
            raise BlockingIOError
        data, self.arrived = self.arrived[:size], self.arrived[size:]
        return data

    def send(self, data) -> int:
        self.written += data
        return len(data)

    def fileno(self) -> int:
        return -1

    def setblocking(self, *_) -> None:
        pass

    setsockopt = setblocking

    def _deliver(self) -> None:
        self.has_ended = not self.pieces
        self.arrived += self.pieces.pop() if self.pieces else b""


class MemorySocket(AsyncSocket):
    """The proxy's own buffering, over a `Peer`."""

    async def wait_ready(self, writing: bool = False) -> None:
        await self.socket.wait()

    def shutdown_write(self) -> None:
        pass


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer. An error that would only be logged is kept for `run` to raise."""

    def __init__(self) -> None:
        self.clock, self.faults = _Clock(), []
        super().__init__(self.clock)

    def time(self) -> float:
        return self.clock.now

    def call_exception_handler(self, context) -> None:
        self.faults.append(context.get("exception") or AssertionError(context["message"]))


_loop = cache(_Loop)


def run(coroutine):
    loop = _loop()
    loop.clock.now = 0.0
    try:
        result = loop.run_until_complete(coroutine)
    finally:
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        for timer in list(loop._scheduled):
            timer.cancel()
        faults, loop.faults = loop.faults, []
    if faults:
        raise faults[0]
    return result


def outcome(function, peer: Peer, errors=EXPECTED_ERRORS):
    """What `function(socket)` returns, or the type of its error. One that is not in `errors` is a finding."""

    async def call():
        try:
            return await function(MemorySocket(peer))
        except errors as error:
            return type(error)

    return run(call())


class RecordingEnforcer(Enforcer):
    """It is its own control channel, and keeps what the launcher would be sent."""

    def __init__(self, **settings) -> None:
        self.messages = []
        rules = {"allow": [HOST, "*.b.test:8080", "192.0.2.1:22"], "deny": [f"{HOST}/admin/**"]}
        super().__init__(ProxySettings(**rules | settings), self, None)

    def send(self, op: str, /, **fields) -> None:
        self.messages.append(json.loads(json.dumps({"op": op, **fields})))
        if "id" in fields:
            self.launcher.on_result(fields["id"], None)

    @property
    def allowed(self) -> list[dict]:
        events = (message["fields"] for message in self.messages if message["op"] == "log")
        return [event for event in events if event.get("verdict") == "allow"]

    @contextmanager
    def failing_closed(self):
        """The proxy survives an error of its own, but here it is a finding."""
        try:
            with suppress(*EXPECTED_ERRORS):
                yield
        except Exception as error:
            _loop().faults.append(error)


@contextmanager
def replaced(owner, **values):
    """Like `mock.patch.multiple`, which is too slow to enter for each input."""
    originals = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(originals)
