"""The library's `Sandbox`: one running sandbox, in which /tmp and servers persist and commands may overlap."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from sandbox.egress.approvals import Answer
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import project
from sandbox.policy.models import Policy
from sandbox.runtime.process import Process, Result
from sandbox.runtime.sandbox_thread import SandboxThread, threaded_ask
from sandbox.runtime.session import RunConfig, Session
from sandbox.util.errors import PolicyError, SandboxError

if TYPE_CHECKING:
    from sandbox.review.changes import Changes

AnyPath = str | os.PathLike[str]
MAX_OUTPUT = 10 << 20
MAX_FILE = 100 << 20
_ERRNO_BY_MESSAGE = {os.strerror(number): number for number in errno.errorcode} | {
    "Directory nonexistent": errno.ENOENT
}
# Files are read and written by a shell inside the sandbox, so a symlink attack cannot reach the host's files.
# The prelude prefers the system's tools, selects the English messages that `_ERRNO_BY_MESSAGE` lists, and
# refuses FIFOs and character devices, which could block for ever.
_PRELUDE = 'PATH=/usr/bin:/bin:$PATH; export LC_ALL=C; [ ! -p "$1" ] && [ ! -c "$1" ] || exit 99; '
_READ_SCRIPT = _PRELUDE + 'exec head -c "$2" "$1"'
_WRITE_SCRIPT = _PRELUDE + '[ -d "${1%/*}/" ] || mkdir -p "${1%/*}" || exit; exec tee "$1" >/dev/null'


class Options(TypedDict, total=False):
    """The keyword arguments that `run` and `spawn` share."""

    # Seconds, after which the command's whole process tree is killed. It cannot exceed the policy's timeout.
    timeout: float | None
    cwd: AnyPath | None
    env: Mapping[str, str] | None
    max_output: int  # Bytes kept of each stream: its start and its end.


class Sandbox:
    """Starts at once, and lasts until `close` or the end of a `with` block. Any thread may use it.

    `ask(host, port)` is called, in a thread of its own, for each host that no rule matches. With `filesystem.project`,
    `workspace` is only where commands and relative file names start, and the project's top is the workspace.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: AnyPath = ".",
        *,
        ask: Callable[[str, int], Answer] | None = None,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise PolicyError("give a Policy, as in Sandbox(Policy(network={...}), workspace)")
        policy, cwd = policy or Policy(), real_workspace(workspace)
        top = project.find_top(cwd) if policy.filesystem.project else cwd
        self._thread = SandboxThread(RunConfig(policy, top, ask=threaded_ask(ask) if ask else None, cwd=cwd))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        """The run's id, for `sandbox logs` and the like."""
        return self._thread.session.run

    @property
    def changes(self) -> "Changes":
        """What is held for review, if the policy asks for that. Close the sandbox before applying."""
        from sandbox.review.changes import Changes

        return Changes(self.id)

    @overload
    def run(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[False] = False,
        **options: Unpack[Options],
    ) -> Result[bytes]: ...
    @overload
    def run(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[True],
        **options: Unpack[Options],
    ) -> Result[str]: ...
    def run(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: bool = False,
        **options: Unpack[Options],
    ) -> Result[Any]:
        """Run a command and wait for it. Processes that it leaves in the background keep running."""
        return _wait_or_kill(self._start(argv, text, input or b"", **options))

    @overload
    def spawn(
        self, argv: Sequence[AnyPath], *, text: Literal[False] = False, **options: Unpack[Options]
    ) -> Process[bytes]: ...
    @overload
    def spawn(
        self, argv: Sequence[AnyPath], *, text: Literal[True], **options: Unpack[Options]
    ) -> Process[str]: ...
    def spawn(
        self, argv: Sequence[AnyPath], *, text: bool = False, **options: Unpack[Options]
    ) -> Process[Any]:
        """Start a command and return at once."""
        return self._start(argv, text, None, **options)

    def read_file(self, path: AnyPath, *, max_size: int = MAX_FILE) -> bytes:
        """Read a file from inside the sandbox, so that no symlink leads out. Raises OSError as `open` does."""
        content = self._run_file_script(_READ_SCRIPT, path, b"", max_size + 1)
        if len(content) > max_size:
            raise OSError(
                errno.EFBIG, f"the file is larger than the limit of {max_size:,} bytes", os.fspath(path)
            )
        return content

    def write_file(self, path: AnyPath, data: bytes | str) -> None:
        """Write a file from inside the sandbox, creating its folders. Raises OSError as `open` does."""
        self._run_file_script(_WRITE_SCRIPT, path, data, 0)

    def close(self) -> None:
        """Kill every process and close the audit log."""
        self._thread.close()

    def _start(
        self,
        argv: Sequence[AnyPath],
        text: bool,
        stdin_data: bytes | str | None,
        *,
        timeout: float | None = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        max_output: int = MAX_OUTPUT,
        record: bool = True,
    ) -> Process[Any]:
        # Validate here: the sandbox's own thread uses these values, and an exception there would end the run.
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise PolicyError(f"timeout must be a number of seconds, not {timeout!r}")
        if not (isinstance(max_output, int) and max_output >= 0):
            raise PolicyError(f"max_output must be a number of bytes, not {max_output!r}")
        if not isinstance(stdin_data, bytes | str | None) or not all(
            isinstance(v, str) for v in (env or {}).values()
        ):
            raise PolicyError("input must be bytes or text, and each variable's value must be text")
        if isinstance(argv, str | bytes) or not argv:
            raise PolicyError('a command is a list of words, such as ["ls", "-l"] or ["sh", "-c", "ls | wc"]')
        session, words = self._thread.session, tuple(os.fspath(word) for word in argv)
        directory = os.path.normpath(os.path.join(session.cwd, cwd or ""))
        if any("\0" in word for word in (*words, directory, *(env or {}).values())) or any(
            "=" in name or "\0" in name for name in env or ()
        ):
            raise PolicyError("a command and its variables cannot hold NUL, nor a variable's name `=`")
        timeouts = [seconds for seconds in (timeout, session.policy.limits.timeout) if seconds is not None]
        mark = session.proxy.mark()
        process_io = self._thread.start(
            words, directory, env or {}, stdin_data, min(timeouts, default=None), max_output, record=record
        )
        return Process(process_io, text, lambda: session.proxy.blocked(mark))

    def _run_file_script(self, script: str, path: AnyPath, stdin_data: bytes | str, max_bytes: int) -> bytes:
        if "\0" in (target := os.path.join(self._thread.session.cwd, path)):
            raise OSError(errno.EINVAL, "a path cannot hold NUL")
        argv = (
            "/bin/sh",
            "-c",
            script,
            "sandbox",
            self._thread.session.instance.to_guest_path(target),
            str(max_bytes),
        )
        process_io = self._thread.start(argv, "/", {}, stdin_data, 300, max_bytes + 4096, record=False)
        result: Result[bytes] = _wait_or_kill(Process(process_io, False, list))
        if result.exit_code == 99:
            raise OSError(errno.EINVAL, "not a regular file", os.fspath(path))
        if result.exit_code:
            message = result.stderr.decode(errors="replace").strip()
            if number := _ERRNO_BY_MESSAGE.get(message.rpartition(": ")[2]):
                raise OSError(number, os.strerror(number), os.fspath(path))
            raise SandboxError(
                f"cannot use {path} in the sandbox: {message or f'exit status {result.exit_code}'}"
            )
        return result.stdout


class InternalSandbox(Sandbox):
    """A `Sandbox` that exposes its `Session`, for the agent and for batches."""

    def __init__(self, run_config: RunConfig) -> None:
        self._thread = SandboxThread(run_config)

    @property
    def session(self) -> Session:
        return self._thread.session

    def run_unlogged(self, argv: Sequence[str]) -> bytes:
        """Run a query of our own and return its stdout, without a `command` event in the audit log."""
        return bytes(
            _wait_or_kill(self._start(argv, False, b"", timeout=30, env={"LC_ALL": "C"}, record=False)).stdout
        )

    def set_outcome(self, **outcome: object) -> None:
        """Set fields of the audit log's `end` event."""
        self._thread.outcome = outcome


def _wait_or_kill[Output: (bytes, str)](process: Process[Output]) -> Result[Output]:
    try:
        return process.wait()
    except BaseException:  # Such as Ctrl-C.
        process.kill()
        raise
