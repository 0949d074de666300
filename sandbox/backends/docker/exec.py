"""Runs a command in a container with Docker's `exec`, adding the signals and tree kill that its API lacks."""

import os
import select
import signal
import socket
import stat
import termios
import threading
import time
import tty
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain

from docker.errors import DockerException

from sandbox.backends.base import JOB_VARIABLE, ExecSpec, ProcessHandle, RunContext
from sandbox.backends.docker.engine import Engine, demultiplex, detach_socket
from sandbox.backends.limits.defaults import OOM_SCORE
from sandbox.util.text import printable

# The first line of output is the pid, written before anything of the command's runs.
# An engine that was started in the background passes on an ignored SIGINT, which only `env` can undo.
# The engine's own setting for the OOM score would reach the container's init, but under crun not a command.
_START_SCRIPT = """echo $$; echo {score} >/proc/self/oom_score_adj; {wait}cd "$1" || exit 126; shift
env --default-signal true 2>/dev/null && set -- env --default-signal /bin/sh -c 'exec "$@"' sandbox "$@"
exec "$@" """
# Kills a command's process tree: its session, and every process with its marker in the environment.
_KILL_TREE_SCRIPT = """leader=$1 mark=$2
for round in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do
    found=
    for file in $(grep -ls "$mark" /proc/[0-9]*/environ); do file=${file%/*}; found="$found ${file##*/}"; done
    for folder in /proc/[0-9]*; do
        read -r status 2>/dev/null < "$folder/stat" || continue
        set -- ${status##*) }
        [ "$1" = Z ] || [ "$4" != "$leader" ] || found="$found ${folder##*/}"
    done
    [ -n "$found" ] || exit 0
    kill -s KILL $found 2>/dev/null
done
exit 1"""
_TIMEOUT_SECONDS, _START_SECONDS = 10, 60
_MAX_HELPER_BYTES = 8 << 20


@dataclass(frozen=True)
class Container:
    """A running container, with the user and variables that its commands get."""

    engine: Engine
    id: str
    user: str
    variables: Mapping[str, str]
    context: RunContext
    pid: int | None  # Of its init, if the launcher may inspect that.
    has_writable_root: bool = False

    def start(self, script: str, args: Sequence[str], env: Mapping[str, str], terminal: bool) -> "ExecStream":
        return self.execute(["/bin/sh", "-c", script, "sandbox", *args], env, terminal)

    def execute(self, argv: list[str], env: Mapping[str, str], terminal: bool) -> "ExecStream":
        api = self.engine.api
        response = api.exec_create(
            self.id, argv, stdin=True, tty=terminal, user=self.user, environment=dict(env)
        )
        return ExecStream(
            self,
            response["Id"],
            detach_socket(api.exec_start(response["Id"], tty=terminal, socket=True)),
            terminal,
        )

    def output(self, script: str) -> bytes:
        """Run a helper script in the container, and return its stdout."""
        stream = self.start(script, (), {}, False)
        with stream.socket:
            stream.socket.settimeout(_START_SECONDS)
            return b"".join(data for kind, data in stream.first_frames() if kind == 1)

    def succeeds(self, script: str, *args: object) -> bool:
        """Run a helper script in the container, and return whether it exited with 0 in time."""
        with suppress(DockerException, OSError):
            stream = self.start(script, list(map(str, args)), {}, False)
            with stream.socket:
                stream.socket.settimeout(_TIMEOUT_SECONDS)
                for _ in stream.first_frames():
                    pass
                return stream.status(_TIMEOUT_SECONDS) == 0
        return False


