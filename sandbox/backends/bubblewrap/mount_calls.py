"""The system calls by which the remount helper changes mounts. Its working folder is the host's /proc."""

import ctypes
import os
import stat

RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND, MOVE, REC = 1, 2, 4, 8, 32, 4096, 8192, 16384
_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


class Opened:
    """Names a path by a descriptor, so that a symlink swapped in (TOCTOU) cannot redirect a mount."""

    def __init__(self, path: str, *, is_link: bool = False) -> None:
        self._path, self._is_link = path, is_link

    def __enter__(self) -> str:
        self._descriptor = os.open(self._path, os.O_PATH | os.O_NOFOLLOW)
        name, is_link = f"self/fd/{self._descriptor}", stat.S_ISLNK(os.fstat(self._descriptor).st_mode)
        if is_link != self._is_link or os.readlink(name) != self._path:
            os.close(self._descriptor)
            raise OSError(0, "it was replaced by a symlink", self._path)
        return name

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def set_read_only(path: str, flag: int = RDONLY) -> None:
    """With a `flag` of 0, make it writable again."""
    with Opened(path) as target:
        locked_flags = os.statvfs(target).f_flag & (NOSUID | NODEV | NOEXEC)
        mount("none", target, REMOUNT | BIND | flag | locked_flags)


def mask(path: str, access: str) -> None:
    with Opened(path) as target:
        if os.path.isdir(target):
            mount("tmpfs", target, RDONLY | NOSUID | NODEV, "tmpfs", "mode=0")
        else:
            mount(f"/.sandbox/{access}", target, BIND)  # Read-only, like the root that it lies in.


def syscall(*arguments: object) -> int:
    return int(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def detach(path: str) -> None:
    check(_libc.umount2(os.fsencode(path), _DETACH))


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    check(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)))


def pivot_root(new: str) -> None:
    """For every process whose root is the old one, which is then unmounted."""
    here = os.open(".", os.O_PATH)
    os.chdir(new)
    check(_libc.pivot_root(b".", b"."))
    detach(".")
    os.fchdir(here)
    os.close(here)


def check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
