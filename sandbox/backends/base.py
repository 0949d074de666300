"""The backend interface: a Backend makes a Plan, which launches an Instance, in which commands are spawned."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from sandbox.backends.cleanup import CleanupWatchdog
from sandbox.backends.limits.report import LimitReport
from sandbox.egress.attachment import Attachment
from sandbox.egress.proxy_manager import ProxyManager
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop

JOB_VARIABLE = "SANDBOX_JOB"
DEFAULT_IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # If an image sets none.


class OverlayError(SandboxError):
    """The overlay for held changes could not be mounted. Nothing has run, so a copy may be tried."""


class Capabilities(NamedTuple):
    """What a backend can do. Code outside the backends asks this, and never goes by a backend's name."""

    host_tools: bool = False  # Commands run the host's programs, and not an image's.
    layers: bool = False  # It can put a private, writable layer over a folder of the host.
    mounts: bool = False  # Commands find each path where the host has it.
    own_network: bool = (
        False  # Otherwise its servers listen on the host, so no port can be mapped or published later.
    )
    limits: bool = False  # It enforces limits on memory, processes and CPU.
    quick_spawn: bool = False  # `Instance.spawn` does not block, so the event loop may call it.
    trace: bool = False  # It can record the programs that start, and the file accesses that are refused.
    images: bool = (
        False  # It can run an image, with a writable root, as another user, and move the workspace.
    )


@dataclass(frozen=True)
class ImageInfo:
    """The image that a sandbox runs. `user` and `workdir` are its defaults, which apply only if you pass them on."""

    digest: str
    user: str
    workdir: str


class SandboxSpec(NamedTuple):
    """The inputs from which a backend makes its plan."""

    run: str
    policy: Policy
    mount_plan: MountPlan
    overlays: Mapping[str, tuple[str, str]]  # Overlayfs upper and work folders, by staged folder.
    environ: Mapping[str, str]  # The host's environment.
    proxy: ProxyManager
    # For each folder that shows another sandbox's overlay, read-only, a process of that sandbox.
    borrowed: Mapping[str, int] = {}
    # The folder in which the backend keeps a named sandbox's writable root. It may not exist yet.
    kept_root: str | None = None
    image_digest: str | None = None  # From `Backend.fetch`, if that was called.


class RunContext(NamedTuple):
    """What an instance may use of the run that owns it."""

    loop: EventLoop
    watchdog: CleanupWatchdog
    log_guard: Callable[[str, str], None]  # Logs a `guard` event: a path or flag, and the action taken.
    warn: Callable[[str], None]  # Tells the user at the end of the run.
    abort: Callable[[str], None]  # From any thread: fails the run, because a guard no longer holds.
    attach_egress: Callable[[Attachment], None]  # Every instance calls it once, before any command.
    log_event: Callable[..., None]  # `AuditLog.write`, from any thread, once a command has been spawned.
    # An instance may call it while it waits for its own start. It does work that would otherwise come later.
    meanwhile: Callable[[], None] = lambda: None


class ExecSpec(NamedTuple):
    """A command to start in a sandbox."""

    argv: tuple[str, ...]
    # Pipes or `terminal`, or None for /dev/null. The caller keeps ownership of these descriptors.
    stdio: tuple[int | None, int | None, int | None]
    cwd: str
    env: Mapping[str, str] = {}  # Overrides the plan's variables.
    terminal: int | None = None  # The slave side of `Instance.open_terminal`, to be the controlling terminal.
    marker: str = ""  # A unique value for JOB_VARIABLE, by which its processes can be found.
    umask: int | None = None  # In place of the launcher's. A container keeps its own.
    user: str | None = None  # In place of the policy's. If it cannot be had, the command exits with 126.


class ProcessHandle(ABC):
    """A running command. Only one thread at a time may use it."""

    stopped = False  # Set by `poll` when job control has stopped the command; the caller clears it.
    timed_out = False  # Set by `poll` if another process enforces the timeout, and has done so.

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that becomes readable when `poll` has something to report."""

    @abstractmethod
    def poll(self) -> int | None:
        """Call this when `fileno` is readable. Returns the exit status (negative for a signal), or None if running."""

    @abstractmethod
    def signal(self, number: int, *, group: bool = False) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """Kill the command and its descendants. `poll` returns a status only once they are all gone."""

    def resized(self) -> None:  # noqa: B027
        """Called after the size of the command's terminal has changed."""

    def close(self) -> None:  # noqa: B027
        """Release the handle of a command that has ended. Its background processes keep running."""


class Monitor(Protocol):
    """Polls for changes on the host that would lift a guard. Use it in the event loop's thread."""

    def pause(self) -> None:
        """Only while the sandbox has no process."""

    def resume(self) -> None:
        """Catch up with the host at once, and go on polling."""

    def add(self, mounts: Iterable[Mount]) -> bool:
        """Have these restrictions made at the next `resume`. Returns False if the backend cannot do that."""


