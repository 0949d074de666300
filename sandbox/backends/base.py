"""What a backend is: a policy becomes an inspectable plan, and a plan becomes a cell that runs jobs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sandbox.audit.writer import AuditLog
from sandbox.backends.cleanup import CleanupWatchdog
from sandbox.egress.proxy_manager import ProxyManager
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Policy
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop


class OverlayError(SandboxError):
    """The overlay for held changes could not be mounted. Nothing has run, so a copy may be tried."""


@dataclass(frozen=True)
class SandboxSpec:
    """All that a plan is made from."""

    run: str
    policy: Policy
    mount_plan: MountPlan
    overlays: Mapping[str, tuple[str, str]]  # For each held folder, its upper and work folders.
    environ: Mapping[str, str]  # The host's.
    proxy: ProxyManager


@dataclass(frozen=True)
class RunContext:
    """The run that a cell belongs to."""

    loop: EventLoop
    audit_log: AuditLog
    watchdog: CleanupWatchdog
    log_guard: Callable[[str, str], None]  # Records what was done about the guard of a path or a flag.
    warn: Callable[[str], None]  # Tells the user at the end of the run.
    abort: Callable[[str], None]  # Ends the run as a failure, because a guard no longer holds.


@dataclass(frozen=True)
class ExecSpec:
    argv: tuple[str, ...]
    stdio: tuple[
        int | None, int | None, int | None
    ]  # Pipes or `terminal`; None is /dev/null. The caller's own.
    cwd: str
    env: Mapping[str, str] = field(default_factory=dict)  # On top of the plan's.
    terminal: int | None = None  # The slave side of `Instance.open_terminal`, to be the controlling terminal.


class ProcessHandle(ABC):
    """A running job. One thread at a time uses it."""

    stopped = False  # Set by `poll` when job control has stopped it; the reader clears it.

    @abstractmethod
    def fileno(self) -> int:
        """Readable when `poll` has news."""

    @abstractmethod
    def poll(self) -> int | None:
        """Call this when `fileno` is readable: the exit status, negative for a signal, or None if it goes on."""

    @abstractmethod
    def signal(self, number: int, *, group: bool = False) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """End the job with all that it started. `poll` gives a status only once they are gone."""

    def resized(self) -> None:  # noqa: B027
        """The size of the job's terminal has been changed."""

    def close(self) -> None:  # noqa: B027
        """Let go of a job that has ended. What it left in the background lives on."""


class Instance(ABC):
    """One live sandbox. It has run nothing of the user's until `spawn`, which any thread may call."""

    @abstractmethod
    def spawn(self, job: ExecSpec) -> ProcessHandle: ...

    @abstractmethod
    def freeze(self) -> Callable[[], None]:
        """Stop every process, while the launcher is suspended. Calling the result lets them go on."""

    @abstractmethod
    def close(self) -> None:
        """End every process, wait for that, and release everything. It may be called twice."""

    def to_guest_path(self, path: str) -> str:
        """The name inside of a path of the view. They differ only where there are no mounts."""
        return path

    def open_terminal(self) -> tuple[int, int]:
        """The master and slave sides of a new terminal for a job."""
        return os.openpty()


class Plan(ABC):
    @abstractmethod
    def describe(self) -> str:
        """What `--dry-run` prints. It names variables but never shows their values."""

    @abstractmethod
    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        """Raises UnavailableError if the backend cannot work here.

        `only` promises that this is the one job to be spawned, and that 128+n may stand for a signal.
        """


class Backend(ABC):
    """Making one finds its programs, and raises UnavailableError if they are missing."""

    name: str
    overlays = False  # Whether it can hold changes in an overlay.

    @abstractmethod
    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None: ...

    @abstractmethod
    def plan(self, spec: SandboxSpec) -> Plan:
        """This changes nothing. It raises PolicyError for a setting that the backend cannot enforce."""
