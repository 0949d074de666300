"""The client's end of the protocol. The library, the CLI, the agent and the adapters all reach a sandbox by it."""

import os
import socket
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Protocol, Self

from sandbox.egress.approvals import Answer, Ask
from sandbox.runtime import protocol
from sandbox.runtime.protocol import Message
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import SandboxError
from sandbox.util.version import VERSION

Receiver = Callable[[Message], object]
GREETING_SECONDS = 30
LEFT: Message = {"op": "closed", "failure": "this sandbox is no longer connected"}


class Transport(Protocol):
    def send(self, message: Message, descriptor: int | None = None) -> None:
        """It never blocks."""

    def close(self) -> None: ...


class Connection:
    """Any thread may use it. Receivers are called in the transport's thread, so they must not wait for a reply."""

    greeting: Message  # What the owner says of its sandbox.
    _transport: Transport

    def __init__(self) -> None:
        self.closed: Message | None = None  # The owner's last message, or our own in its place.
        self._receivers: dict[int, Receiver] = {}
        self._ids, self._lock, self._ended = count(), threading.Lock(), threading.Event()
        self._ask: Ask | None = None
        self._pid = os.getpid()

    @classmethod
    def to_new(cls, run_config: RunConfig) -> Self:
        """Start an unnamed sandbox, whose owner is a thread of this process."""
        from sandbox.runtime.owner.thread import OwnerThread

        connection = cls()
        connection._transport = OwnerThread(run_config, connection._receive)
        if run_config.ask:
            connection.answer_with(run_config.ask)
        return connection

    @classmethod
    def over(cls, stream: socket.socket, name: str, on_starting: Receiver = len) -> Self:
        """Take over a stream that leads to an owner, and wait for its greeting."""
        connection, messages = cls(), _messages(stream)
        try:
            while (first := next(messages, {})).get("op") == "starting":
                on_starting(first)
            _check_greeting(first, name)
        except BaseException:
            stream.close()
            raise
        stream.settimeout(None)
        connection.greeting, connection._transport = first, _StreamTransport(stream)
        if first["nonce"]:
            connection.tell("hello", nonce=first["nonce"])
        threading.Thread(target=connection._read, args=[messages], daemon=True).start()
        return connection

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which must not close its parent's sandbox."""
        return os.getpid() != self._pid

    def request(self, op: str, receiver: Receiver, descriptor: int | None = None, /, **fields: object) -> int:
        """`receiver` gets each message for the request, up to a `reply`, an `error` or an `exit`."""
        with self._lock:
            number, closed = next(self._ids), self.closed
            if not closed:
                self._transport.send({"op": op, "id": number, **fields}, descriptor)
                self._receivers[number] = receiver
        if closed:
            receiver(self._as_error(closed))
        return number

    def call(self, op: str, /, **fields: object) -> Future[Any]:
        return self._call(op, fields)[1]

    def tell(self, op: str, /, **fields: object) -> None:
        """For a request whose result does not matter."""
        if not self.closed:
            self._transport.send({"op": op, **fields})

    @contextmanager
    def holding(self, op: str, /, **fields: object) -> Iterator[Any]:
        """For a request whose effect lasts until it is released."""
        number, future = self._call(op, fields)
        try:
            yield future.result()
        finally:
            with suppress(SandboxError):
                self.call("release", request=number).result()

    def answer_with(self, ask: Ask) -> None:
        self._ask = ask
        self.call("ask").result()

    def stop(self, *, gently: bool = False) -> None:
        """End the sandbox, and wait for that."""
        self.tell("stop", gently=gently)
        self._ended.wait()
        self._transport.close()

    def close(self) -> None:
        """Leave a named sandbox."""
        self._receive(LEFT)
        self._transport.close()

    def _call(self, op: str, fields: dict[str, object]) -> tuple[int, Future[Any]]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()  # A cancelled task must not cancel it: the request has been sent.

        def receive(message: Message) -> None:
            if message["op"] == "error":
                future.set_exception(protocol.to_error(message))
            else:
                future.set_result(message["result"])

        return self.request(op, receive, **fields), future

    def _read(self, messages: Iterator[Message]) -> None:
        try:
            for message in messages:
                self._receive(message)
        finally:
            name = self.greeting["name"]
            failure = (
                f"the owner of sandbox {name} was killed, and all in it\nto start it again: sandbox up {name}"
            )
            self._receive({"op": "closed", "failure": failure})

    def _receive(self, message: Message) -> None:
        match message["op"]:
            case "hello":
                self.greeting = message
            case "question":
                self._on_question(message)
            case "closed":
                with self._lock:
                    self.closed = self.closed or message
                    receivers, self._receivers = self._receivers, {}
                for receiver in receivers.values():
                    receiver(self._as_error(self.closed))
                self._ended.set()
            case op:
                with self._lock:
                    is_last = op in ("reply", "error", "exit")
                    found = (self._receivers.pop if is_last else self._receivers.get)(
                        message.get("id", -1), None
                    )
                if found:
                    found(message)

    def _on_question(self, message: Message) -> None:
        def reply(answer: Answer) -> None:
            self.tell(
                "answer", question=message["question"], answer=answer if isinstance(answer, str) else "no"
            )

        try:
            self._ask(message["host"], message["port"], reply) if self._ask else reply("no")
        except Exception:
            reply("no")

    def _as_error(self, closed: Message) -> Message:
        name = self.greeting["name"]
        stopped = f"sandbox {name} was stopped\nto start it again: sandbox up {name}" if name else None
        return protocol.error_message(
            None, SandboxError(closed["failure"] or stopped or "this sandbox is closed")
        )


