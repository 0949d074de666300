"""The library's `Sandbox`: one running sandbox, in which /tmp and servers persist and commands may overlap."""

import atexit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from sandbox.egress.approvals import Answer, threaded_ask
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import project
from sandbox.policy.layers import with_profiles
from sandbox.policy.models import Policy
from sandbox.runtime import guest_io
from sandbox.runtime.client import Connection
from sandbox.runtime.guest_io import MAX_FILE
from sandbox.runtime.process import MAX_OUTPUT, AnyPath, Process, RemoteJob, Result, wait_or_kill
from sandbox.runtime.run_config import RunConfig
from sandbox.util import names
from sandbox.util.errors import PolicyError
from sandbox.util.text import say

if TYPE_CHECKING:
    from sandbox.backends.base import ImageInfo
    from sandbox.review.changes import Changes
    from sandbox.runtime.file_transfer import FileTransfer


class Options(TypedDict, total=False):
    """The keyword arguments that `run` and `spawn` share."""

    # Seconds, after which the command's whole process tree is killed. It cannot exceed the policy's timeout.
    timeout: float | None
    cwd: AnyPath | None
    env: Mapping[str, str] | None
    max_output: int  # Bytes kept of each stream: its start and its end.
    user: str | int | None  # In place of the policy's. If the sandbox has no such user, the status is 126.


