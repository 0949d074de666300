"""The limit on processes. gVisor counts a command's own, and the host counts the threads that stand for them."""

import os

from sandbox.backends.limits import cgroups, defaults
from sandbox.policy.models import Limits

SUPERVISORS_TASKS = 3  # Itself, the forwarder's thread and a worker.
_THREADS_PER_PROCESS = 4
_OWN_THREADS = 128 + 4 * (os.cpu_count() or 1)  # Of runsc, the gofer and gVisor's kernel.


def processes(limits: Limits) -> int:
    """gVisor does not survive the host's limit, so its own must come first."""
    on_host = defaults.processes(cgroups.hierarchies())
    return limits.pids or max(on_host - _OWN_THREADS, on_host // 2) // _THREADS_PER_PROCESS


def overhead(limits: Limits) -> int:
    """How much higher than --pids the host's limit is. The default stays as it is."""
    return _OWN_THREADS + limits.pids * (_THREADS_PER_PROCESS - 1) if limits.pids else 0
