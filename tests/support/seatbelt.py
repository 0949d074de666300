"""Stand-ins for macOS: a `sandbox-exec` that confines nothing, and a libSystem that answers by the evaluator."""

import ctypes
import errno
import os
from pathlib import Path

from support.env import put
from support.sbpl import Evaluator

from sandbox.backends.seatbelt import backend
from sandbox.util import seatbelt

# Descriptor 9 stands for the profile, which children inherit whatever their session and variables.
_SANDBOX_EXEC = """#!/bin/sh
env > "$0.env"
printf '%s\\0' "$@" > "$0.$$.profile"; exec 9< "$0.$$.profile"
while [ "$1" != -- ]; do shift; done; shift; exec "$@"
"""


class LibSystem:
    def __init__(self):
        self.profile = None  # Of this process, once it has entered one.
        self.sandbox_check = lambda *arguments: self._check(*arguments)  # A method would take no `argtypes`.

    def allows(self, *question, **details):
        return not self.profile or self.profile.allows(*question, **details)

    def _check(self, pid, operation, kind, name):
        assert kind & 0xFF == 2
        try:
            path = os.readlink(f"/proc/{pid}/fd/9")
            words = Path(path).read_text().split("\0") if path.endswith(".profile") else None
        except OSError:
            words = None
        profile = words and Evaluator(words[: words.index("--")])
        return int(bool(profile) and not profile.allows(operation.decode(), name.value.decode()))

    def sandbox_init_with_parameters(self, text, flags, array, message):
        *words, end = (word and word.decode() for word in array)
        assert end is None
        self.profile = Evaluator.of(text.decode(), dict(zip(words[::2], words[1::2], strict=True)))
        return 0

    def sysctl(self, name, length, *_):
        """Either of two rules lets it through."""
        assert list(name)[:length] == [1, 49, os.getppid()]
        allowed = self.allows("sysctl-read", "kern.procargs2") or self.allows(
            "process-info-pidinfo", "others"
        )
        return 0 if allowed else -1

    def fgetattrlist(self, descriptor, wanted, reply, size, options):
        assert (len(wanted), size.value) == (24, ctypes.sizeof(reply))
        return 0

    def fcntl(self, file, command, argument):
        """In place of Python's."""
        raise OSError(errno.EINVAL if self.allows("system-fcntl", str(command)) else errno.EPERM, "")

    def clonefile(self, source, target, flags):
        path = os.path.realpath(source.decode())
        return 0 if os.listdir(path) and self.allows("file-clone", path, folder=True) else -1

    def link(self, source, target):
        """macOS refuses a link that would give more rights to its file."""
        path = os.path.realpath(source.decode())
        return 0 if os.path.isfile(path) and self.allows("file-write-data", path) else -1


def install(env, monkeypatch):
    monkeypatch.setattr(backend, "PROGRAM", str(put(env.root / "sandbox-exec", _SANDBOX_EXEC, 0o755)))
    monkeypatch.setattr(seatbelt, "libc", libc := LibSystem())
    return libc
