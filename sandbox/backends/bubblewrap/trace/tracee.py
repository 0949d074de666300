"""Inspects a thread of the sandbox that waits in a system call: its memory, its descriptors and its parents.

The user who made a user namespace may do that to every process in it, also to one that is not dumpable.
"""

import ctypes
import errno
import os
import socket
import struct
from contextlib import closing, suppress
from typing import Any

from sandbox.util.pathnames import link_target
from sandbox.util.processes import PidFd, checked

CUT = "[cut]"
MAX_ARGUMENTS, MAX_ARGUMENT_BYTES = 500, 16 << 10
_MAX_PARENTS = 16
_PAGE = _PATH_MAX = 4096  # A larger page is a multiple of this.
_AT_FDCWD, _SA_RESTART, _PIDFD_GETFD = -100, 0x10000000, 438
_WORD = struct.Struct("Q")
_libc = ctypes.CDLL(None, use_errno=True)


class Tracee:
    """One object serves every call, since setting up its buffers takes longer than a read. Methods raise OSError."""

    def __init__(self, init: int) -> None:
        self.thread = self._init = init  # As the host numbers them.
        self._buffer = ctypes.create_string_buffer(_PAGE + 1)
        self._local = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), _PAGE)
        self._remote = (ctypes.c_size_t * 2)()
        self._one, self._zero = ctypes.c_ulong(1), ctypes.c_ulong(0)

    def check_access(self) -> None:
        """A security module may forbid the reading of memory. The kernel checks that before it looks at the address."""
        try:
            self.read(0, 1)
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise OSError(
                    f"this host does not let it read a process's memory: {error.strerror}"
                ) from None

    def read(self, address: int, size: int) -> bytes:
        return self._buffer[: self._copy(_libc.process_vm_readv, address, size)]  # type: ignore[return-value]

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def string(self, address: int, limit: int = _PATH_MAX) -> bytes | None:
        """None if it is longer than `limit`."""
        found, most = b"", 256
        while len(found) <= limit:
            size = min(_PAGE - address % _PAGE, most)  # The next page may not be mapped.
            self._buffer[self._copy(_libc.process_vm_readv, address, size)] = b"\0"
            found += (part := self._buffer.value)
            if len(part) < size:
                break
            address, most = address + size, _PAGE
        return found if len(found) <= limit else None

    def socket_path(self, address: int, size: int) -> bytes | None:
        data = self.read(address, min(size & 0xFFFFFFFF, 110))
        return data[2:].partition(b"\0")[0] if int.from_bytes(data[:2], "little") == socket.AF_UNIX else None

    def arguments(self, address: int) -> list[str]:
        """An argument is kept whole or not at all, since a part of a secret would not be redacted."""
        found: list[str] = []
        room = MAX_ARGUMENT_BYTES
        while address and (pointer := self.word(address + 8 * len(found))):
            if len(found) == MAX_ARGUMENTS:
                return [*found, CUT]
            argument = self.string(pointer, room)
            found.append(CUT if argument is None else os.fsdecode(argument))
            room -= len(argument or b"")
        return found

    def folder(self, descriptor: int | None) -> bytes:
        """The path, in the sandbox, of a descriptor or the working folder."""
        if descriptor is None or (descriptor := ctypes.c_int(descriptor).value) == _AT_FDCWD:
            return os.readlink(b"/proc/%d/cwd" % self.thread)
        try:
            return os.readlink(b"/proc/%d/fd/%d" % (self.thread, descriptor))
        except PermissionError:  # That folder is root's if the process is not dumpable.
            with closing(PidFd(int(_status(self.thread)["Tgid"]))) as process:
                copy = checked(_libc.syscall(_PIDFD_GETFD, process.descriptor, descriptor, 0))
            try:
                return os.readlink(b"/proc/self/fd/%d" % copy)
            finally:
                os.close(copy)

    def own_link(self, name: str) -> str | None:
        """The target of a symlink below its /proc/self."""
        if name.startswith("fd/") and name[3:].isdecimal() and len(name) < 13:
            with suppress(OSError):
                return os.fsdecode(self.folder(int(name[3:])))
        return link_target(f"/proc/{self.thread}/{name}")

    def exe(self) -> str:
        return link_target(f"/proc/{self.thread}/exe") or ""

    def describe(self) -> dict[str, Any]:
        """The `process` of an event. The supervisor and its workers are not among the parents."""
        status = _status(self.thread)
        if int(status["Tgid"]) != self.thread:  # A thread may have a name of its own.
            status = _status(int(status["Tgid"]))
        parents: list[str] = []
        parent = int(status["PPid"])
        with suppress(OSError):
            while self._init not in (self.thread, parent) and len(parents) < _MAX_PARENTS:
                exe = link_target(f"/proc/{parent}/exe") or ""
                if (parent := int(_status(parent)["PPid"])) != self._init:
                    parents.append(exe)
        pid = int(status["NStgid"].split()[-1])
        return {"pid": pid, "exe": self.exe(), "name": status["Name"], "parents": parents}

    def restart_calls_after_sigchld(self, action: int) -> None:
        """Add SA_RESTART to the `struct sigaction` that dash is about to install.

        Until the tracer has taken a call, a signal interrupts it. dash would take that EINTR for an empty folder or
        a failed `cd`, whenever a background job ends at that moment. It waits for jobs by `sigsuspend`, which is
        never restarted. Other programs may depend on being interrupted, so theirs are left alone.
        """
        if action and self.exe().endswith("/dash"):
            _WORD.pack_into(self._buffer, 0, self.word(action + 8) | _SA_RESTART)
            self._copy(_libc.process_vm_writev, action + 8, 8)

    def _copy(self, call: Any, address: int, size: int) -> int:
        self._remote[0], self._remote[1] = address, size
        return checked(call(self.thread, self._local, self._one, self._remote, self._one, self._zero))


def _status(pid: int) -> dict[str, str]:
    """The kernel escapes a line feed in the name, so a process cannot forge a field."""
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        lines = os.fsdecode(file.read().partition(b"\nNSpgid")[0]).split("\n")
    return {name: value for name, _, value in (line.partition(":\t") for line in lines)}
