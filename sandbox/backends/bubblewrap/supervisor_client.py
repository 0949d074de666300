"""The launcher's side of the supervisor protocol. Replies are untrusted, and are read only as fixed-size integers."""

import marshal
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count

from sandbox.backends.base import JOB_VARIABLE, ExecSpec, ProcessHandle
from sandbox.backends.bubblewrap.supervisor import (
    BEGIN,
    EXEC,
    EXITED,
    HAS_CHILDREN,
    KILL,
    MESSAGE,
    NEW_WORKER,
    RESIZE,
    REUSABLE,
    SIGNAL,
    SPENT,
    STOPPED,
)
from sandbox.backends.limits.defaults import OOM_SCORE
from sandbox.util.errors import SandboxError

_MAX_IDLE_WORKERS = 2


class SupervisorClient:
    """Starts commands through the supervisor's workers, and keeps a few idle workers for reuse."""

    def __init__(
        self,
        control: socket.socket,
        variables: Mapping[str, str],
        score_file: int | None,
        user: str | None = None,
    ) -> None:
        """Commands that name no user run as `user`, or without one as the supervisor does."""
        self._user = user
        with suppress(OSError):  # If the supervisor has died, `spawn` says so.
            socket.send_fds(
                control, [MESSAGE.pack(BEGIN, OOM_SCORE, 0)], [] if score_file is None else [score_file]
            )
        self._control, self._variables = control, _encoded(variables)
        self._idle: list[tuple[int, socket.socket]] = []
        # The channels of workers that may have processes left. Each reaches end-of-file when those are gone.
        self._lingering: list[socket.socket] = []
        self._worker_ids = count()
        self._lock = threading.Lock()
        self._closed = False

    def spawn(self, command: ExecSpec, terminal_state: bytes = b"") -> ProcessHandle:
        """`terminal_state` is for a supervisor that gives commands a terminal of their own."""
        streams = [*command.stdio, command.terminal]
        descriptors = list({fd for fd in streams if fd is not None})
        slots = [None if fd is None else descriptors.index(fd) for fd in streams]
        env = self._variables | _encoded({"PWD": command.cwd, **command.env})
        env |= _encoded({JOB_VARIABLE: command.marker} if command.marker else {})
        name = command.user or self._user
        user = name and (name.encode(), list(_encoded(command.env)))
        body = marshal.dumps(
            (
                list(map(os.fsencode, command.argv)),
                env,
                os.fsencode(command.cwd),
                slots,
                command.umask,
                user,
                terminal_state,
            )
        )
        try:
            worker_id, channel = self._acquire_worker()
            try:
                socket.send_fds(channel, [MESSAGE.pack(EXEC, len(body), 0)], descriptors)
                channel.sendall(body)
            except OSError:
                channel.close()
                raise
        except OSError as error:
            raise SandboxError(f"the sandbox cannot start a command: {error.strerror}") from None
        return _SupervisedProcess(self, worker_id, channel, command.terminal if terminal_state else None)

    def kill(self, worker_id: int) -> None:
        with suppress(OSError):
            self._control.send(MESSAGE.pack(KILL, worker_id, 0))

    def release_worker(self, worker_id: int, channel: socket.socket, state: int) -> None:
        with self._lock:
            if state == REUSABLE and not self._closed and len(self._idle) < _MAX_IDLE_WORKERS:
                self._idle.append((worker_id, channel))
            elif state == HAS_CHILDREN and not self._closed:
                self._lingering = [*filter(_is_still_open, self._lingering), channel]
            else:
                channel.close()

    def is_empty(self) -> bool:
        with self._lock:
            self._lingering = list(filter(_is_still_open, self._lingering))
            return not self._lingering

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[1].close()
            while self._lingering:
                self._lingering.pop().close()

    def _acquire_worker(self) -> tuple[int, socket.socket]:
        with self._lock:
            while self._idle:
                worker_id, channel = self._idle.pop()
                if _is_still_open(channel):  # Something in the sandbox may have killed that worker.
                    return worker_id, channel
            worker_id = next(self._worker_ids)
        channel, guest_end = socket.socketpair()
        with guest_end:
            socket.send_fds(self._control, [MESSAGE.pack(NEW_WORKER, worker_id, 0)], [guest_end.fileno()])
        return worker_id, channel


class SingleCommandClient(SupervisorClient):
    """For a supervisor that is its own worker."""

    def __init__(
        self,
        control: socket.socket,
        variables: Mapping[str, str],
        user: str | None,
        kill_sandbox: Callable[[], object],
    ) -> None:
        super().__init__(control, variables, None, user)
        self._kill_sandbox = kill_sandbox

    def kill(self, worker_id: int) -> None:
        self._kill_sandbox()

    def _acquire_worker(self) -> tuple[int, socket.socket]:
        return 0, self._control.dup()


def _is_still_open(channel: socket.socket) -> bool:
    """For a worker that has nothing more to say. If it has gone, this closes the channel."""
    try:
        channel.recv(1, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return True
    except OSError:
        pass
    channel.close()
    return False


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


class _SupervisedProcess(ProcessHandle):
    def __init__(
        self,
        client: SupervisorClient,
        worker_id: int,
        channel: socket.socket,
        relayed_terminal: int | None = None,
    ) -> None:
        self._relayed_terminal = relayed_terminal
        self._client, self._worker_id, self._channel = client, worker_id, channel
        self._killed, self._state = False, HAS_CHILDREN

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
            self._state = SPENT
            return -signal.SIGKILL
        kind, code, state = MESSAGE.unpack(data)
        self.stopped = kind == STOPPED
        # After a kill, only end-of-file on the channel shows that the whole process tree is gone.
        if kind != EXITED or self._killed:
            return None
        self._state = state
        return max(-signal.NSIG, min(int(code), 255))

    def signal(self, number: int, *, group: bool = False) -> None:
        with suppress(OSError):
            self._channel.send(MESSAGE.pack(SIGNAL, number, group), socket.MSG_DONTWAIT)

    def resized(self) -> None:
        if self._relayed_terminal is not None:
            with suppress(OSError):
                columns, rows = os.get_terminal_size(self._relayed_terminal)
                self._channel.send(MESSAGE.pack(RESIZE, rows, columns), socket.MSG_DONTWAIT)

    def kill(self) -> None:
        self._killed = True
        self._client.kill(self._worker_id)

    def close(self) -> None:
        self._client.release_worker(self._worker_id, self._channel, self._state)
