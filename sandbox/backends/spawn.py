"""Starting helpers on the host, with nothing of the workspace's choosing and no stray descriptor."""

import fcntl
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from sandbox.filesystem.plan import MountPlan
from sandbox.util import paths

_USUAL = ("/usr/local/bin", "/usr/bin", "/bin", "/run/current-system/sw/bin")
_RUN_MODULE = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), None, '__main__')"
)


def find_program(name: str, mount_plan: MountPlan, environ: Mapping[str, str]) -> str | None:
    """A program on PATH that no sandbox of this workspace can have put there."""
    for folder in (*environ.get("PATH", "").split(":"), *_USUAL):
        path = f"{folder}/{name}"
        if (
            os.path.isabs(folder)
            and os.access(path, os.X_OK)
            and os.path.isfile(path)
            and not mount_plan.is_sandbox_writable(path)
        ):
            return os.path.realpath(path)
    return None


def module_command(module: str) -> list[str]:
    """Run one of our modules in an interpreter that ignores the current folder and PYTHONPATH."""
    return [sys.executable, "-I", "-X", "utf8", "-c", _RUN_MODULE, paths.import_root(), module]


def spawn(argv: Sequence[str], descriptors: Sequence[int], env: Mapping[str, str] | None = None) -> int:
    """Start a process in a group of its own. `descriptors` become its 0, 1, 2, ... and it has no others."""
    with ExitStack() as copies:
        actions: list[tuple[int, ...]] = []
        for target, source in enumerate(descriptors):
            if source < len(descriptors):  # It could be overwritten before its turn.
                source = fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, len(descriptors))
                copies.callback(os.close, source)
            actions.append((os.POSIX_SPAWN_DUP2, source, target))
        actions += _closing(len(descriptors))
        return os.posix_spawn(
            argv[0],
            list(argv),
            env or {},
            file_actions=actions,
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )


def _closing(first: int) -> list[tuple[int, ...]]:
    if close_from := getattr(os, "POSIX_SPAWN_CLOSEFROM", None):  # Python 3.13, if built with glibc 2.34.
        return [(close_from, first)]
    actions: list[tuple[int, ...]] = []
    for number in map(int, os.listdir("/dev/fd")):
        try:  # A hundred live sandboxes make this a long list, for which `suppress` is slow.
            if number >= first and os.get_inheritable(number):
                actions.append((os.POSIX_SPAWN_CLOSE, number))
        except OSError:
            pass
    return actions


def reap(pid: int) -> int:
    """Wait for a child. Its exit status is negative for a signal."""
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The program that uses the library ignores SIGCHLD, or reaps for itself.
        return -signal.SIGKILL