class ExecStream:
    """The connection to one `exec`."""

    def __init__(self, container: Container, exec_id: str, connection: socket.socket, terminal: bool) -> None:
        self._api, self.id, self.socket = container.engine.api, exec_id, connection
        self.frames = self._terminal_frames() if terminal else demultiplex(connection)

    def first_frames(self) -> Iterator[tuple[int, bytes]]:
        """With a writable root, the shell may be the sandbox's own, and go on for ever."""
        left, deadline = _MAX_HELPER_BYTES, time.monotonic() + _START_SECONDS
        while left > 0 and time.monotonic() < deadline and (frame := next(self.frames, None)):
            left -= len(frame[1])
            yield frame

    def pid(self) -> int:
        """Read the pid that the script prints as its first line."""
        line, early, frames = b"", [], self.first_frames()
        while b"\n" not in line:
            self.socket.settimeout(_START_SECONDS)
            kind, data = next(frames, (1, b"the image's /bin/sh did not start it\n"))
            self.socket.settimeout(None)
            if kind == 1:
                line += data
            else:
                early.append((kind, data))
        number, _, rest = line.partition(b"\n")
        if not number.strip().isdigit() or len(number) > 20:
            raise OSError(printable(line.decode(errors="replace").strip()))
        self.frames = chain(early, [(1, rest)], self.frames)
        return int(number)

    def status(self, timeout: float = float("inf")) -> int | None:
        deadline, pause = time.monotonic() + timeout, 0.002
        while (state := self._api.exec_inspect(self.id))["Running"]:
            if time.monotonic() > deadline:
                return None
            time.sleep(pause := min(pause * 2, 0.1))
        return int(state["ExitCode"])

    def _terminal_frames(self) -> Iterator[tuple[int, bytes]]:
        with suppress(OSError):
            while data := self.socket.recv(1 << 16):
                yield 1, data


