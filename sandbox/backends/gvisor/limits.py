"""The limit on processes. gVisor counts a command's own, and the host counts the threads that stand for them."""

import os

from sandbox.backends.base import RunContext
from sandbox.backends.limits import cgroups, defaults
from sandbox.policy.models import Limits
from sandbox.util.errors import SandboxError

SUPERVISORS_TASKS = 3  # Itself, the forwarder's thread and a worker.
_THREADS_PER_PROCESS = 4
_OWN_THREADS = 128 + 4 * (os.cpu_count() or 1)  # Of runsc, the gofer and gVisor's kernel.


def processes(limits: Limits) -> int:
    """gVisor does not survive the host's limit, so its own must come first."""
    on_host = defaults.processes(cgroups.hierarchies())
    return limits.pids or max(on_host - _OWN_THREADS, on_host // 2) // _THREADS_PER_PROCESS


def check_with_several_users(limits: Limits, context: RunContext) -> None:
    """For a sandbox whose root can become other users."""
    weakness = "on gVisor, --pids holds for each user in the sandbox alone"
    if limits.pids and not limits.allow_weaker:
        raise SandboxError(f"{weakness}\nto accept that: allow_weaker = true under [limits]")
    if limits.pids:
        context.log_guard("--pids", "weakened")
        context.warn(weakness)


def overhead(limits: Limits) -> int:
    """How much higher than --pids the host's limit is. The default stays as it is."""
    return _OWN_THREADS + limits.pids * (_THREADS_PER_PROCESS - 1) if limits.pids else 0
