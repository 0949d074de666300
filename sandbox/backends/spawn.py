"""Starting helper processes on the host, safe from import hijacking and from descriptor leaks."""

import fcntl
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from sandbox.util.imports import python_arguments


def module_command(module: str) -> list[str]:
    """The argv that runs one of our modules in isolated mode, which ignores the current folder and PYTHONPATH."""
    return [
        sys.executable,
        *python_arguments(f"import runpy; runpy.run_module({module!r}, None, '__main__')"),
    ]


def spawn(argv: Sequence[str], descriptors: Sequence[int], env: Mapping[str, str] | None = None) -> int:
    """Start a process in a new process group. `descriptors` become its 0, 1, 2, ... and it inherits no others."""
    with ExitStack() as copies:
        actions: list[tuple[int, ...]] = []
        for target, source in enumerate(descriptors):
            if source < len(descriptors):  # An earlier dup2 could overwrite it.
                source = fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, len(descriptors))
                copies.callback(os.close, source)
            actions.append((os.POSIX_SPAWN_DUP2, source, target))
        actions += _close_actions(len(descriptors))
        return os.posix_spawn(
            argv[0],
            list(argv),
            env or {},
            file_actions=actions,
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )


def _close_actions(first: int) -> list[tuple[int, ...]]:
    if close_from := getattr(os, "POSIX_SPAWN_CLOSEFROM", None):  # Python 3.13, if built with glibc 2.34.
        return [(close_from, first)]
    actions: list[tuple[int, ...]] = []
    for number in map(int, os.listdir("/dev/fd")):
        try:  # A hundred running sandboxes make this a long list, for which `suppress` is slow.
            if number >= first and os.get_inheritable(number):
                actions.append((os.POSIX_SPAWN_CLOSE, number))
        except OSError:
            pass
    return actions


def reap(pid: int) -> int:
    """Wait for a child process and return its exit status, which is negative for a signal."""
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The program that uses the library ignores SIGCHLD, or reaps for itself.
        return -signal.SIGKILL
