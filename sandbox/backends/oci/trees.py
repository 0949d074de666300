"""Makes an image's tree of files. `IdMap.run` calls these functions, each in a process of its own."""

import ctypes
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from sandbox.backends.idmap import COUNT
from sandbox.backends.oci import accounts, layers
from sandbox.backends.oci.streams import ImageBudget, TarStream, copy_bytes
from sandbox.util import progress
from sandbox.util.errors import SandboxError
from sandbox.util.files import size_on_disk


def unpack(
    root: str, blobs: list[tuple[str, str]], limit: int, has_owners: bool, terminal: str | None
) -> dict[str, Any]:
    """`blobs` has each layer's file and digest; the files are removed. Returns the tree's size and its accounts."""
    budget = ImageBudget(limit)
    with _making(root, "unpacking the image", terminal) as counter:
        tree = layers.LayeredTree(budget, has_owners)
        for number, (path, digest) in enumerate(blobs, 1):
            with open(path, "rb") as file:
                stream = TarStream(file, budget, hashed=True)
                tree.apply(stream, counter.counting(stream) if file.peek(1) else ())
                # Otherwise any archive could fill the cache's entry for another image.
                if stream.digest() != digest:
                    raise SandboxError(f"layer {number} does not match its digest, {digest}")
            if all(path != later for later, _ in blobs[number:]):
                os.unlink(path)
        size = 0
        for path, status in _walk("."):
            is_folder = stat.S_ISDIR(status.st_mode)
            size += size_on_disk(status) // (1 if is_folder else status.st_nlink)
            if is_folder and path in tree.folder_times:
                os.utime(path, (tree.folder_times[path],) * 2)
        found = accounts.Accounts.parse(_read("/etc/passwd"), _read("/etc/group"))
    return {"bytes": size, "accounts": asdict(found)}


def copy(source: str, root: str, uid: int, gid: int, terminal: str | None) -> None:
    """Make an account's tree from root's. The caller is COUNT in this process, and all subordinate ids are mapped."""
    owners, groups = ({own: COUNT, COUNT: 0} if own else {} for own in (uid, gid))
    first_names: dict[int, str] = {}
    folders = [(".", os.stat(source))]

    def set_attributes(here: str, status: os.stat_result) -> None:
        os.lchown(here, owners.get(status.st_uid, status.st_uid), groups.get(status.st_gid, status.st_gid))
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(here, stat.S_IMODE(status.st_mode))
        os.utime(here, ns=(status.st_mtime_ns,) * 2, follow_symlinks=False)

    with _making(root, "copying the image for this user", terminal) as counter:
        for path, status in counter.counting(_walk(source)):
            here = f".{path.removeprefix(source)}"
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(here, 0o700)
                folders.append((here, status))
            elif status.st_nlink > 1 and first_names.setdefault(status.st_ino, here) != here:
                os.link(first_names[status.st_ino], here, follow_symlinks=False)
            else:
                _copy_file(path, here, status)
                set_attributes(here, status)
        for here, status in folders:
            set_attributes(here, status)


def _copy_file(path: str, here: str, status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(path), here)
        return
    with open(path, "rb", 0) as old, open(here, "xb", 0) as new:
        copy_bytes(partial(os.read, old.fileno()), new.fileno(), status.st_size)


@contextmanager
def _making(root: str, action: str, terminal: str | None) -> Iterator[progress.FileCounter]:
    """`terminal` is the caller's TERM, or None to show no progress."""
    os.umask(0o022)
    os.mkdir(root)
    os.chdir(root)
    os.chown(".", os.getuid(), os.getgid())  # In case the state folder passes on its group.
    os.chmod(".", 0o755)
    os.environ["TERM"] = terminal or ""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # This process is not in the terminal's foreground group.
    with progress.showing(terminal is not None), progress.FileCounter(action) as counter:
        yield counter
    # Otherwise a power cut could leave empty files in a tree that counts as complete.
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syncfs(os.open(".", os.O_RDONLY)):
        raise SandboxError(os.strerror(ctypes.get_errno()))


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each folder comes before its content. No symlink is followed."""
    pending = [top]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                yield entry.path, entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _read(path: str) -> bytes:
    """The whole lines at the start of a file of the image."""
    with suppress(OSError, SandboxError), open(f".{layers.resolve(path)}", "rb") as file:
        content = file.read(accounts.MAX_BYTES)
        return content.rpartition(b"\n")[0] if file.read(1) else content
    return b""
