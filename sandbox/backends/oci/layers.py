"""Applies an image's untrusted layers, one over the other, to the working folder.

Nothing else writes there meanwhile. Each name is first resolved as if that folder were the root, so the kernel is
only ever given paths that have no symlink before their last part. There is no chroot, since the process could then
load a module or a library from the image.
"""

import os
import posixpath
import stat
from collections.abc import Iterable
from contextlib import suppress
from tarfile import TarInfo

from sandbox.backends.idmap import COUNT
from sandbox.backends.oci.streams import ImageBudget, TarStream
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import link_target, trace

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MAX_PATH_BYTES = 3072
_MAX_LINKS = 32  # Below the number at which `trace` stops following them.
_PATH_PER_ENTRY = 256  # Paths are kept in memory, so a long one counts as several entries.
_NOBODY = 65534


def resolve(path: str) -> str:
    """The real path in the image, with a leading slash. It is empty for the root."""
    found = trace(path, lambda step: link_target(f".{step}"))
    if len(found.links) > _MAX_LINKS:
        raise SandboxError("too many levels of symlinks")
    return _checked(found.real.rstrip("/"))


class LayeredTree:
    def __init__(self, budget: ImageBudget, has_owners: bool) -> None:
        self.folder_times: dict[str, float] = {}  # To be set at the end, since each new entry changes them.
        self._budget, self._has_owners = budget, has_owners
        self._folders: dict[str, str] = {}  # The real paths of folders that this layer has named.
        self._fresh: set[str] = set()  # What this layer has made, which its own whiteouts do not remove.
        self._left_out: set[str] = set()

    def apply(self, stream: TarStream, entries: Iterable[TarInfo]) -> None:
        self._folders.clear()
        self._fresh.clear()
        for entry in entries:
            try:
                self._add(entry, stream)
            except (OSError, ValueError, OverflowError, SandboxError) as error:
                reason = getattr(error, "strerror", None) or error
                raise SandboxError(f"at {entry.name!r:.200}: {reason}") from None

    def _add(self, entry: TarInfo, stream: TarStream) -> None:
        parent, name = _split(entry.name)
        if not name or "/.wh..wh." in parent:  # The root keeps our mode. The other is AUFS's own data.
            return
        if name.startswith(_WHITEOUT):
            self._white_out(parent, name)
            return
        path = _checked(f"{self._folder(parent)}/{name}")
        here = f".{path}"
        self._budget.count_entries(len(path) // _PATH_PER_ENTRY)
        self._fresh.add(path)
        if entry.islnk():
            self._link(entry, path)
            return
        if not (entry.isdir() and _is_folder(here)):
            self._remove(here)
        if entry.isdir():
            with suppress(FileExistsError):
                os.mkdir(here, 0o700)
            self.folder_times[here] = _time(entry)
        elif entry.issym():
            os.symlink(entry.linkname, here)
        elif entry.isreg():
            descriptor = os.open(here, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                stream.extract(entry, descriptor)
            finally:
                os.close(descriptor)
        else:  # A device could be overlayfs's whiteout, and a FIFO a channel between sandboxes.
            self._left_out.add(path)
            return
        self._set_attributes(entry, here)

    def _set_attributes(self, entry: TarInfo, here: str) -> None:
        """Never extended attributes, which hold file capabilities and overlayfs's redirects."""
        if self._has_owners:
            os.lchown(here, *(each if 0 <= each < COUNT else _NOBODY for each in (entry.uid, entry.gid)))
        if not entry.issym():
            # A setuid file would give its owner's rights to whoever reached it on the host.
            os.chmod(here, entry.mode & (0o3777 if entry.isdir() else 0o777))
        os.utime(here, (_time(entry),) * 2, follow_symlinks=False)

    def _link(self, entry: TarInfo, path: str) -> None:
        parent, name = _split(entry.linkname)
        if (source := f"{resolve(parent)}/{name}") == path:
            return
        self._remove(f".{path}")
        # The removal may have changed what the name leads to, but it cannot have put a symlink on the way.
        if source in self._left_out and not os.path.lexists(f".{source}"):
            self._left_out.add(path)
        else:
            os.link(f".{source}", f".{path}", follow_symlinks=False)

    def _folder(self, name: str) -> str:
        """The real path of a folder, which is made if the layers have no entry for it."""
        if (real := self._folders.get(name)) is None:
            real, above = resolve(name), ""
            for part in real.split("/")[1:]:
                above += f"/{part}"
                self._fresh.add(above)
                if not _is_folder(f".{above}"):
                    self._budget.count_entries(1 + len(above) // _PATH_PER_ENTRY)
                    os.mkdir(f".{above}", 0o755)
            self._budget.count_entries(len(name + real) // _PATH_PER_ENTRY)
            self._folders[name] = real
        return real

    def _white_out(self, parent: str, name: str) -> None:
        if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
            raise SandboxError("this whiteout names no file")
        folder = resolve(parent)
        if not _is_folder(f".{folder}"):
            return
        self._folder(parent)
        pending = _children(folder) if name == _OPAQUE else [f"{folder}/{hidden}"]
        while pending:
            if (path := pending.pop()) not in self._fresh:
                self._remove(f".{path}")
            elif _is_folder(f".{path}"):
                pending += _children(path)

    def _remove(self, here: str) -> None:
        try:
            mode = os.lstat(here).st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISREG(mode):
            self._folders.clear()  # A symlink may take its place, and lead out of the root.
        (remove_tree if stat.S_ISDIR(mode) else os.unlink)(here)


def _split(name: str) -> tuple[str, str]:
    """An entry's folder and its last part."""
    path = posixpath.normpath(_checked(name).lstrip("/"))
    if path.partition("/")[0] == "..":
        raise SandboxError("it leads out of the image")
    parent, _, last = f"/{path}".rpartition("/")
    return parent, "" if last == "." else last


def _checked(path: str) -> str:
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise SandboxError(f"the path is longer than the limit of {_MAX_PATH_BYTES:,} bytes")
    return path


def _is_folder(here: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(here).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _children(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in os.listdir(f".{folder}")]


def _time(entry: TarInfo) -> float:
    return entry.mtime if 0 <= entry.mtime < 2**33 else 0
