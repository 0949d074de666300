"""The library's `Process` and `Result`, and the client's state of a command behind them."""

import codecs
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, cast

from sandbox.egress.blocked import Blocked
from sandbox.runtime import protocol
from sandbox.runtime.capture import Capture
from sandbox.runtime.client import Connection
from sandbox.runtime.protocol import NOTICE, STDERR, STDOUT, Message
from sandbox.util.errors import PolicyError, SandboxError, exit_status

AnyPath = str | os.PathLike[str]
MAX_OUTPUT = 10 << 20
_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True)
class Result[Output: (bytes, str)]:
    """The exit status and output of a command that has ended."""

    exit_code: int  # 124 after a timeout, and 128+n for a signal.
    stdout: Output
    stderr: Output
    blocked: tuple[Blocked, ...] = ()  # The sandbox's network requests that were blocked while this ran.
    timed_out: bool = False
    truncated: bool = False  # Whether the middle of some output was cut.
    limits_met: tuple[str, ...] = ()  # A message for each limit on memory or processes that the sandbox met.


class Process[Output: (bytes, str)]:
    """A running command, from `Sandbox.spawn`. Its output is collected whether or not anybody is waiting."""

    def __init__(self, job: "RemoteJob") -> None:
        self._job = job

    @property
    def id(self) -> int:
        """The job's number, for `attach`."""
        return self._job.number

    def poll(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._job.status

    def wait(self, timeout: float | None = None) -> Result[Output]:
        """Raises TimeoutError, and leaves the command running, if it has not ended after `timeout` seconds.

        The result holds the output that `read` has not taken.
        """
        if not self._job.wait_for(self._job.has_ended, timeout):
            raise TimeoutError(f"the command is still running after {timeout} seconds")
        return self._job.result()

    def read(self, timeout: float | None = 0) -> tuple[Output, Output]:
        """Take what is new on stdout and stderr, waiting up to `timeout` seconds for some. None is for ever."""
        with self._job.changed:
            self._job.wait_for(self._job.has_news, timeout)
            return self._job.take_output()

    def write(self, data: bytes | str) -> None:
        """Send to its stdin. Raises BrokenPipeError if that is closed."""
        self._job.write(data).result()

    def close_stdin(self) -> None:
        """On a terminal, this types the end-of-file key."""
        self._job.tell("close_stdin")

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of its terminal, for a command that was spawned with `pty`."""
        if not self._job.has_terminal:
            raise PolicyError("this command has no terminal; spawn it with pty=True")
        if not all(isinstance(number, int) and 0 < number < 1 << 16 for number in (rows, columns)):
            raise PolicyError(
                f"a terminal's size is two numbers from 1 to 65535, not {rows!r} and {columns!r}"
            )
        self._job.tell("resize", rows=rows, columns=columns)

    def signal(self, number: int) -> None:
        """Signal the command's own process, not its children."""
        self._job.tell("signal", number=int(number))

    def kill(self) -> None:
        """Kill the command and every process that it started."""
        self._job.kill()


class RemoteJob:
    """A command as its client knows it. The connection's thread updates it, and notifies `changed` and `watchers`."""

    def __init__(self, connection: Connection, text: bool, max_output: int) -> None:
        if not (isinstance(max_output, int) and max_output >= 0):
            raise PolicyError(f"max_output must be a number of bytes, not {max_output!r}")
        self.number, self.has_terminal = 0, False  # They are known once it has started.
        self.status: int | None = None
        self.changed = threading.Condition()
        self.watchers: set[Callable[[], object]] = set()
        self._connection = connection
        self._captures = (Capture(max_output), Capture(max_output))
        self._decoders = [_Decoder("replace") for _ in range(2)] if text else None
        self._on_stdout: Callable[[bytes], object] | None = None
        self._last = Message()
        self._result: Result[Any] | None = None
        self._is_killed = False

    @classmethod
    def spawn(
        cls,
        connection: Connection,
        argv: Sequence[AnyPath],
        stdin_data: bytes | str | None,
        *,
        text: bool = False,
        timeout: float | None = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        max_output: int = MAX_OUTPUT,
        pty: bool = False,
        user: str | int | None = None,
        on_stdout: Callable[[bytes], object] | None = None,
        **more: object,
    ) -> Self:
        """It does not wait. With None as `stdin_data`, its stdin stays open. `more` has fields of `JobRequest`."""
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise PolicyError(f"timeout must be a number of seconds, not {timeout!r}")
        if not isinstance(stdin_data, bytes | str | None) or not all(
            isinstance(v, str) for v in (env or {}).values()
        ):
            raise PolicyError("input must be bytes or text, and each variable's value must be text")
        if isinstance(argv, str | bytes) or not argv:
            raise PolicyError('a command is a list of words, such as ["ls", "-l"] or ["sh", "-c", "ls | wc"]')
        words = [os.fsdecode(os.fsencode(word)) for word in argv]
        directory = os.path.normpath(os.path.join(connection.greeting["cwd"], cwd or ""))
        if any("\0" in word for word in (*words, directory, *(env or {}).values())) or any(
            "=" in name or "\0" in name for name in env or ()
        ):
            raise PolicyError("a command and its variables cannot hold NUL, nor a variable's name `=`")
        if pty and stdin_data is not None:
            raise PolicyError("a command on a terminal takes no `input`; type it with `write`")
        if user is not None:
            from sandbox.policy.models import Policy  # `exec --in` starts sooner without it.

            more["user"] = Policy(user=user).user
        if pty:
            more |= dict.fromkeys(("stdin", "stdout", "stderr"), "terminal")
        else:
            more |= {"stdin": "pipe"} if stdin_data is None else {"data": _as_bytes(stdin_data)}
        job = cls(connection, text, max_output)
        job._on_stdout = on_stdout
        fields = {"argv": words, "cwd": directory, "env": dict(env or {}), "timeout": timeout}
        connection.request("spawn", job._receive, **fields, **more)
        return job

    @classmethod
    def attach(cls, connection: Connection, number: int | None, text: bool, max_output: int) -> Self:
        if not isinstance(number, int | None):
            raise PolicyError(f"a job is named by its number, not by {number!r}")
        job = cls(connection, text, max_output)
        connection.request("attach", job._receive, job=number)
        return job

    def has_started(self) -> bool:
        """Raises if it could not be started."""
        if not self.number and self.status is not None:
            raise protocol.to_error(self._last)
        return bool(self.number)

    def has_ended(self) -> bool:
        return self.status is not None

    def has_news(self) -> bool:
        return any(self._captures) or self.has_ended()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self.changed:
            return self.changed.wait_for(condition, timeout)

    def result(self) -> Result[Any]:
        """Once it has ended."""
        if self._last["op"] == "error":
            raise protocol.to_error(self._last)
        if self._last["failure"]:
            raise SandboxError(self._last["failure"])
        with self.changed:
            if not self._result:
                blocked = tuple(Blocked(**fields) for fields in self._last["blocked"])
                truncated = any(capture.truncated for capture in self._captures)
                limits_met = tuple(self._last.get("limits_met", ()))  # An older owner sends none.
                self._result = Result(
                    self.status or 0,
                    *self.take_output(),
                    blocked,
                    self._last["timed_out"],
                    truncated,
                    limits_met,
                )
            return self._result

    def take_output(self) -> tuple[Any, Any]:
        with self.changed:
            taken: list[bytes | str] = [capture.take() for capture in self._captures]
            for index, decoder in enumerate(self._decoders or ()):
                taken[index] = decoder.decode(cast(bytes, taken[index]), self.has_ended())
            return taken[0], taken[1]

    def write(self, data: bytes | str) -> Future[None]:
        written = Future[None]()
        written.set_running_or_notify_cancel()

        def receive(message: Message) -> None:
            if message["op"] == "error" and data:
                written.set_exception(BrokenPipeError("the command's stdin is closed"))
            else:
                written.set_result(None)

        self._connection.request("write", receive, job=self.number, data=_as_bytes(data))
        return written

    def tell(self, op: str, /, **fields: object) -> None:
        if not self.has_ended():
            self._connection.tell(op, job=self.number, **fields)

    def kill(self) -> None:
        """If it has not started yet, as soon as it has."""
        with self.changed:
            self._is_killed = True
            if self.number:
                self.tell("kill")

    def _receive(self, message: Message) -> None:
        if self._on_stdout and message["op"] == "output" and message["stream"] == STDOUT:
            self._on_stdout(message["data"])
            return
        with self.changed:
            match message["op"]:
                case "started":
                    self.number, self.has_terminal = message["job"], message["terminal"]
                    if self._is_killed:
                        self.tell("kill")
                case "output" if message["stream"] != NOTICE:
                    self._captures[message["stream"] == STDERR].add(message["data"])
                case "cut":
                    self._captures[STDOUT].skip(message["bytes"])
                case "exit" | "error":
                    self._last = message
                    self.status = exit_status(message.get("code", -9), message.get("timed_out", False))
            self.changed.notify_all()
            watchers = list(self.watchers)
        for watcher in watchers:
            with suppress(RuntimeError):  # Its asyncio loop has been closed.
                watcher()


def _as_bytes(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


def wait_or_kill(job: RemoteJob) -> Result[Any]:
    try:
        return Process[Any](job).wait()
    except BaseException:  # Such as Ctrl-C.
        job.kill()
        raise
