"""`Sandbox`: one live sandbox, in which /tmp and servers persist and commands may overlap."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from sandbox.egress.approvals import Answer
from sandbox.policy.models import Policy
from sandbox.runtime.process import Process, Result
from sandbox.runtime.sandbox_thread import SandboxThread, in_a_thread
from sandbox.runtime.session import RunConfig, Session
from sandbox.util.errors import PolicyError, SandboxError

if TYPE_CHECKING:
    from sandbox.review.changes import Changes

AnyPath = str | os.PathLike[str]
MAX_OUTPUT = 10 << 20
MAX_FILE = 100 << 20
_ERRORS = {os.strerror(number): number for number in errno.errorcode} | {
    "Directory nonexistent": errno.ENOENT
}
_TOOLS = 'PATH=/usr/bin:/bin:$PATH; export LC_ALL=C; [ ! -p "$1" ] && [ ! -c "$1" ] || exit 99; '
_READ = _TOOLS + 'exec head -c "$2" "$1"'
_WRITE = _TOOLS + '[ -d "${1%/*}/" ] || mkdir -p "${1%/*}" || exit; exec tee "$1" >/dev/null'


class Options(TypedDict, total=False):
    timeout: float | None  # Seconds, after which the command's whole tree is ended. The policy's is the most.
    cwd: AnyPath | None
    env: Mapping[str, str] | None
    max_output: int  # Bytes kept of each stream: its start and its end.


class Sandbox:
    """Starts at once, and lasts until `close` or the end of a `with` block. Any thread may use it.

    `ask(host, port)` is called, in a thread of its own, about each host that no rule names.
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
        self._thread = SandboxThread(
            RunConfig(policy or Policy(), os.fspath(workspace), ask=in_a_thread(ask) if ask else None)
        )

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
        """Run a command to its end. What it leaves in the background lives on."""
        return _finish(self._start(argv, text, input or b"", **options))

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
        """Read a file as a command would, so that no symlink leads out. Raises OSError as `open` does."""
        content = self._on_file(_READ, path, b"", max_size + 1)
        if len(content) > max_size:
            raise OSError(
                errno.EFBIG, f"the file is larger than the limit of {max_size:,} bytes", os.fspath(path)
            )
        return content

    def write_file(self, path: AnyPath, data: bytes | str) -> None:
        """Write a file as a command would, making its folders. Raises OSError as `open` does."""
        self._on_file(_WRITE, path, data, 0)

    def close(self) -> None:
        """End every process and close the record."""
        self._thread.close()

    def _start(
        self,
        argv: Sequence[AnyPath],
        text: bool,
        feed: bytes | str | None,
        *,
        timeout: float | None = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        max_output: int = MAX_OUTPUT,
        record: bool = True,
    ) -> Process[Any]:
        # The sandbox's own thread uses these, and a failure there would end it.
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise PolicyError(f"timeout must be a number of seconds, not {timeout!r}")
        if not (isinstance(max_output, int) and max_output >= 0):
            raise PolicyError(f"max_output must be a number of bytes, not {max_output!r}")
        if not isinstance(feed, bytes | str | None) or not all(
            isinstance(v, str) for v in (env or {}).values()
        ):
            raise PolicyError("input must be bytes or text, and each variable's value must be text")
        if isinstance(argv, str | bytes) or not argv:
            raise PolicyError('a command is a list of words, such as ["ls", "-l"] or ["sh", "-c", "ls | wc"]')
        session, words = self._thread.session, tuple(os.fspath(word) for word in argv)
        folder = os.path.normpath(os.path.join(session.workspace, cwd or ""))
        if any("\0" in word for word in (*words, folder, *(env or {}).values())) or any(
            "=" in name for name in env or ()
        ):
            raise PolicyError("a command and its variables cannot hold NUL, nor a variable's name `=`")
        limits = [each for each in (timeout, session.policy.limits.timeout) if each is not None]
        mark = session.proxy.mark()
        attachment = self._thread.start(
            words, folder, env or {}, feed, min(limits, default=None), max_output, record=record
        )
        return Process(attachment, text, lambda: session.proxy.blocked(mark))

    def _on_file(self, script: str, path: AnyPath, feed: bytes | str, size: int) -> bytes:
        workspace = str(self._thread.session.workspace)
        if "\0" in (target := os.path.join(workspace, path)):
            raise OSError(errno.EINVAL, "a path cannot hold NUL")
        argv = (
            "/bin/sh",
            "-c",
            script,
            "sandbox",
            self._thread.session.instance.to_guest_path(target),
            str(size),
        )
        attachment = self._thread.start(argv, "/", {}, feed, 300, size + 4096, record=False)
        result: Result[bytes] = _finish(Process(attachment, False, list))
        if result.exit_code == 99:
            raise OSError(errno.EINVAL, "not a regular file", os.fspath(path))
        if result.exit_code:
            said = result.stderr.decode(errors="replace").strip()
            if number := _ERRORS.get(said.rpartition(": ")[2]):
                raise OSError(number, os.strerror(number), os.fspath(path))
            raise SandboxError(
                f"cannot use {path} in the sandbox: {said or f'exit status {result.exit_code}'}"
            )
        return result.stdout


class InternalSandbox(Sandbox):
    """For our own agent and tools, which need the session as well."""

    def __init__(self, run_config: RunConfig) -> None:
        self._thread = SandboxThread(run_config)

    @property
    def session(self) -> Session:
        return self._thread.session

    def run_unlogged(self, argv: Sequence[str]) -> bytes:
        """The output of a look of our own, which is not one of the run's commands."""
        return bytes(
            _finish(self._start(argv, False, b"", timeout=30, env={"LC_ALL": "C"}, record=False)).stdout
        )

    def set_outcome(self, **outcome: object) -> None:
        self._thread.outcome = outcome


def _finish[Output: (bytes, str)](process: Process[Output]) -> Result[Output]:
    try:
        return process.wait()
    except BaseException:  # Ctrl-C, for one.
        process.kill()
        raise
