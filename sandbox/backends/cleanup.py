"""Cleaning up after a launcher that was killed.

A shell waits on a pipe that only the launcher holds. If the pipe closes without a word, the shell becomes
this module, which does the chores that the launcher listed, the last first.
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

_KEPT = ("HOME", "XDG_", "DOCKER_")
_WAIT = 'read -r word || exec "$@" <&3'


class CleanupWatchdog:
    def __init__(self) -> None:
        self._chores: IO[bytes] | None = None
        self._unwritten = b""

    def add(self, chore: Callable[..., object], *arguments: object) -> None:
        """`chore` is a module's function, and its arguments are JSON data."""
        self.queue(chore, *arguments)
        self.start()

    def queue(self, chore: Callable[..., object], *arguments: object) -> None:
        """A chore that does not matter until a command has run, before which `start` must be called."""
        self._unwritten += json.dumps([chore.__module__, chore.__name__, arguments]).encode() + b"\n"

    def start(self) -> None:
        if not self._chores:
            chores = tempfile.TemporaryFile(buffering=0, dir=paths.make_private(paths.state()))  # noqa: SIM115
            listening, self._lifeline = os.pipe()
            null = os.open(os.devnull, os.O_WRONLY)
            kept = {name: os.environ[name] for name in os.environ if name.startswith(_KEPT)}
            argv = ["/bin/sh", "-c", _WAIT, "sandbox-janitor", *module_command(__name__)]
            self._pid = spawn(argv, [listening, null, null, chores.fileno()], kept)
            self._chores = chores
            os.close(listening)
            os.close(null)
        self._chores.write(self._unwritten)
        self._unwritten = b""

    def cancel(self) -> None:
        """The launcher has done the chores itself."""
        if self._chores:
            with suppress(BrokenPipeError):
                os.write(self._lifeline, b"\n")
            os.close(self._lifeline)
            self._chores.close()
            self._chores = None
            reap(self._pid)


if __name__ == "__main__":
    os.chdir("/")
    sys.stdin.seek(0)
    for line in reversed(sys.stdin.readlines()):
        with suppress(Exception):  # One chore's failure must not cost the others.
            module, name, arguments = json.loads(line)
            getattr(import_module(module), name)(*arguments)
