"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=SandboxClient(policy))`.

Serialised state may have been stored anywhere. So it holds neither the policy nor a variable's value, and what it names
on the host is used only if the client was given that too.
"""

import errno
import io
import os
import shlex
import socket
import tarfile
import time
import uuid
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sandbox import AsyncProcess, AsyncSandbox, Policy, PolicyError, Result, SandboxError
from sandbox.integrations.adapter import (
    PolicySource,
    needs_extra,
    notes,
    policy_from,
    replaced,
    start_on_empty_workspace,
)

with needs_extra("openai-agents"):
    from agents.sandbox import errors
    from agents.sandbox.entries import LocalDir, LocalFile
    from agents.sandbox.manifest import Environment, EnvValue, Manifest
    from agents.sandbox.session import BaseSandboxSession, SandboxSession, SandboxSessionState, pty_types
    from agents.sandbox.session.sandbox_client import BaseSandboxClient
    from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
    from agents.sandbox.session.workspace_payloads import coerce_write_payload
    from agents.sandbox.snapshot import LocalSnapshot, SnapshotBase, SnapshotSpec, resolve_snapshot
    from agents.sandbox.snapshot_defaults import default_local_snapshot_base_dir
    from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
    from agents.sandbox.util.tar_utils import UnsafeTarMemberError, safe_tar_member_rel_path

MAX_SNAPSHOT = 1 << 30  # It passes through memory.


class WithheldValue(EnvValue):
    """Takes the place of a variable's value in serialised state."""

    type: Literal["sandbox-first-withheld"] = "sandbox-first-withheld"

    async def resolve(self) -> str:
        raise PolicyError("this value was left out of the saved state; resume it through a SandboxClient")


class SessionState(SandboxSessionState):
    type: Literal["sandbox-first"] = "sandbox-first"
    version: Literal[1] = 1


@dataclass
class _Command:
    process: AsyncProcess[bytes]
    has_terminal: bool
    last_used: float = field(default_factory=time.monotonic)


