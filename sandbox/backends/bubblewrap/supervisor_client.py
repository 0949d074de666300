"""The host's side of the supervisor. What comes from inside is read as fixed-size numbers and nothing else."""

import marshal
import os
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import count

from sandbox.backends.base import ExecSpec, ProcessHandle
from sandbox.backends.bubblewrap.supervisor import EXITED, JOB, KILL, MESSAGE, NEW, SIGNAL, STOPPED
from sandbox.util.errors import SandboxError

_MOST_IDLE = 2


class SupervisorClient:
    def __init__(self, control: socket.socket, variables: Mapping[str, str]) -> None:
        self._control, self._variables = control, _encoded(variables)
        self._idle: list[tuple[int, socket.socket]] = []
        self._numbers = count()
        self._lock = threading.Lock()
        self._closed = False

    def spawn(self, job: ExecSpec) -> ProcessHandle:
        given = [*job.stdio, job.terminal]
        descriptors = list({each for each in given if each is not None})
        slots = [None if each is None else descriptors.index(each) for each in given]
        env = self._variables | _encoded({"PWD": job.cwd, **job.env})
        body = marshal.dumps((list(map(os.fsencode, job.argv)), env, os.fsencode(job.cwd), slots))
        try:
            number, channel = self._take()
            try:
                socket.send_fds(channel, [MESSAGE.pack(JOB, len(body), 0)], descriptors)
                channel.sendall(body)
            except OSError:
                channel.close()
                raise
        except OSError as error:
            raise SandboxError(f"the sandbox cannot start a command: {error.strerror}") from None
        return _Supervised(self, number, channel)

    def kill(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(MESSAGE.pack(KILL, number, 0))

    def give_back(self, number: int, channel: socket.socket, free: bool) -> None:
        with self._lock:
            if free and not self._closed and len(self._idle) < _MOST_IDLE:
                self._idle.append((number, channel))
            else:
                channel.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[1].close()

    def _take(self) -> tuple[int, socket.socket]:
        with self._lock:
            while self._idle:
                number, channel = self._idle.pop()
                try:
                    channel.recv(1, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    return number, channel
                channel.close()  # Something inside has killed that worker.
            number = next(self._numbers)
        channel, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [MESSAGE.pack(NEW, number, 0)], [theirs.fileno()])
        return number, channel


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


class _Supervised(ProcessHandle):
    def __init__(self, workers: SupervisorClient, number: int, channel: socket.socket) -> None:
        self._workers, self._number, self._channel = workers, number, channel
        self._killed = self._free = False

    def fileno(self) -> int:
        return self._channel.fileno()

    def poll(self) -> int | None:
        try:
            data = self._channel.recv(MESSAGE.size, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if len(data) < MESSAGE.size:
            return -signal.SIGKILL
        kind, code, free = MESSAGE.unpack(data)
        self.stopped = kind == STOPPED
        if (
            kind != EXITED or self._killed
        ):  # After a kill, only the end of the channel says that all are gone.
            return None
        self._free = bool(free)
        return max(-signal.NSIG, min(int(code), 255))

    def signal(self, number: int, *, group: bool = False) -> None:
        with suppress(OSError):
            self._channel.send(MESSAGE.pack(SIGNAL, number, group), socket.MSG_DONTWAIT)

    def kill(self) -> None:
        self._killed = True
        self._workers.kill(self._number)

    def close(self) -> None:
        self._workers.give_back(self._number, self._channel, self._free and not self._killed)
