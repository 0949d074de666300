"""Changes the mounts of a sandbox that has started, from a thread or a process that joins its mount namespace.

This file also runs alone and without `site`, so it imports only modules that load quickly.

A change is a kind, a path and perhaps arguments:

    read, write, hide, blank   mount over the path, with that access
    freeze                     make the mount at the path read-only
    resize BYTES               set the size of the tmpfs at the path
    link SYMLINK               show a symlink in place of a file
    view FOLDER...             make a second view of these folders; the path is a spare folder
    read VIEW                  as above, and much quicker among thousands, with the file as the view has it
    pins FOLDER...             keep these folders from being renamed, and cover the view
    layer OPTIONS CHILD...     put an overlay on the path, and the mounts that it covers back on top
    borrow PID CHILD...        likewise, with a read-only copy of the mounts that another sandbox has there
    detach                     unmount
"""

import ctypes
import fcntl
import marshal
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_NS_GET_USERNS = 0xB701
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT, _BIND, _REC = 1, 2, 4, 8, 32, 4096, 16384
_DETACH = 2
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # The same on every architecture.
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_TREE_CLONE, _FROM_FD, _TO_SYMLINK = 1, 0x4, 0x10
_libc = ctypes.CDLL(None, use_errno=True)

Change = tuple[str, ...]
# Why each layer failed, by its path. Any other failure ends the work, and has the empty key.
Failures = dict[str, str]


def enter(pid: int, *, join_userns: bool) -> None:
    proc = os.open("/proc", os.O_PATH)
    try:
        with open(f"/proc/{pid}/ns/mnt", "rb", buffering=0) as namespace:
            if join_userns:
                os.setns(fcntl.ioctl(namespace, _NS_GET_USERNS))
            os.setns(namespace)
        os.fchdir(proc)  # The sandbox's own /proc has no entry for this process.
    finally:
        os.close(proc)


def apply(changes: list[Change]) -> Failures:
    failures = {}
    for kind, path, *arguments in changes:
        try:
            _CHANGES[kind](path, *arguments)
        except OSError as error:
            failures[path if kind == "layer" else ""] = f"{path}: {error.strerror}"
            if kind != "layer":
                break
    return failures


class _Opened:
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


def _bind(path: str, view: str = "") -> None:
    """The kernel goes through each child of the source's mount. In a view, the earlier binds are not among them."""
    with _Opened(view + path) as source, _Opened(path) as target:
        _mount(source, target, _BIND | _REC)


def _freeze(path: str) -> None:
    with _Opened(path) as target:
        locked_flags = os.statvfs(target).f_flag & (_NOSUID | _NODEV | _NOEXEC)
        _mount("none", target, _REMOUNT | _BIND | _RDONLY | locked_flags)


def _resize(path: str, size: str) -> None:
    with _Opened(path) as target:  # An empty file takes the kernel's memory too.
        _mount("none", target, _REMOUNT | _NOSUID | _NODEV, "", f"size={size},nr_inodes={int(size) >> 12}")


def _protect(path: str, view: str = "") -> None:
    _bind(path, view)
    _freeze(path)


def _mask(path: str, access: str) -> None:
    with _Opened(path) as target:
        if os.path.isdir(target):
            _mount("tmpfs", target, _RDONLY | _NOSUID | _NODEV, "tmpfs", "mode=0")
        else:
            _mount(f"/.sandbox/{access}", target, _BIND)  # Read-only, like the root that it lies in.


def _link(path: str, symlink: str) -> None:
    with _Opened(symlink, is_link=True) as source, _Opened(path) as target:
        _mount(source, target, _BIND)


def _view(spare: str, *folders: str) -> None:
    _mount("tmpfs", spare, 0, "tmpfs")
    for folder in folders:
        os.makedirs(f"{spare}/view{folder}", exist_ok=True)
        with _Opened(folder) as source:
            _mount(source, f"{spare}/view{folder}", _BIND | _REC)


def _pin(spare: str, *folders: str) -> None:
    """The kernel renames no folder that is a mount point anywhere in the namespace.

    So these mounts are made in the second view of the files, which is then covered. In the view that the sandbox
    uses, the folders stay part of one mount, and files can be renamed and linked between them.
    """
    os.mkdir(empty := f"{spare}/empty")
    for folder in reversed(folders):  # Parents come first, and each mount covers what is below it.
        with _Opened(f"{spare}/view{folder}") as target:
            _mount(empty, target, _BIND)
    _mount("tmpfs", spare, _RDONLY, "tmpfs")


def _layer(path: str, options: str, *children: str) -> None:
    with _Opened(path) as host:
        _mount("overlay", host, _NOSUID | _NODEV, "overlay", options.format(host=host))
        _uncover(path, host, children)


def _borrow(path: str, tree: str, *children: str) -> None:
    if int(tree) < 0:
        raise OSError(0, "the changes that are held for it cannot be shown here; that needs Linux 5.12")
    with _Opened(path) as host:
        _check(_syscall(_MOVE_MOUNT, int(tree), b"", _AT_FDCWD, host.encode(), _FROM_FD | _TO_SYMLINK))
        _uncover(path, host, children)


def _uncover(path: str, covered: str, children: tuple[str, ...]) -> None:
    """`covered` is a descriptor's name, which still leads to what a new mount on `path` covers."""
    try:
        for child in children:
            with _Opened(child) as target:
                _mount(covered + child[len(path) :], target, _BIND | _REC)
    except OSError:
        _detach(path)
        raise


def _clone_tree(pid: int, path: str) -> int:
    """A descriptor of a detached copy of a sandbox's mounts, or -1. It forks, since a process can join only one."""
    import socket

    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            enter(pid, join_userns=True)
            with _Opened(path) as source:
                tree = _syscall(_OPEN_TREE, _AT_FDCWD, source.encode(), _TREE_CLONE | _AT_RECURSIVE)
            # struct mount_attr. Otherwise the second sandbox could write to the first one's changes.
            attributes = (ctypes.c_uint64 * 4)(_RDONLY)
            _check(_syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, 32))
            socket.send_fds(theirs, [b"."], [tree])
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        descriptors = socket.recv_fds(ours, 1, 1)[1]
    os.waitpid(child, 0)
    return descriptors[0] if descriptors else -1


def _syscall(*arguments: object) -> int:
    return int(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _detach(path: str) -> None:
    _check(_libc.umount2(os.fsencode(path), _DETACH))


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_CHANGES: "dict[str, Callable[..., None]]" = {
    "read": _protect,
    "write": _bind,
    "hide": lambda path: _mask(path, "hide"),
    "blank": lambda path: _mask(path, "blank"),
    "freeze": _freeze,
    "resize": _resize,
    "link": _link,
    "view": _view,
    "pins": _pin,
    "layer": _layer,
    "borrow": _borrow,
    "detach": _detach,
}


def serve(descriptor: int) -> None:
    """Read a pid and its changes from a socket, and answer with the failures."""
    with open(descriptor, "rb", closefd=False) as requests, open(descriptor, "wb") as answers:
        pid, changes = marshal.loads(requests.read())
        for number, (kind, path, *arguments) in enumerate(changes):
            if kind == "borrow":
                changes[number] = kind, path, str(_clone_tree(int(arguments[0]), path)), *arguments[1:]
        enter(pid, join_userns=True)
        answers.write(marshal.dumps(apply(changes)))


if __name__ == "__main__":
    serve(int(sys.argv[1]))