class ClientSession(BaseSandboxSession):
    """A sandbox on an empty workspace, from `start` until `shutdown`."""

    def __init__(self, policy: Policy, state: SessionState) -> None:
        self.state, self._policy, self._cleanup = state, policy, AsyncExitStack()
        self._started: AsyncSandbox | None = None
        self._env: dict[str, str] = {}
        self._commands: dict[int, _Command] = {}
        self._host_ports: dict[int, int] = {}

    async def start(self) -> None:
        self._set_start_state_preserved(was_running := await self.running())
        try:
            await super().start()
        except BaseException:
            if not was_running:
                await self._shutdown_backend()
            raise

    async def running(self) -> bool:
        with suppress(SandboxError):
            return bool(await self._box.run(["/bin/sh", "-c", ":"], cwd="/"))
        return False

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)  # It would put sudo in front.
        result = await self._box.run(argv, timeout=timeout, env=self._env, user=_name_of(user))
        if result.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout or self._policy.limits.timeout)
        return _exec_result(result)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        try:
            return io.BytesIO(
                await self._box.read_file(await self._validate_path_access(path), user=_name_of(user))
            )
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        target = await self._validate_path_access(path, for_write=True)
        try:
            await self._box.write_file(target, _content(path, data), user=_name_of(user))
        except OSError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        excludes = shlex.split(" ".join(workspace_tar_exclude_args(self)))
        argv = ["tar", *excludes, "-cf", "-", "."]
        result = await self._box.run(argv, max_output=MAX_SNAPSHOT, env={"LC_ALL": "C"}, user=self._root_user)
        if result.truncated:
            cause = OSError(errno.EFBIG, f"the workspace is larger than {MAX_SNAPSHOT:,} bytes")
            raise errors.WorkspaceArchiveReadError(path=self._workspace_root_path(), cause=cause) from cause
        # GNU tar gives 1 when a background job writes meanwhile, and the archive is whole then.
        if result.exit_code and not (result.exit_code == 1 and b"changed as we read it" in result.stderr):
            raise errors.ExecNonZeroError(_exec_result(result), command=argv)
        return io.BytesIO(result.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """It is unpacked inside, so a symlink may point anywhere, as those of a virtual environment do."""
        root = self._workspace_root_path()
        try:
            with tarfile.open(fileobj=io.BytesIO(archive := _content(root, data))) as members:
                for member in members:
                    # The SDK refuses these two, which a workspace may well have.
                    member.type = tarfile.REGTYPE if member.islnk() or member.isfifo() else member.type
                    safe_tar_member_rel_path(member, allow_symlinks=True)
        except (UnsafeTarMemberError, tarfile.TarError) as error:
            raise errors.WorkspaceArchiveWriteError(path=root, cause=error) from error
        argv = ["tar", "-xpf" if self._root_user else "-xopf", "-"]
        if (result := await self._box.run(argv, input=archive, user=self._root_user)).exit_code:
            raise errors.ExecNonZeroError(_exec_result(result), command=argv)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        try:
            process = await self._box.spawn(
                argv, input=None if tty else b"", pty=tty, timeout=timeout, env=self._env, user=_name_of(user)
            )
        except PolicyError as error:  # The model wrote this command, and can correct it.
            return pty_types.PtyExecUpdate(None, f"sandbox: {error}".encode(), 126, None)
        if len(self._commands) >= pty_types.PTY_PROCESSES_MAX:
            ages = [
                (n, each.last_used, each.process.poll() is not None) for n, each in self._commands.items()
            ]
            if oldest := pty_types.process_id_to_prune_from_meta(ages):
                self._commands.pop(oldest).process.kill()
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = _Command(process, tty)
        wait_ms = pty_types.clamp_pty_yield_time_ms(
            10_000 if yield_time_s is None else int(yield_time_s * 1000)
        )
        try:
            return await self._update(number, self._commands[number], wait_ms, max_output_tokens)
        except BaseException:  # Nobody has learnt its number.
            process.kill()
            raise

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        command = self._resolve_pty_session_entry(pty_processes=self._commands, session_id=session_id)
        if chars and not command.has_terminal:
            raise RuntimeError("stdin is not available for this process")  # The SDK looks for these words.
        with suppress(BrokenPipeError):
            await command.process.write(chars)
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int((yield_time_s or 0) * 1000), input_empty=not chars
        )
        return await self._update(session_id, command, wait_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        commands, self._commands = self._commands.values(), {}
        for command in commands:
            command.process.kill()
        for command in commands:  # A snapshot may follow.
            with suppress(SandboxError):
                await command.process.wait()

    async def _update(
        self, number: int, command: _Command, wait_ms: int, max_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        command.last_used, status = time.monotonic(), None
        try:
            result = _exec_result(await command.process.wait(wait_ms / 1000))
            output, status = result.stdout + result.stderr, result.exit_code
            self._commands.pop(number, None)
        except TimeoutError:
            output = b"".join(await command.process.read())
        text, tokens = pty_types.truncate_text_by_tokens(output.decode(errors="replace"), max_tokens)
        return pty_types.PtyExecUpdate(number if status is None else None, text.encode(), status, tokens)

    @property
    def _box(self) -> AsyncSandbox:
        if not self._started:
            raise SandboxError("this session is not running: use it in `async with`, or call `start`")
        return self._started

    @property
    def _root_user(self) -> str | None:
        return "root" if self._policy.filesystem.writable_root else None

    async def _ensure_backend_started(self) -> None:
        if self._workspace_state_preserved_on_start():
            return
        await self._shutdown_backend()
        manifest = self.state.manifest
        policy = _policy_for(manifest, self._policy)
        # A secret's variable keeps its placeholder.
        self._env = {
            k: v for k, v in (await manifest.environment.resolve()).items() if k not in policy.secrets
        }
        self._host_ports = {guest: host for host, guest in policy.network.ports.items()}
        self._started = await start_on_empty_workspace(policy, self._cleanup)
        await (
            self.provision_manifest_accounts()
        )  # Before a snapshot is unpacked, so that files get their owners.

    def should_provision_manifest_accounts_on_resume(self) -> bool:
        return False

    async def _shutdown_backend(self) -> None:
        self._started, self._commands = None, {}
        await self._cleanup.aclose()

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False  # A resumed session always has a new workspace.

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._host_ports:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                free = probe.getsockname()[1]
            try:
                await self._box.update(publish=[f"{free}:{port}"])
            except SandboxError as error:
                raise errors.ExposedPortUnavailableError(
                    port=port,
                    exposed_ports=self.state.exposed_ports,
                    reason="backend_unavailable",
                    cause=error,
                ) from error
            self._host_ports[port] = free
        return ExposedPortEndpoint("127.0.0.1", self._host_ports[port])


class SandboxClient(BaseSandboxClient[None]):
    """Each session gets a sandbox under `policy`. `exposed_ports` are those that a session may publish on loopback.

    The state of another client's session may name `trusted_paths` as the manifest's local sources, which are read,
    and `snapshot_folders` for its snapshot, which is written too.
    """

    backend_id = "sandbox-first"
    supports_default_options = True

    def __init__(
        self,
        policy: PolicySource = None,
        *,
        exposed_ports: Iterable[int] = (),
        trusted_paths: Iterable[str | os.PathLike[str]] = (),
        snapshot_folders: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        trusted = {"trusted_paths": trusted_paths, "snapshot_folders": snapshot_folders}
        if any(isinstance(paths, str) for paths in trusted.values()):
            raise PolicyError("trusted_paths and snapshot_folders must be lists of paths")
        self._policy = policy_from(policy)
        ports = Policy(network={"publish": list(exposed_ports)}).network.ports | self._policy.network.ports
        self._ports = tuple(dict.fromkeys(ports.values()))
        self._trusted_paths = {(use, Path(path).absolute()) for use in trusted for path in trusted[use]}
        # What `create` was given, so that this client can resume its own sessions.
        self._created: dict[uuid.UUID, tuple[set[tuple[str, Path]], Environment]] = {}

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            raise PolicyError("this client takes no options; give its settings to SandboxClient")
        manifest = manifest or Manifest(root=self._policy.filesystem.workspace_at or "/workspace")
        session_id = uuid.uuid4()
        state = SessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=self._validate_manifest_for_create(manifest),
            exposed_ports=self._ports,
        )
        if (paths := _host_paths(state)) or manifest.environment.value:
            self._created[session_id] = paths, manifest.environment
        return self._wrap_session(ClientSession(self._policy, state))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """A new sandbox, whose workspace comes from the snapshot, or else from the manifest."""
        if not isinstance(state, SessionState):
            raise PolicyError("this state is from another kind of sandbox client")
        state.assert_path_grants_rebound()
        paths, environment = self._created.get(state.session_id, (set(), Environment()))
        if untrusted := _host_paths(state) - paths - self._trusted_paths:
            use = min(untrusted)[0]
            named = sorted(str(path) for each, path in untrusted if each == use)
            raise PolicyError(
                f"the saved state names paths on the host\nif they are yours: SandboxClient(..., {use}={named})"
            )
        values = {}
        for name in state.manifest.environment.value:
            # The state's own value could override the policy's, or have the host look one up in a vault.
            if name in environment.value:
                values[name] = environment.value[name]
            elif not any(
                name in names for names in (self._policy.env.set, self._policy.env.keep, self._policy.secrets)
            ):
                raise PolicyError(
                    f"the saved state does not hold the value of {name!r}\n"
                    "name it in the policy, under env.set, env.keep or secrets"
                )
        manifest = state.manifest.model_copy(update={"environment": Environment(value=values)})
        state = state.model_copy(update={"manifest": manifest, "exposed_ports": self._ports})
        return self._wrap_session(ClientSession(self._policy, state))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def serialize_session_state(self, state: SandboxSessionState) -> dict[str, object]:
        withheld = Environment(value=dict.fromkeys(state.manifest.environment.value, WithheldValue()))
        manifest = state.manifest.model_copy(update={"environment": withheld})
        return super().serialize_session_state(state.model_copy(update={"manifest": manifest}))

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SessionState)


def _policy_for(manifest: Manifest, policy: Policy) -> Policy:
    """A manifest only places the workspace. Whatever else it needs must be in the policy."""
    if manifest.mount_targets() or any(grant.host_path for grant in manifest.extra_path_grants):
        raise PolicyError(
            "a manifest's mounts and host_path grants are not supported\n"
            "to show a folder of the host, name it in the policy's filesystem.read or filesystem.write"
        )
    if (manifest.users or manifest.groups) and not policy.filesystem.writable_root:
        raise PolicyError(
            "a manifest's users, and run_as, need a policy with an image and filesystem.writable_root"
        )
    placed = replaced(policy, filesystem={"workspace_at": manifest.root})
    if (wanted := policy.filesystem.workspace_at) not in (None, placed.filesystem.workspace_at):
        raise PolicyError(
            f"the manifest's root is {manifest.root!r}, but the policy's workspace_at is {wanted!r}"
        )
    return placed


def _host_paths(state: SandboxSessionState) -> set[tuple[str, Path]]:
    """What the SDK would read or write on the host for this state, apart from its own folder of snapshots."""
    entries = (entry for _, entry in state.manifest.iter_entries())
    paths = {
        ("trusted_paths", each.src.absolute())
        for each in entries
        if isinstance(each, LocalFile | LocalDir) and each.src
    }
    if isinstance(state.snapshot, LocalSnapshot):
        folders = {state.snapshot.base_path.absolute()} - {default_local_snapshot_base_dir()}
        paths |= {("snapshot_folders", folder) for folder in folders}
    return paths


def _name_of(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


def _content(path: Path, data: io.IOBase) -> bytes:
    stream = coerce_write_payload(path=path, data=data).stream
    return b"".join(iter(lambda: stream.read(1 << 20), b""))


def _exec_result(result: Result[Any]) -> ExecResult:
    stderr = result.stderr + notes(result).encode()
    return ExecResult(stdout=result.stdout, stderr=stderr, exit_code=result.exit_code)
