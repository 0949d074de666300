"""What tools and the runner need of the running sandbox."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from sandbox.egress.settings import HostEndpoint
from sandbox.policy.models import Policy
from sandbox.runtime.process import Process, Result

from .interrupt import Interrupt


class Environment(Protocol):
    """Commands and file operations happen inside the sandbox, so a symlink cannot lead them to the host."""

    workspace: str
    cwd: str  # Where commands and relative paths start: the workspace, or a folder in it.
    policy: Policy  # With the system policy applied.
    tavily_key: str

    @property
    def home(self) -> str: ...

    @property
    def name(self) -> str | None:
        """That of a sandbox that was joined."""

    def log(self, type: str, /, **fields: object) -> None:
        """Write an event. Raises AuditLogError, and then what it describes must not be done."""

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
        """Run a command to its end. An interrupt kills its process tree and raises Interrupted.

        `show` is given its output as it comes, without the API keys, and thinned out if there is a flood.
        """

    def run_uninterrupted(self, argv: Sequence[str]) -> Result[bytes]:
        """Run a quick command that must not be cut off, such as one step of a patch."""

    def spawn(
        self, argv: Sequence[str], *, max_output: int, timeout: float | None = None
    ) -> Process[bytes]: ...

    def read_file(self, path: str, *, max_size: int) -> bytes:
        """Raises OSError as `open` does, and also for a file over `max_size`."""

    def write_file(self, path: str, content: bytes) -> None:
        """Creates missing folders. Raises OSError as `open` does."""

    def resolve_symlinks(self, path: str) -> str:
        """Where `path` leads in the sandbox. It need not exist."""

    def to_guest_path(self, path: str) -> str:
        """The path as a command must write it, which differs if the workspace is a copy."""

    def failure_hints(self, stderr: str) -> list[str]:
        """Hints about the errors in a command's stderr that the mount plan may have caused."""

    def redact(self, text: str) -> str:
        """`text` without the agent's API keys."""

    def attribute_traffic(self, call: str) -> AbstractContextManager[None]:
        """Label the block's network events in the audit log with a tool call's id."""

    def open_host_endpoint(
        self, allow: Iterable[str], call: str | None = None
    ) -> AbstractContextManager[HostEndpoint]:
        """An authenticated proxy port with extra allow rules that sandboxed commands cannot use."""
