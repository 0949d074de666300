"""A command in a container: Docker's `exec`, with the signals and the ending that its API lacks."""

import os
import select
import signal
import socket
import termios
import threading
import time
import tty
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain

from docker.errors import DockerException

from sandbox.backends.base import ExecSpec, ProcessHandle, RunContext
from sandbox.backends.docker.engine import Engine, frames, own

# The first line of output is the pid, written before anything of the command's runs.
# An engine that was started in the background hands down an ignored SIGINT, which only `env` can undo.
_START = """echo $$; cd "$1" || exit 126; shift
env --default-signal true 2>/dev/null && set -- env --default-signal /bin/sh -c 'exec "$@"' sandbox "$@"
exec "$@" """
# A job's tree is its session, and whatever still has its mark in the environment.
_END_TREE = """leader=$1 mark=$2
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
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Container:
    engine: Engine
    name: str
    user: str
    variables: Mapping[str, str]
    context: RunContext

    def start(
        self, script: str, words: Sequence[str], env: Mapping[str, str], terminal: bool
    ) -> "ExecStream":
        api = self.engine.api
        argv = ["/bin/sh", "-c", script, "sandbox", *words]
        made = api.exec_create(
            self.name, argv, stdin=True, tty=terminal, user=self.user, environment=dict(env)
        )
        return ExecStream(
            self, made["Id"], own(api.exec_start(made["Id"], tty=terminal, socket=True)), terminal
        )

    def succeeds(self, script: str, *words: object) -> bool:
        with suppress(DockerException, OSError):
            stream = self.start(script, list(map(str, words)), {}, False)
            with stream.socket:
                stream.socket.settimeout(_TIMEOUT_SECONDS)
                for _ in stream.pieces:
                    pass
                return stream.status(_TIMEOUT_SECONDS) == 0
        return False


class ExecStream:
    def __init__(self, container: Container, name: str, connection: socket.socket, terminal: bool) -> None:
        self._api, self.name, self.socket = container.engine.api, name, connection
        self.pieces = self._raw() if terminal else frames(connection)

    def pid(self) -> int:
        line, early = b"", []
        while b"\n" not in line:
            kind, data = next(self.pieces, (1, b"it ended at once\n"))
            if kind == 1:
                line += data
            else:
                early.append((kind, data))
        number, _, rest = line.partition(b"\n")
        if not number.strip().isdigit():
            raise OSError(line.decode(errors="replace").strip())
        self.pieces = chain(early, [(1, rest)], self.pieces)
        return int(number)

    def status(self, patience: float = float("inf")) -> int | None:
        deadline, pause = time.monotonic() + patience, 0.002
        while (state := self._api.exec_inspect(self.name))["Running"]:
            if time.monotonic() > deadline:
                return None
            time.sleep(pause := min(pause * 2, 0.1))
        return int(state["ExitCode"])

    def _raw(self) -> Iterator[tuple[int, bytes]]:
        with suppress(OSError):
            while data := self.socket.recv(1 << 16):
                yield 1, data


class Exec(ProcessHandle):
    def __init__(self, container: Container, job: ExecSpec) -> None:
        self._container, self._mark = container, os.urandom(8).hex()
        self._sent: set[int] = set()
        self._code = -signal.SIGKILL
        self._killing: threading.Thread | None = None
        with ExitStack() as held:
            stdio = [os.open(os.devnull, os.O_RDWR) if each is None else os.dup(each) for each in job.stdio]
            for descriptor in stdio:
                held.callback(os.close, descriptor)
            # Docker's terminal is all three streams or none.
            on_terminal = job.terminal is not None and job.stdio[0] == job.stdio[1] == job.terminal
            self._terminal, script = stdio[0] if on_terminal else None, _START
            if on_terminal and job.stdio[2] != job.terminal:
                script += f" 2>/proc/{self._lend_stream(stdio[2], held)}/fd/1"
            elif job.stdio[1] == job.stdio[2]:
                script += " 2>&1"
            env = {**container.variables, **job.env, "SANDBOX_JOB": self._mark}
            self._stream = container.start(script, [job.cwd, *job.argv], env, on_terminal)
            held.enter_context(self._stream.socket)
            if on_terminal:
                tty.setraw(stdio[0], termios.TCSANOW)
                self.resized()
            self._pid = self._stream.pid()
            self._ended, self._ending = os.pipe()
            threading.Thread(target=self._serve, args=(stdio, held.pop_all()), daemon=True).start()

    def fileno(self) -> int:
        return self._ended

    def poll(self) -> int | None:
        return self._code

    def signal(self, number: int, *, group: bool = False) -> None:
        self._sent.add(number)
        name = signal.Signals(number).name.removeprefix("SIG")  # A Mac numbers them differently.
        self._container.succeeds(
            'kill -s "$1" -- "$2" || kill -s "$1" "$2"', name, -self._pid if group else self._pid
        )

    def kill(self) -> None:
        if not self._killing:
            self._sent.add(signal.SIGKILL)
            self._killing = threading.Thread(target=self._end_tree, daemon=True)
            self._killing.start()

    def resized(self) -> None:
        if self._terminal is not None:
            with suppress(DockerException, OSError):
                size = os.get_terminal_size(self._terminal)
                self._container.engine.api.exec_resize(self._stream.name, size.lines, size.columns)

    def close(self) -> None:
        os.close(self._ended)

    def _end_tree(self) -> None:
        container = self._container
        if not container.succeeds(_END_TREE, self._pid, self._mark):
            with suppress(DockerException, OSError):  # As at the process limit, where no helper can start.
                container.engine.api.kill(container.name)
                container.context.warn("a command could not be ended by itself, so the whole sandbox was")

    def _lend_stream(self, sink: int, held: ExitStack) -> int:
        """The pid of a process whose stdout leads to `sink`."""
        stream = self._container.start("echo $$; read _", (), {}, False)
        held.enter_context(stream.socket)
        pid = stream.pid()
        copier = threading.Thread(
            target=lambda: [_write(sink, data) for _, data in stream.pieces], daemon=True
        )
        copier.start()
        held.callback(copier.join, 3)
        held.callback(stream.socket.shutdown, socket.SHUT_WR)
        return pid

    def _serve(self, stdio: list[int], held: ExitStack) -> None:
        stream, (stop, stopping) = self._stream, os.pipe()
        feeder = threading.Thread(target=self._feed, args=(stdio[0], stop), daemon=True)
        feeder.start()
        try:
            with suppress(DockerException, OSError), held:
                try:
                    for kind, data in stream.pieces:
                        if not _write(stdio[min(kind, 2)], data) and signal.SIGPIPE not in self._sent:
                            self.signal(signal.SIGPIPE, group=True)
                    code = stream.status() or 0
                    # Docker reports 128+n for a signal, so only one that we sent can be told from an exit.
                    self._code = 128 - code if code - 128 in self._sent else code
                finally:
                    os.close(stopping)
                    with suppress(OSError):
                        stream.socket.shutdown(socket.SHUT_RDWR)
                    feeder.join()
                    os.close(stop)
            if self._killing:
                self._killing.join()
        finally:
            os.close(self._ending)

    def _feed(self, source: int, stop: int) -> None:
        waiting = select.poll()
        waiting.register(source, select.POLLIN)
        waiting.register(stop, select.POLLIN)
        with suppress(OSError):
            while stop not in dict(waiting.poll()) and (data := os.read(source, 1 << 16)):
                self._stream.socket.sendall(data)
            self._stream.socket.shutdown(socket.SHUT_WR)


def _write(sink: int, data: bytes) -> bool:
    try:
        while data:
            data = data[os.write(sink, data) :]
    except OSError:
        return False
    return True