class ExecProcess(ProcessHandle):
    """A command in a container. Threads relay its stdio to and from the engine."""

    def __init__(self, container: Container, command: ExecSpec) -> None:
        self._container, self._marker = container, command.marker or os.urandom(8).hex()
        self._signals_sent: set[int] = set()
        self._code = -signal.SIGKILL
        self._kill_thread: threading.Thread | None = None
        with ExitStack() as resources:
            stdio = [os.open(os.devnull, os.O_RDWR) if fd is None else os.dup(fd) for fd in command.stdio]
            for descriptor in stdio:
                resources.callback(os.close, descriptor)
            # Docker puts either all three streams on a terminal or none.
            on_terminal = (
                command.terminal is not None and command.stdio[0] == command.stdio[1] == command.terminal
            )
            keeps_pipes = container.engine.is_podman and container.pid is not None and not on_terminal
            self._terminal = stdio[0] if on_terminal else None
            script = _START_SCRIPT.format(score=OOM_SCORE, wait="read -r _; " * keeps_pipes)
            if on_terminal and command.stdio[2] != command.terminal:
                script += f" 2>/proc/{self._open_side_stream(stdio[2], resources)}/fd/1"
            elif command.stdio[1] == command.stdio[2]:
                script += " 2>&1"
            env = {**container.variables, **command.env, JOB_VARIABLE: self._marker}
            self._stream = container.start(script, [command.cwd, *command.argv], env, on_terminal)
            resources.enter_context(self._stream.socket)
            if on_terminal:
                tty.setraw(stdio[0], termios.TCSANOW)
                self.resized()
            self._pid = self._stream.pid()
            if keeps_pipes:
                self._keep_pipes(resources)
            self._exit_read, self._exit_write = os.pipe()
            threading.Thread(
                target=self._relay_output, args=(stdio, resources.pop_all()), daemon=True
            ).start()

    def fileno(self) -> int:
        return self._exit_read

    def poll(self) -> int | None:
        return self._code

    def signal(self, number: int, *, group: bool = False) -> None:
        self._signals_sent.add(number)
        name = signal.Signals(number).name.removeprefix("SIG")  # A Mac numbers them differently.
        self._container.succeeds(
            'kill -s "$1" -- "$2" || kill -s "$1" "$2"', name, -self._pid if group else self._pid
        )

    def kill(self) -> None:
        if not self._kill_thread:
            self._signals_sent.add(signal.SIGKILL)
            self._kill_thread = threading.Thread(target=self._kill_tree, daemon=True)
            self._kill_thread.start()

    def resized(self) -> None:
        if self._terminal is not None:
            with suppress(DockerException, OSError):
                size = os.get_terminal_size(self._terminal)
                self._container.engine.api.exec_resize(self._stream.id, size.lines, size.columns)

    def close(self) -> None:
        os.close(self._exit_read)

    def _kill_tree(self) -> None:
        container = self._container
        if not (container.succeeds(_KILL_TREE_SCRIPT, self._pid, self._marker) and self._has_ended()):
            with suppress(DockerException, OSError):  # For example, no helper can start at the pids limit.
                container.engine.api.kill(container.id)
                container.context.warn("a command could not be ended by itself, so the whole sandbox was")

    def _has_ended(self) -> bool:
        """The engine is asked, since the sandbox may have replaced the shell that says so."""
        with suppress(DockerException, OSError):
            return not self._container.has_writable_root or self._stream.status(_TIMEOUT_SECONDS) is not None
        return False

    def _keep_pipes(self, resources: ExitStack) -> None:
        """Podman closes a command's stdout and stderr when it ends, so SIGPIPE would kill its background processes."""
        for number in (1, 2):
            with suppress(OSError):
                path = f"/proc/{self._container.pid}/root/proc/{self._pid}/fd/{number}"
                # Another process of the sandbox could have swapped it, so only a pipe is opened.
                with ExitStack() as stack:
                    stack.callback(os.close, handle := os.open(path, getattr(os, "O_PATH", 0)))
                    if stat.S_ISFIFO(os.fstat(handle).st_mode):
                        pipe = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
                        resources.callback(threading.Thread(target=_drain, args=(pipe,), daemon=True).start)
        self._stream.socket.sendall(b"\n")

    def _open_side_stream(self, sink: int, resources: ExitStack) -> int:
        """Start a process whose stdout is copied to `sink`. Returns its pid, for writing there through /proc."""
        stream = self._container.start("echo $$; read _", (), {}, False)
        resources.enter_context(stream.socket)
        pid = stream.pid()
        copier = threading.Thread(
            target=lambda: [_write(sink, data) for _, data in stream.frames], daemon=True
        )
        copier.start()
        resources.callback(copier.join, 3)
        resources.callback(stream.socket.shutdown, socket.SHUT_WR)
        return pid

    def _relay_output(self, stdio: list[int], resources: ExitStack) -> None:
        stream, (stop_read, stop_write) = self._stream, os.pipe()
        input_thread = threading.Thread(target=self._relay_input, args=(stdio[0], stop_read), daemon=True)
        input_thread.start()
        try:
            with suppress(DockerException, OSError), resources:
                try:
                    for kind, data in stream.frames:
                        if not _write(stdio[min(kind, 2)], data) and signal.SIGPIPE not in self._signals_sent:
                            self.signal(signal.SIGPIPE, group=True)
                    code = stream.status() or 0
                    # Docker reports 128+n for a signal, so only one that we sent can be told from an exit.
                    self._code = 128 - code if code - 128 in self._signals_sent else code
                finally:
                    os.close(stop_write)
                    with suppress(OSError):
                        stream.socket.shutdown(socket.SHUT_RDWR)
                    input_thread.join()
                    os.close(stop_read)
            if self._kill_thread:
                self._kill_thread.join()
        finally:
            os.close(self._exit_write)

    def _relay_input(self, source: int, stop_read: int) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(stop_read, select.POLLIN)
        with suppress(OSError):
            while stop_read not in dict(poller.poll()) and (data := os.read(source, 1 << 16)):
                self._stream.socket.sendall(data)
            self._stream.socket.shutdown(socket.SHUT_WR)


def _drain(pipe: int) -> None:
    os.set_blocking(pipe, True)
    while os.read(pipe, 1 << 16):
        pass
    os.close(pipe)


def _write(sink: int, data: bytes) -> bool:
    try:
        while data:
            data = data[os.write(sink, data) :]
    except OSError:
        return False
    return True
