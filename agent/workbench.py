"""The live sandbox in which every tool acts, and the keys that are kept out of it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agent.interruption import Interrupt, Interrupted
from agent.permissions.settings import compiled
from sandbox.audit.record import Record
from sandbox.errors import PolicyError
from sandbox.policy.agent_tables import PermissionSettings
from sandbox.policy.ceiling import Ceiling
from sandbox.policy.models import Policy
from sandbox.run.library import Live
from sandbox.run.process import Result
from sandbox.run.session import Setup
from sandbox.view.mounts import within

TAVILY_KEY = "TAVILY_API_KEY"
_SHORTEST_KEY = 12  # Local servers take any word as a key, and "x" is no secret wherever it appears.
_LARGEST_OUTPUT = 8 << 20
# `readlink -f` needs all but the last name to exist, and `realpath -m` is not everywhere.
_RESOLVE = """p=$1 rest=
while [ ! -e "$p" ] && [ ! -L "$p" ] && [ -n "$p" ]; do rest=/${p##*/}$rest p=${p%/*}; done
printf %s "$(readlink -f -- "${p:-/}")$rest"
"""


def with_ceiling(setup: Setup) -> Policy:
    return Ceiling.load().apply(setup.policy, Path(setup.workspace))


def confined(setup: Setup, permissions: PermissionSettings | None = None) -> Setup:
    """`setup` as the sandbox gets it: with the Read and Edit denials, and with neither key under any name."""
    policy, keys = with_ceiling(setup), known_keys(setup)
    named = (policy.agent.api_key_env, TAVILY_KEY)
    if taken := next((name for name in named if name in policy.secrets), None):
        raise PolicyError(f"{taken} is the agent's own key: give the sandbox its secret under another name")

    def is_key(name: str, value: str) -> bool:
        return name not in policy.secrets and any(key in value for key in keys)

    environ = {
        name: value for name, value in setup.environ.items() if name not in named and not is_key(name, value)
    }
    variables = {name: value for name, value in policy.env.set.items() if not is_key(name, value)}
    changes = {"env": policy.env.model_copy(update={"set": variables})} if variables != policy.env.set else {}
    policy = policy.model_copy(update=changes | ({"permissions": permissions} if permissions else {}))
    return replace(setup, policy=compiled(policy, Path(setup.workspace)), environ=environ)


def known_keys(setup: Setup) -> list[str]:
    values = (
        setup.environ.get(name, "").strip() for name in (with_ceiling(setup).agent.api_key_env, TAVILY_KEY)
    )
    return [value for value in values if len(value) >= _SHORTEST_KEY]


class Workbench:
    """`box` is replaced when the sandbox is reopened, so ask for it each time."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.workspace = setup, str(setup.workspace)
        self.policy = with_ceiling(setup)
        self.model_key = setup.environ.get(self.policy.agent.api_key_env, "").strip()
        self.tavily_key = setup.environ.get(TAVILY_KEY, "").strip()
        self.keys = known_keys(setup)
        self.open(self.policy.permissions, setup.resume)

    def open(self, permissions: PermissionSettings, resume: str | None) -> None:
        command = tuple(map(self.concealed, self.setup.command))
        self.confined = replace(confined(self.setup, permissions), resume=resume, command=command)
        self.box = Live(self.confined)
        for key in self.keys:
            self.record.conceal(key)

    def close(self) -> None:
        self.box.close()

    @property
    def run_id(self) -> str:
        return self.box.id

    @property
    def record(self) -> Record:
        return self.box.session.journal.record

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
        real = self.box.inquire(["sh", "-c", _RESOLVE, "sh", self.place(path)]).decode(
            errors="surrogateescape"
        )
        inner = self.place(self.workspace)
        if within(real, inner):
            return self.workspace + real[len(inner) :]
        return "/" + real.lstrip("/") if real else path

    def place(self, path: str) -> str:
        """How a command must name `path`."""
        return self.box.session.cell.place(path)
