"""The requests of the protocol that only our own clients make: the agent, its MCP server, and batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from sandbox.egress.blocked import Blocked
from sandbox.egress.settings import HostEndpoint
from sandbox.policy.models import Policy
from sandbox.runtime.api import Sandbox
from sandbox.runtime.client import LEFT, Connection
from sandbox.runtime.process import RemoteJob, wait_or_kill
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import AuditLogError, SandboxError


def describe(run_config: RunConfig) -> str:
    """The plan that `--dry-run` prints."""
    from sandbox.runtime.session import Session

    return Session(run_config).describe()


class InternalSandbox(Sandbox):
    """It starts an unnamed sandbox or, if `run_config` has a name, joins that one. Its commands end with it."""

    _spawns_lasting = False

    def __init__(self, run_config: RunConfig) -> None:
        self.run_config, self._blocked = run_config, list[Any]()
        if run_config.name:
            from sandbox.runtime import lifecycle

            self._adopt(lifecycle.join(run_config.name), owns=False)
            self._connection.tell("mark")
        else:
            self._adopt(Connection.to_new(run_config), owns=True)
        greeting = self._connection.greeting
        self.backend: str = greeting["backend"]
        self.has_host_tools: bool = greeting["host_tools"]
        self.home: str = greeting["home"]
        self.writable: list[str] = greeting["writable"]  # The host's folders.

    @property
    def policy(self) -> Policy:
        """With the system policy applied."""
        return Policy(**self._connection.call("policy").result()["effective"])

    @property
    def held_view(self) -> tuple[str, int] | None:
        """For `RunConfig.view_of`. None if it holds no changes, or its backend cannot show them to another."""
        greeting = self._connection.greeting
        return (self.id, greeting["sandbox_pid"] or 0) if greeting["review"] and greeting["mounts"] else None

    @property
    def failure(self) -> str | None:
        """Why the run was aborted."""
        closed = self._connection.closed
        return closed["failure"] if closed and closed is not LEFT else None

    @property
    def warnings(self) -> list[str]:
        """Once it has been closed."""
        return list((self._connection.closed or {}).get("warnings", ()))

    def answer_questions(self) -> None:
        """For a sandbox that was joined."""
        if self.run_config.ask:
            self._connection.answer_with(self.run_config.ask)

    def blocked(self) -> list[Blocked]:
        """All that has been refused since this client came. It works after `close` too."""
        if not (closed := self._connection.closed):
            self._blocked = self._connection.call("blocked").result()
        return [Blocked(**fields) for fields in (closed or {}).get("blocked", self._blocked)]

    def close(self) -> None:
        if not self._owns:
            with suppress(SandboxError):
                self.blocked()
        super().close()

    def run_unlogged(self, argv: Sequence[str], input: bytes = b"") -> bytes:
        """Run a query of our own and return its stdout, without a `command` event in the audit log."""
        job = RemoteJob.spawn(self._connection, argv, input, timeout=30, env={"LC_ALL": "C"}, logged=False)
        return bytes(wait_or_kill(job).stdout)

    def log(self, type: str, /, **fields: object) -> None:
        """Write one of the agent's events. Raises AuditLogError, and then what it describes must not be done."""
        try:
            self._connection.call("log", type=type, fields=fields).result()
        except SandboxError as error:
            raise AuditLogError(str(error)) from None

    def log_model_call(
        self, fields: Mapping[str, object], size: int
    ) -> Callable[[Mapping[str, object]], None]:
        """Write its `network` event, or raise as `log` does. Returns the function that writes its outcome."""
        try:
            call = self._connection.call("model_call", fields=fields, size=size).result()
        except SandboxError as error:
            raise AuditLogError(str(error)) from None
        return lambda outcome: self._connection.tell("model_outcome", call=call, fields=dict(outcome))

    def abort(self, error: str) -> None:
        """End the sandbox, with `error` in its `end` event, and do not wait."""
        self.set_outcome(error=error)
        self._connection.tell("stop")

    def redact(self, secret: str) -> None:
        """Keep a value out of every later event."""
        self._connection.call("redact", secret=secret).result()

    def has_variable(self, names: Sequence[str], values: Sequence[str]) -> bool:
        """Whether its policy gives commands a variable with one of these names, or one that holds such a value."""
        return bool(self._connection.call("has_variable", names=names, values=values).result())

    def set_outcome(self, **outcome: object) -> None:
        """Set fields of the audit log's `end` event. A joined sandbox's end is not this client's."""
        if self._owns:
            self._connection.tell("outcome", fields=outcome)

    def to_guest_path(self, path: str) -> str:
        has_mounts = self._connection.greeting["mounts"]
        return (
            path
            if has_mounts and not self._connection.greeting.get("workspace_at")
            else str(self._connection.call("guest_path", path=path).result())
        )

    def hints(self, stderr: str, cwd: str) -> list[str]:
        return list(self._connection.call("hints", stderr=stderr, cwd=cwd, argv=[], status=1).result())

    def attribute(self, call: str) -> AbstractContextManager[None]:
        """Label the block's network events with a tool call's id."""
        return self._connection.holding("attribute", call=call)

    @contextmanager
    def open_host_endpoint(
        self, allow: Iterable[str] = (), call: str | None = None
    ) -> Iterator[HostEndpoint]:
        with self._connection.holding("host_endpoint", allow=list(allow), call=call) as fields:
            yield HostEndpoint(*fields)
