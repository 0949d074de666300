"""Changes the mounts of a running sandbox, from a helper that joins its mount namespace."""

import ctypes
import fcntl
import os
import stat
import sys
import threading
from collections.abc import Sequence

from sandbox.util.errors import SandboxError

_NS_GET_USERNS = 0xB701
_CLONE_FS = 0x200
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT, _BIND, _REC = 1, 2, 4, 8, 32, 4096, 16384
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_libc = ctypes.CDLL(None, use_errno=True)

Change = tuple[str, str]  # An access, or `device`, and a path.


def protect_devices(pid: int) -> None:
    """Make the device nodes read-only.

    They are the host's own, and root could chmod them as their owner, with no capability.
    """
    changes = [("device", f"/dev/{name}") for name in _DEVICES]
    done = []

    def from_thread() -> None:  # Root can usually stay in its own user namespace, which saves a process.
        try:
            os.unshare(_CLONE_FS)
            _apply(pid, changes, join_userns=False)
            done.append(True)
        except OSError:
            pass

    thread = threading.Thread(target=from_thread)
    thread.start()
    thread.join()
    if not done and not remount_in_helper(pid, changes):
        raise SandboxError(
            "cannot make the device nodes read-only, which is needed for root; run as another user"
        )


def remount_in_helper(pid: int, changes: Sequence[Change]) -> bool:
    """Apply `changes` from a new process, since setns() into a user namespace needs a single thread.

    Returns whether they all succeeded.
    """
    from sandbox.backends.spawn import module_command, reap, spawn

    if threading.active_count() > 1:
        with open(os.devnull, "rb+") as null:
            args = [word for change in changes for word in change]
            return reap(spawn([*module_command(__name__), str(pid), *args], [null.fileno()] * 3)) == 0
    if not (helper := os.fork()):  # The path is unprotected meanwhile, and a fork is ten times quicker.
        try:
            _apply(pid, changes)
            os._exit(0)
        finally:
            os._exit(1)
    return reap(helper) == 0


def _apply(pid: int, changes: Sequence[Change], *, join_userns: bool = True) -> None:
    proc = os.open("/proc", os.O_PATH)
    namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    try:
        if join_userns:
            os.setns(fcntl.ioctl(namespace, _NS_GET_USERNS))
        os.setns(namespace)
        os.fchdir(proc)  # The sandbox's own /proc has no entry for this process.
        for access, path in changes:
            if access != "device":
                _mount_over(access, path)
            if access != "write":
                locked_flags = os.statvfs(path).f_flag & (_NOSUID | _NODEV | _NOEXEC)
                _mount("none", path, _REMOUNT | _BIND | _RDONLY | locked_flags)
    finally:
        os.close(namespace)
        os.close(proc)


def _mount_over(access: str, path: str) -> None:
    """Mount over `path` through a descriptor, so that a symlink swapped in (TOCTOU) cannot redirect the mount."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    target, mode = f"self/fd/{descriptor}", os.fstat(descriptor).st_mode
    if stat.S_ISLNK(mode) or os.readlink(target) != path:
        raise OSError(f"{path} is now a symlink")
    if access in ("read", "write"):
        _mount(target, target, _BIND | _REC)
    elif stat.S_ISDIR(mode):
        _mount("tmpfs", target, _NOSUID | _NODEV, b"tmpfs", b"mode=0")
    else:
        _mount(f"/.sandbox/{access}", target, _BIND)
    os.close(descriptor)


def _mount(
    source: str, target: str, flags: int, kind: bytes | None = None, options: bytes | None = None
) -> None:
    if _libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


if __name__ == "__main__":
    _apply(int(sys.argv[1]), list(zip(sys.argv[2::2], sys.argv[3::2], strict=True)))