def _check_greeting(message: Message, name: str) -> None:
    restart = f"sandbox stop {name} && sandbox up {name}"
    if message.get("op") == "error":
        raise protocol.to_error(message)
    if message.get("op") == "silence":
        raise SandboxError(f"sandbox {name} does not answer\nto restart it: {restart}")
    if not message:
        raise SandboxError(
            f"the owner of sandbox {name} closed the connection: it is stopping, or this process is in a sandbox"
        )
    if message.get("v") != protocol.VERSION:
        raise SandboxError(
            f"sandbox {name} was started by release {message.get('release')}, which {VERSION} cannot talk to\n"
            f"use that release, or restart it with this one: {restart}"
        )


def _messages(stream: socket.socket) -> Iterator[Message]:
    frames = protocol.MessageReader()
    try:
        while received := stream.recv(1 << 18):
            yield from frames.feed(received)
    except TimeoutError:
        yield {"op": "silence"}
    except (OSError, ValueError):
        return


class _StreamTransport:
    """What the socket does not take at once is left to a thread, so that an asyncio loop can send too."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._queue = deque[tuple[memoryview, list[int]]]()

    def send(self, message: Message, descriptor: int | None = None) -> None:
        frame = memoryview(protocol.encode(message))
        with self._lock:
            self._queue.append((frame, [] if descriptor is None else [os.dup(descriptor)]))
            if len(self._queue) == 1 and not self._send_first(socket.MSG_DONTWAIT):
                threading.Thread(target=self._flush, daemon=True).start()
            elif len(self._queue) == 1:
                self._queue.clear()

    def close(self) -> None:
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)
        self._stream.close()

    def _flush(self) -> None:
        while True:
            if self._send_first(0):
                with self._lock:
                    self._queue.popleft()
                    if not self._queue:
                        return

    def _send_first(self, flags: int) -> bool:
        """Returns whether nothing is left of the first frame. If the owner has gone, the reader reports that."""
        frame, descriptors = self._queue[0]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        try:
            frame = frame[self._stream.sendmsg([frame], rights, flags) :]
        except BlockingIOError:
            return False
        except OSError:
            frame = frame[:0]
        for descriptor in descriptors:
            os.close(descriptor)
        self._queue[0] = frame, []
        return not frame
