"""The cleanup watchdog: a process that cleans up after a launcher that was killed.

A shell blocks on a pipe whose write end only the launcher holds. If it reads end-of-file instead of a
line, it execs this module, which runs the launcher's registered tasks in reverse order.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import IO

from sandbox.backends.spawn import module_command, reap, spawn
from sandbox.util import paths

_KEPT_VARIABLE_PREFIXES = ("HOME", "XDG_", "DOCKER_")
_WAIT_SCRIPT = 'read -r word || exec "$@" <&3'


class CleanupWatchdog:
    """The launcher's handle on its watchdog. A task is a module-level function with JSON arguments."""

    def __init__(self, lock: int | None = None) -> None:
        """The watchdog keeps `lock`, the descriptor of a locked file, until it has finished."""
        self._lock = [] if lock is None else [lock]
        self._task_file: IO[bytes] | None = None

    def add(self, task: Callable[..., object], *arguments: object) -> None:
        """Register a task. The first starts the watchdog."""
        if not self._task_file:
            task_file = tempfile.TemporaryFile(buffering=0, dir=paths.make_private(paths.state()))  # noqa: SIM115
            read_end, self._write_end = os.pipe()
            null = os.open(os.devnull, os.O_WRONLY)
            env = {name: os.environ[name] for name in os.environ if name.startswith(_KEPT_VARIABLE_PREFIXES)}
            argv = ["/bin/sh", "-c", _WAIT_SCRIPT, "sandbox-watchdog", *module_command(__name__)]
            self.pid = spawn(argv, [read_end, null, null, task_file.fileno(), *self._lock], env)
            self._task_file = task_file
            os.close(read_end)
            os.close(null)
        self._task_file.write(json.dumps([task.__module__, task.__name__, arguments]).encode() + b"\n")

    def cancel(self) -> None:
        """End the watchdog without running its tasks, because the launcher has cleaned up itself."""
        if self._task_file:
            with suppress(BrokenPipeError):
                os.write(self._write_end, b"\n")
            os.close(self._write_end)
            self._task_file.close()
            self._task_file = None
            reap(self.pid)


if __name__ == "__main__":
    os.chdir("/")
    sys.stdin.seek(0)
    for line in reversed(sys.stdin.readlines()):
        with suppress(Exception):  # One task's failure must not prevent the others.
            module, name, arguments = json.loads(line)
            getattr(import_module(module), name)(*arguments)
