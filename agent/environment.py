"""The running sandbox in which every tool acts, and the code that keeps the agent's API keys out of it."""

import json
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from sandbox.discovery import known_credentials
from sandbox.egress.settings import HostEndpoint
from sandbox.policy.agent_tables import AgentTables, PermissionSettings
from sandbox.policy.files import MAX_BYTES, read_small
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint, planted_link_error
from sandbox.review.safe_fs import NoFollowTree
from sandbox.runtime import inner_sandboxes
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.runtime.process import Process, Result
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace, within

from .core.activity import Activity
from .core.interrupt import Interrupt, Interrupted
from .core.live_output import wait_showing
from .core.provenance import Provenance
from .permissions.settings import compile_denials

TAVILY_KEY = "TAVILY_API_KEY"
# Local servers accept any word as a key. A dummy key such as "x" is not searched for in other values.
_MIN_KEY_LENGTH = 12
_MAX_OUTPUT_BYTES = 8 << 20
# `readlink -f` needs all but the last component to exist, and `realpath -m` is not portable.
_RESOLVE = """p=$1 rest=
while [ ! -e "$p" ] && [ ! -L "$p" ] && [ -n "$p" ]; do rest=/${p##*/}$rest p=${p%/*}; done
printf %s "$(readlink -f -- "${p:-/}")$rest"
"""


def with_system_policy(run_config: RunConfig) -> Policy:
    return SystemPolicy.load().apply(run_config.policy, Path(run_config.workspace))


def current_taint(policy: Policy, workspace: str | Path, batch_root: str | None = None) -> Taint:
    """Besides what earlier runs could write, this counts what the agent and its MCP servers can."""
    writes = (*policy.filesystem.write, *(path for server in policy.mcp.values() for path in server.write))
    folders = (
        os.path.join(workspace, os.path.expanduser(path)) for path in (".", batch_root or ".", *writes)
    )
    return Taint(map(os.path.realpath, folders))


def confine(run_config: RunConfig, permissions: PermissionSettings | None = None) -> RunConfig:
    """The config that the sandbox gets: Read and Edit denials are compiled in, and the API keys removed.

    A variable is removed if it has a key's name or holds a key's value. Variables named in [secrets] stay,
    since the sandbox gets only a placeholder for them.
    """
    policy, keys = with_system_policy(run_config), api_keys(run_config)
    key_variables = (*policy.agent.key_variables, TAVILY_KEY)
    if taken := next((name for name in key_variables if name in policy.secrets), None):
        raise PolicyError(f"{taken} is the agent's own key: give the sandbox its secret under another name")

    def holds_key(name: str, value: str) -> bool:
        return name not in policy.secrets and any(key in value for key in keys)

    environ = {
        name: value
        for name, value in run_config.environ.items()
        if name not in key_variables and not holds_key(name, value)
    }
    variables = {name: value for name, value in policy.env.set.items() if not holds_key(name, value)}
    removed = (run_config.environ.keys() - environ.keys()) | (policy.env.set.keys() - variables.keys())
    for name in (name for server in policy.servers.values() for name in server.secrets if name in removed):
        if run_config.environ.get(name) or policy.env.set.get(name):
            raise PolicyError(
                f"{name} is the agent's own key, so a profile cannot give it to the sandbox\n"
                "leave that profile out, or name another key for the agent with `api_key_env` under [agent]"
            )
    changes = {"env": policy.env.model_copy(update={"set": variables})} if variables != policy.env.set else {}
    policy = policy.model_copy(update=changes | ({"permissions": permissions} if permissions else {}))
    return replace(run_config, policy=compile_denials(policy, Path(run_config.workspace)), environ=environ)


def api_keys(run_config: RunConfig) -> list[str]:
    """The values of the model's key and Tavily's, if they are long enough to be real."""
    values = (
        run_config.environ.get(name, "").strip()
        for name in (*with_system_policy(run_config).agent.key_variables, TAVILY_KEY)
    )
    return [value for value in values if len(value) >= _MIN_KEY_LENGTH]


def joined_policy(wanted: Policy, sandbox: InternalSandbox, keys: Sequence[str]) -> Policy:
    """A running sandbox's policy, with the agent's own tables. Raises if it lacks a guard that `confine` would add."""
    actual, name = sandbox.policy, sandbox.name
    restart = f"sandbox stop {name} && sandbox up {name}"
    if missing := [rule for rule in wanted.network.deny if rule not in actual.network.deny]:
        flags = " ".join(f"--deny {shlex.quote(rule)}" for rule in missing)
        raise PolicyError(
            f"the agent's settings deny hosts that {name} does not\nto deny them there: sandbox update {name} {flags}"
        )
    for key in ("hide", "protect"):
        present = getattr(actual.filesystem, key)
        if missing := [glob for glob in getattr(wanted.filesystem, key) if glob not in present]:
            raise PolicyError(
                f"the agent's rules {key} paths that {name} does not\n"
                f"add {key} = {json.dumps(missing)} under [filesystem] in the config, then: {restart}"
            )
    key_variables = (*wanted.agent.key_variables, TAVILY_KEY)
    if sandbox.has_variable(key_variables, keys) or any(each in actual.secrets for each in key_variables):
        raise PolicyError(f"{name} was given the agent's own API key; use a sandbox that was not")
    own = wanted.model_dump(include={*AgentTables.model_fields}, exclude_unset=True)
    return Policy(**actual.model_dump(exclude={*AgentTables.model_fields}, exclude_unset=True), **own)