class Sandbox:
    """Starts at once, and lasts until `close` or the end of a `with` block. Any thread may use it.

    `ask(host, port)` is called, in a thread of its own, for each host that no rule matches. With `filesystem.project`,
    `workspace` is only where commands and relative file names start, and the project's top is the workspace.

    Others can join a sandbox that has a `name`. A stopped one of that name starts again, under its own policy unless
    one is given. With `detach` it lasts until it is stopped.
    """

    _spawns_lasting = True

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: AnyPath = ".",
        *,
        ask: Callable[[str, int], Answer] | None = None,
        name: str | None = None,
        detach: bool = False,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise PolicyError("give a Policy, as in Sandbox(Policy(network={...}), workspace)")
        if name is not None:
            self._adopt(_start_named(name, policy, workspace, detach), owns=not detach, ask=ask)
            return
        if detach:
            raise PolicyError("a detached sandbox needs a name, by which to stop it")
        policy, top, cwd = _resolve(policy, workspace)
        run_config = RunConfig(
            policy, top, ask=threaded_ask(ask) if ask else None, cwd=cwd, is_updatable=True
        )
        from sandbox.runtime import refusals

        with refusals.recorded(run_config):
            self._adopt(Connection.to_new(run_config), owns=True)

    @classmethod
    def connect(cls, name: str, *, ask: Callable[[str, int], Answer] | None = None) -> Self:
        """Join a running sandbox. Closing this object leaves it running."""
        from sandbox.runtime import lifecycle

        return cls.__new__(cls)._adopt(lifecycle.join(name), owns=False, ask=ask)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        """The run's id, for `sandbox logs` and the like."""
        return str(self._connection.greeting["run"])

    @property
    def name(self) -> str | None:
        name: str | None = self._connection.greeting["name"]
        return name

    @property
    def image(self) -> "ImageInfo | None":
        from sandbox.backends.base import ImageInfo

        return ImageInfo(**fields) if (fields := self._connection.greeting.get("image")) else None

    @property
    def changes(self) -> "Changes":
        """What is held for review, if the policy asks for that. Stop the sandbox before applying."""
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
        return wait_or_kill(self._start(argv, input or b"", text, False, options))

    @overload
    def spawn(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[False] = False,
        pty: bool = False,
        **options: Unpack[Options],
    ) -> Process[bytes]: ...
    @overload
    def spawn(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[True],
        pty: bool = False,
        **options: Unpack[Options],
    ) -> Process[str]: ...
    def spawn(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: bool = False,
        pty: bool = False,
        **options: Unpack[Options],
    ) -> Process[Any]:
        """Start a command and return at once. Without `input`, its stdin stays open for `write`.

        With `pty` it has a terminal, and all its output comes as stdout.
        """
        job = self._start(argv, input, text, pty, options, lasting=True)
        try:
            job.wait_for(job.has_started)
        except BaseException:
            job.kill()
            raise
        return Process(job)

    @overload
    def attach(
        self, job: int | None = None, *, text: Literal[False] = False, max_output: int = MAX_OUTPUT
    ) -> Process[bytes]: ...
    @overload
    def attach(
        self, job: int | None = None, *, text: Literal[True], max_output: int = MAX_OUTPUT
    ) -> Process[str]: ...
    def attach(
        self, job: int | None = None, *, text: bool = False, max_output: int = MAX_OUTPUT
    ) -> Process[Any]:
        """Another reader of a spawned or detached command, by default the latest. It starts with recent output."""
        attached = RemoteJob.attach(self._connection, job, text, max_output)
        attached.wait_for(attached.has_started)
        return Process(attached)

    def read_file(self, path: AnyPath, *, max_size: int = MAX_FILE, user: str | None = None) -> bytes:
        """Read a file from inside the sandbox, so that no symlink leads out. Raises OSError as `open` does."""
        return guest_io.output_of(
            wait_or_kill(guest_io.start_read(self._connection, path, max_size, user)), path, max_size
        )

    def write_file(self, path: AnyPath, data: bytes | str, *, user: str | None = None) -> None:
        """Write a file from inside the sandbox, creating its folders. Raises OSError as `open` does."""
        guest_io.output_of(wait_or_kill(guest_io.start_write(self._connection, path, data, user)), path)

    def upload(self, source: AnyPath, target: AnyPath) -> None:
        """Copy a file or a folder of the host into the sandbox, as `cp -R` would."""
        self._transfer().upload(source, target)

    def download(self, source: AnyPath, target: AnyPath) -> None:
        """Copy a file or a folder of the sandbox to the host, as `cp -R` would."""
        self._transfer().download(source, target)

    def update(
        self,
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        publish: Sequence[int | str] = (),
        remove: Sequence[int | str] = (),
    ) -> None:
        """Add network rules and published ports, or remove some. Connections that are now refused are cut."""
        for warning in self._update(allow, deny, publish, remove).result():
            say(warning)

    def fork(self, name: str, *, detach: bool | None = None) -> "Sandbox":
        """Start a copy of a sandbox under review. Unless `detach` says otherwise, it is detached if this one is."""
        from sandbox.runtime import forking

        tied = self._owns if detach is None else not detach
        return Sandbox.__new__(Sandbox)._adopt(forking.fork(self._connection, name, tied=tied), owns=tied)

    def stop(self) -> None:
        """End the sandbox, even one that was only joined. A named one keeps its policy, home and held changes."""
        self._end(gently=True)

    def close(self) -> None:
        """Kill every process and close the audit log. A detached or joined sandbox is only left, and runs on."""
        if self._owns:
            self._end(gently=False)
        elif not self._connection.is_inherited:
            self._connection.close()

    def _adopt(
        self, connection: Connection, *, owns: bool, ask: Callable[[str, int], Answer] | None = None
    ) -> Self:
        self._connection, self._owns, self._has_reported = connection, owns, False
        if owns:
            atexit.register(self.close)
        # A detached sandbox may outlive this program, so its start-up notices cannot wait for the end.
        self._early_notices: list[str] = [] if owns else connection.greeting.get("notices", [])
        for notice in self._early_notices:
            say(notice)
        try:
            if ask:
                connection.answer_with(threaded_ask(ask))
        except BaseException:
            self.close()
            raise
        return self

    def _end(self, *, gently: bool) -> None:
        connection = self._connection
        if connection.is_inherited:
            return
        atexit.unregister(self.close)
        connection.stop(gently=gently and bool(self.name))
        closed, has_reported, self._has_reported = connection.closed or {}, self._has_reported, True
        if "warnings" not in closed and not self._owns:  # This object had left it before.
            from sandbox.runtime import lifecycle

            if names.run_of(self.name or "") == self.id:
                closed = {"warnings": lifecycle.stop(self.name or "").messages}
        notices = closed.get("notices", ())[len(self._early_notices) :]
        for message in () if has_reported else (*notices, *closed.get("warnings", ())):
            say(message)

    def _start(
        self,
        argv: Sequence[AnyPath],
        stdin_data: bytes | str | None,
        text: bool,
        pty: bool,
        options: Options,
        *,
        lasting: bool = False,
    ) -> RemoteJob:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        lasting &= self._spawns_lasting
        return RemoteJob.spawn(
            self._connection, argv, stdin_data, text=text, pty=pty, lasting=lasting, **options
        )

    def _update(self, *lists: Any) -> Future[Any]:
        from sandbox.policy.updates import Update

        return self._connection.call("update", **vars(Update(*lists)))

    def _transfer(self) -> "FileTransfer":
        from sandbox.runtime.file_transfer import FileTransfer

        return FileTransfer(self._connection)


def _resolve(policy: Policy | None, workspace: AnyPath) -> tuple[Policy, Path, Path]:
    """The policy with its profiles, the workspace, and where commands start."""
    cwd = real_workspace(workspace)
    whole = with_profiles(policy := policy or Policy(), cwd)
    top = project.find_top(cwd) if whole.filesystem.project else cwd
    return whole if top == cwd else with_profiles(policy, top), top, cwd


def _start_named(name: str, policy: Policy | None, workspace: AnyPath, detach: bool) -> Connection:
    from sandbox.runtime import lifecycle
    from sandbox.runtime.named import SandboxState

    def choose(earlier: SandboxState | None) -> SandboxState:
        if earlier and not policy and str(real_workspace(workspace)) in (earlier.cwd, earlier.workspace):
            return lifecycle.resumed(earlier)
        whole, top, cwd = _resolve(policy, workspace)
        state = SandboxState(name, str(top), str(cwd), lifecycle.saved(whole))
        return replace(state, run=earlier.run) if earlier else state

    return lifecycle.start(name, choose, (), tied=not detach)
