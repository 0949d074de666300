"""The live sandbox in which every tool acts, and the keys that are kept out of it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandbox.audit.writer import AuditLog
from sandbox.filesystem.mounts import within
from sandbox.policy.agent_tables import PermissionSettings
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime.api import InternalSandbox
from sandbox.runtime.process import Result
from sandbox.runtime.session import RunConfig
from sandbox.util.errors import PolicyError

from .core.interrupt import Interrupt, Interrupted
from .permissions.settings import compiled

TAVILY_KEY = "TAVILY_API_KEY"
_SHORTEST_KEY = 12  # Local servers take any word as a key, and "x" is no secret wherever it appears.
_LARGEST_OUTPUT = 8 << 20
# `readlink -f` needs all but the last name to exist, and `realpath -m` is not everywhere.
_RESOLVE = """p=$1 rest=
while [ ! -e "$p" ] && [ ! -L "$p" ] && [ -n "$p" ]; do rest=/${p##*/}$rest p=${p%/*}; done
printf %s "$(readlink -f -- "${p:-/}")$rest"
"""


def with_system_policy(run_config: RunConfig) -> Policy:
    return SystemPolicy.load().apply(run_config.policy, Path(run_config.workspace))


def confined(run_config: RunConfig, permissions: PermissionSettings | None = None) -> RunConfig:
    """`setup` as the sandbox gets it: with the Read and Edit denials, and with neither key under any name."""
    policy, keys = with_system_policy(run_config), known_keys(run_config)
    named = (policy.agent.api_key_env, TAVILY_KEY)
    if taken := next((name for name in named if name in policy.secrets), None):
        raise PolicyError(f"{taken} is the agent's own key: give the sandbox its secret under another name")

    def is_key(name: str, value: str) -> bool:
        return name not in policy.secrets and any(key in value for key in keys)

    environ = {
        name: value
        for name, value in run_config.environ.items()
        if name not in named and not is_key(name, value)
    }
    variables = {name: value for name, value in policy.env.set.items() if not is_key(name, value)}
    changes = {"env": policy.env.model_copy(update={"set": variables})} if variables != policy.env.set else {}
    policy = policy.model_copy(update=changes | ({"permissions": permissions} if permissions else {}))
    return replace(run_config, policy=compiled(policy, Path(run_config.workspace)), environ=environ)


def known_keys(run_config: RunConfig) -> list[str]:
    values = (
        run_config.environ.get(name, "").strip()
        for name in (with_system_policy(run_config).agent.api_key_env, TAVILY_KEY)
    )
    return [value for value in values if len(value) >= _SHORTEST_KEY]


class SandboxEnvironment:
    """`box` is replaced when the sandbox is reopened, so ask for it each time."""

    def __init__(self, run_config: RunConfig) -> None:
        self.run_config, self.workspace = run_config, str(run_config.workspace)
        self.policy = with_system_policy(run_config)
        self.model_key = run_config.environ.get(self.policy.agent.api_key_env, "").strip()
        self.tavily_key = run_config.environ.get(TAVILY_KEY, "").strip()
        self.keys = known_keys(run_config)
        self.open(self.policy.permissions, run_config.resume)

    def open(self, permissions: PermissionSettings, resume: str | None) -> None:
        command = tuple(map(self.concealed, self.run_config.command))
        self.confined = replace(confined(self.run_config, permissions), resume=resume, command=command)
        self.box = InternalSandbox(self.confined)
        for key in self.keys:
            self.record.add_secret(key)

    def close(self) -> None:
        self.box.close()

    @property
    def run_id(self) -> str:
        return self.box.id

    @property
    def record(self) -> AuditLog:
        return self.box.session.run_log.audit_log

    def concealed(self, text: str) -> str:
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
    ) -> Result[bytes]:
        """Run a command inside. An interrupt ends its whole tree, and raises Interrupted."""
        process = self.box.spawn(argv, timeout=timeout, env=env, max_output=_LARGEST_OUTPUT)
        with interrupt.calling(process.kill):
            with suppress(BrokenPipeError):  # A command need not read its input.
                process.write(input)
            process.close_stdin()
            result = process.wait()
        if interrupt.is_set() and result.exit_code != 0:
            raise Interrupted
        return result

    def resolve(self, path: str) -> str:
        """Where `path` leads inside, through any symlinks. It need not exist."""
        real = self.box.run_unlogged(["sh", "-c", _RESOLVE, "sh", self.place(path)]).decode(
            errors="surrogateescape"
        )
        inner = self.place(self.workspace)
        if within(real, inner):
            return self.workspace + real[len(inner) :]
        return "/" + real.lstrip("/") if real else path

    def place(self, path: str) -> str:
        """How a command must name `path`."""
        return self.box.session.instance.to_guest_path(path)
