"""Changes the mounts of a sandbox that has started, from a thread or a process that joins its mount namespace.

A change is a kind, a path and perhaps arguments:

    read, write, hide, blank   mount over the path, with that access
    freeze                     make the mount at the path read-only
    resize BYTES               set the size of the tmpfs at the path
    link SYMLINK               show a symlink in place of a file
    view FOLDER...             make a second view of these folders; the path is a spare folder
    read VIEW                  as above, and much quicker among thousands, with the file as the view has it
    pins FOLDER...             keep these folders from being renamed, and cover the view
    layer OPTIONS CHILD...     put an overlay on the path, and the mounts that it covers back on top
    borrow (PID, AT) CHILD...  likewise, with a read-only copy of the mounts that another sandbox has
    detach                     unmount
    root NEW, relocate PATH    see `switch_root.py`
"""

import ctypes
import fcntl
import gc
import locale
import marshal
import os
import sys
from collections.abc import Callable
from typing import Any

from sandbox.backends.bubblewrap import switch_root
from sandbox.backends.bubblewrap.mount_calls import (
    BIND,
    NODEV,
    NOSUID,
    RDONLY,
    REC,
    REMOUNT,
    Opened,
    check,
    detach,
    mask,
    mount,
    set_read_only,
    syscall,
)

_NS_GET_USERNS = 0xB701
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # The same on every architecture.
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_TREE_CLONE, _FROM_FD, _TO_SYMLINK = 1, 0x4, 0x10

Change = tuple[Any, ...]
# Why each layer failed, by its path. Any other failure ends the work, and has the empty key.
Failures = dict[str, str]


def enter(pid: int, *, join_userns: bool) -> None:
    proc, root = os.open("/proc", os.O_PATH), os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        with open(f"/proc/{pid}/ns/mnt", "rb", buffering=0) as namespace:
            if join_userns:
                os.setns(fcntl.ioctl(namespace, _NS_GET_USERNS))
            os.setns(namespace)
        os.fchdir(root)
        os.chroot(".")  # With gVisor, it is not the namespace's own.
        os.fchdir(proc)  # The sandbox's own /proc has no entry for this process.
    finally:
        os.close(proc)
        os.close(root)


def apply(changes: list[Change]) -> Failures:
    failures = {}
    for kind, path, *arguments in changes:
        try:
            _CHANGES[kind](path, *arguments)
        except OSError as error:
            failures[path if kind == "layer" else ""] = f"{path}: " * (kind != "root") + str(error.strerror)
            if kind != "layer":
                break
    return failures


def _bind(path: str, view: str = "") -> None:
    """The kernel goes through each child of the source's mount. In a view, the earlier binds are not among them."""
    with Opened(view + path) as source, Opened(path) as target:
        mount(source, target, BIND | REC)


def _resize(path: str, size: str) -> None:
    with Opened(path) as target:  # An empty file takes the kernel's memory too.
        mount("none", target, REMOUNT | NOSUID | NODEV, "", f"size={size},nr_inodes={int(size) >> 12}")


def _protect(path: str, view: str = "") -> None:
    _bind(path, view)
    set_read_only(path)


def _link(path: str, symlink: str) -> None:
    with Opened(symlink, is_link=True) as source, Opened(path) as target:
        mount(source, target, BIND)


def _view(spare: str, *folders: str) -> None:
    mount("tmpfs", spare, 0, "tmpfs")
    for folder in folders:
        os.makedirs(f"{spare}/view{folder}", exist_ok=True)
        with Opened(folder) as source:
            mount(source, f"{spare}/view{folder}", BIND | REC)


def _pin(spare: str, *folders: str) -> None:
    """The kernel renames no folder that is a mount point anywhere in the namespace.

    So these mounts are made in the second view of the files, which is then covered. In the view that the sandbox
    uses, the folders stay part of one mount, and files can be renamed and linked between them.
    """
    os.mkdir(empty := f"{spare}/empty")
    for folder in reversed(folders):  # Parents come first, and each mount covers what is below it.
        with Opened(f"{spare}/view{folder}") as target:
            mount(empty, target, BIND)
    mount("tmpfs", spare, RDONLY, "tmpfs")


def _layer(path: str, options: str, *children: str) -> None:
    with Opened(path) as host:
        mount("overlay", host, NOSUID | NODEV, "overlay", options.format(host=host))
        _uncover(path, host, children)


def _borrow(path: str, tree: str, *children: str) -> None:
    if int(tree) < 0:
        raise OSError(0, "the changes that are held for it cannot be shown here; that needs Linux 5.12")
    with Opened(path) as host:
        check(syscall(_MOVE_MOUNT, int(tree), b"", _AT_FDCWD, host.encode(), _FROM_FD | _TO_SYMLINK))
        _uncover(path, host, children)


def _uncover(path: str, covered: str, children: tuple[str, ...]) -> None:
    """`covered` is a descriptor's name, which still leads to what a new mount on `path` covers."""
    try:
        for child in children:
            with Opened(child) as target:
                mount(covered + child[len(path) :], target, BIND | REC)
    except OSError:
        detach(path)
        raise


def _clone_tree(pid: int, path: str) -> int:
    """A descriptor of a detached copy of a sandbox's mounts, or -1. It forks, since a process can join only one."""
    import socket

    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            enter(pid, join_userns=True)
            with Opened(path) as source:
                tree = syscall(_OPEN_TREE, _AT_FDCWD, source.encode(), _TREE_CLONE | _AT_RECURSIVE)
            # struct mount_attr. Otherwise the second sandbox could write to the first one's changes.
            attributes = (ctypes.c_uint64 * 4)(RDONLY)
            check(syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, 32))
            socket.send_fds(theirs, [b"."], [tree])
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        descriptors = socket.recv_fds(ours, 1, 1)[1]
    os.waitpid(child, 0)
    return descriptors[0] if descriptors else -1


_CHANGES: dict[str, Callable[..., None]] = {
    "read": _protect,
    "write": _bind,
    "hide": lambda path: mask(path, "hide"),
    "blank": lambda path: mask(path, "blank"),
    "freeze": set_read_only,
    "resize": _resize,
    "link": _link,
    "view": _view,
    "pins": _pin,
    "layer": _layer,
    "borrow": _borrow,
    "detach": detach,
    "root": switch_root.switch,
    "relocate": switch_root.relocate,
}


def serve(descriptor: int) -> None:
    """Read a pid and its changes from a socket, and answer with the failures."""
    with open(descriptor, "rb", closefd=False) as requests, open(descriptor, "wb") as answers:
        pid, changes = marshal.loads(requests.read())
        for number, (kind, path, *arguments) in enumerate(changes):
            if kind == "borrow":
                changes[number] = kind, path, str(_clone_tree(*arguments[0])), *arguments[1:]
        # This process has the user's rights, and its root may become an image. So it must load no more code.
        gc.disable()
        sys.meta_path.clear()
        locale.setlocale(locale.LC_ALL, "C")
        enter(pid, join_userns=True)
        answers.write(marshal.dumps(apply(changes)))