class Instance(ABC):
    """A running sandbox. It runs none of the user's code until `spawn`, which any thread may call."""

    monitor: Monitor | None = None
    image: ImageInfo | None = None
    limits: LimitReport | None = None  # Ask it before `close`.
    scratch_folders: tuple[str, ...] = ()  # Private folders that the backend has made itself, for --disk.
    pid: int | None = None  # A process in its namespaces, if the launcher may inspect one.
    end_fd: int | None = None  # A descriptor that becomes readable if something else ends the whole sandbox.
    refused_accesses = 0  # How many the trace has recorded. It is complete after `close`.

    @abstractmethod
    def spawn(self, command: ExecSpec) -> ProcessHandle: ...

    @abstractmethod
    def freeze(self) -> Callable[[], None]:
        """Stop every process while the launcher is suspended. Returns a function that resumes them."""

    @abstractmethod
    def close(self) -> None:
        """Kill every process, wait for them, and release all resources. Safe to call twice."""

    def terminate_processes(self) -> bool:
        """Send SIGTERM to every process, also to those in the background. Returns False if the backend cannot."""
        return False

    def is_empty(self) -> bool:
        """Whether it is certain that no process of any command is left. Ask only while no command runs."""
        return False

    def reclaim_files(self) -> None:  # noqa: B027
        """Make the caller the owner of what other users have made in the host's folders. `close` does so too."""

    def root_size(self, exactly: bool) -> int:
        """For --disk: the size of a writable root that is in none of `scratch_folders`. Only `exactly` may block."""
        return 0

    def hints(self, stderr: str) -> list[str]:
        """About errors in a command's output that only this backend causes."""
        return []

    def watch_blank_files(self) -> Callable[[], bool]:
        """Returns a function that tells whether one has been opened since, if the backend can know that."""
        return lambda: False

    def to_guest_path(self, path: str) -> str:
        """The path at which commands find `path`. They differ with --workspace-at, and without mounts."""
        return path

    def open_terminal(self) -> tuple[int, int]:
        """The master and slave descriptors of a new pseudo-terminal for a command."""
        return os.openpty()


class Plan(ABC):
    """A sandbox that is fully described and not yet started."""

    @abstractmethod
    def describe(self) -> str:
        """What `--dry-run` prints. It names variables but never shows their values."""

    @abstractmethod
    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        """Start the sandbox. Raises UnavailableError if the backend cannot work here.

        By passing `single_command`, the caller promises to spawn only that command, and accepts that
        death by signal n may be reported as exit status 128+n.
        """


class Backend(ABC):
    """An isolation mechanism. The constructor finds its programs, or raises UnavailableError."""

    name: str
    capabilities: Capabilities
    overlays = False  # Whether it can stage a workspace with overlayfs.

    @abstractmethod
    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None: ...

    @classmethod
    def capabilities_for(cls, policy: Policy) -> Capabilities:
        has_image = policy.image and cls.capabilities.images
        return cls.capabilities._replace(host_tools=False, layers=False) if has_image else cls.capabilities

    @classmethod
    def check(cls, policy: Policy) -> None:
        """Raise PolicyError for a setting that is beyond the backend's capabilities."""
        name, network = cls.name.title(), policy.network
        for limit in () if cls.capabilities.limits else ("memory", "pids", "cpus"):
            if getattr(policy.limits, limit):
                raise PolicyError(f"{name} cannot enforce --{limit}: leave it out, or add --backend docker")
        if policy.audit.trace and not cls.capabilities.trace:
            raise PolicyError(
                f"{name} cannot trace, so nothing was run: --trace (`trace` under [audit]) needs bubblewrap, on Linux"
            )
        files = policy.filesystem
        asked = {
            "--user": policy.user,
            "--writable-root": files.writable_root,
            "--workspace-at": files.workspace_at,
        }
        for flag in () if cls.capabilities.images else filter(asked.get, asked):
            raise PolicyError(f"{name} has no {flag}: leave it out, or add --backend docker")
        if not cls.capabilities.own_network:
            if policy.limits.upload is not None and network.publish:
                raise PolicyError(
                    f"{name} cannot count a published port against `upload`: add --backend docker"
                )
            if any(host != guest for host, guest in network.ports.items()):
                raise PolicyError(f"{name} cannot publish a port under another number: add --backend docker")

    def fetch(self, policy: Policy, mount_plan: MountPlan, environ: Mapping[str, str]) -> str | None:  # noqa: B027
        """Get the policy's image, which may take minutes. May return its digest, for `launch` to use."""

    @abstractmethod
    def plan(self, spec: SandboxSpec) -> Plan:
        """Has no side effects. Raises PolicyError for a setting that the backend cannot enforce."""

    @classmethod  # noqa: B027
    def copy_root(cls, source: str, target: str, live_run: str | None) -> None:
        """For a fork, from one `SandboxSpec.kept_root` to a new one. `live_run` is frozen, and uses the source."""

    @classmethod  # noqa: B027
    def remove_root(cls, folder: str) -> None:
        """Release what a `SandboxSpec.kept_root` holds. The caller then removes what is left of the folder."""