class SandboxEnvironment:
    """Implements Environment. `sandbox` is replaced on a restart, so do not keep a reference to it."""

    def __init__(self, run_config: RunConfig, provenance: Provenance | None = None) -> None:
        self.run_config, self.workspace = run_config, str(run_config.workspace)
        self.cwd = str(run_config.cwd or run_config.workspace)
        self.provenance = provenance or Provenance()
        self.policy = with_system_policy(run_config)
        self.tavily_key = run_config.environ.get(TAVILY_KEY, "").strip()
        self.keys = api_keys(run_config)
        self.activity: Activity | None = None  # Recorded only while a chat's turn runs, for /undo.
        self.before_close: list[Callable[[], None]] = []
        self.open(self.policy.permissions, run_config.resume)

    def open(self, permissions: PermissionSettings, resume: str | None) -> None:
        command = tuple(map(self.redact, self.run_config.command))
        self.confined_config = replace(confine(self.run_config, permissions), resume=resume, command=command)
        self.sandbox = InternalSandbox(self.confined_config)
        try:
            if self.name:
                self.policy = joined_policy(self.confined_config.policy, self.sandbox, self.keys)
                self.confined_config = replace(self.confined_config, policy=self.policy)
                self.sandbox.answer_questions()
            # A sandbox that is joined does not have the agent's tables.
            own = known_credentials.of_policy(self.policy, self.run_config.environ) if self.name else ()
            for key in (*self.keys, *own):
                self.sandbox.redact(key)
        except BaseException:
            self.sandbox.close()
            raise

    def close(self) -> None:
        try:
            for callback in self.before_close:
                callback()
        finally:
            self.sandbox.close()

    @property
    def run_id(self) -> str:
        return self.sandbox.id

    @property
    def name(self) -> str | None:
        return self.sandbox.name

    @property
    def home(self) -> str:
        return self.sandbox.home

    def log(self, type: str, /, **fields: object) -> None:
        self.sandbox.log(type, **fields)
        if self.activity:
            self.activity.note_event(type, fields)

    def taint(self) -> Taint:
        taint = current_taint(self.policy, self.workspace, self.provenance.batch_root)
        taint.current += self.sandbox.writable
        return taint

    def read_user_file(self, path: Path) -> bytes:
        """Read a file on the host for the model. Raises PolicyError if a planted symlink leads to it."""
        taint, resolved = self.taint(), trace(str(path))
        if link := taint.planted_link(resolved):
            raise planted_link_error(link, resolved.real)
        if not taint.covers(resolved.real):
            return read_small(resolved.real)
        try:
            # A running sandbox could make a symlink after the check (TOCTOU).
            with NoFollowTree({"": "/"}) as tree, tree.open(resolved.real) as file:
                return file.read(MAX_BYTES)
        except OSError as error:
            raise PolicyError(f"cannot read {path}: {error.strerror}") from None

    def redact(self, text: str) -> str:
        for key in self.keys:
            text = text.replace(key, "[secret]")
        return text

    def run(
        self,
        argv: Sequence[str],
        interrupt: Interrupt,
        *,
        timeout: float | None = 60,
        input: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        show: Callable[[str], None] | None = None,
    ) -> Result[bytes]:
        end = self._start_activity()
        process = self.sandbox.spawn(argv, timeout=timeout, cwd=cwd, env=env, max_output=_MAX_OUTPUT_BYTES)
        with interrupt.on_interrupt(process.kill):
            with suppress(BrokenPipeError):  # A command need not read its input.
                process.write(input)
            process.close_stdin()
            result = wait_showing(process, show, self.keys, _MAX_OUTPUT_BYTES) if show else process.wait()
        end()
        if interrupt.is_set() and result.exit_code != 0:
            raise Interrupted
        return result

    def run_uninterrupted(self, argv: Sequence[str]) -> Result[bytes]:
        return self.sandbox.run(argv, timeout=30)

    def spawn(self, argv: Sequence[str], *, max_output: int, timeout: float | None = None) -> Process[bytes]:
        return self.sandbox.spawn(argv, max_output=max_output, timeout=timeout)

    def read_file(self, path: str, *, max_size: int) -> bytes:
        return self.sandbox.read_file(path, max_size=max_size)

    def write_file(self, path: str, content: bytes) -> None:
        if self.activity:
            self.activity.before_write(path)
        end = self._start_activity()
        self.sandbox.write_file(path, content)
        end()

    def _start_activity(self) -> Callable[[], None]:
        """Returns the function that ends it."""
        if not (activity := self.activity):
            return lambda: None
        activity.start(key := object())
        return lambda: activity.end(key)

    def resolve_symlinks(self, path: str) -> str:
        real = self.sandbox.run_unlogged(["sh", "-c", _RESOLVE, "sh", self.to_guest_path(path)]).decode(
            errors="surrogateescape"
        )
        guest_workspace = self.to_guest_path(self.workspace)
        if within(real, guest_workspace):
            return self.workspace + real[len(guest_workspace) :]
        return "/" + real.lstrip("/") if real else path

    def to_guest_path(self, path: str) -> str:
        return self.sandbox.to_guest_path(path)

    def failure_hints(self, stderr: str) -> list[str]:
        return [*inner_sandboxes.hints(stderr), *self.sandbox.hints(stderr, self.cwd)]

    def attribute_traffic(self, call: str) -> AbstractContextManager[None]:
        return self.sandbox.attribute(call)

    def open_host_endpoint(
        self, allow: Iterable[str], call: str | None = None
    ) -> AbstractContextManager[HostEndpoint]:
        return self.sandbox.open_host_endpoint(allow, call)
