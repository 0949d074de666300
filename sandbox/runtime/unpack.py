"""Unpacks a tar stream from a sandbox on the host. The stream is hostile, and a sandbox may write the target too."""

import errno
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from sandbox.filesystem import quarantine
from sandbox.filesystem.protected import protected_paths, take_inventory
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.sensitive import AUTORUN_NAMES
from sandbox.policy import taint_store
from sandbox.policy.taint import Taint
from sandbox.review.safe_fs import fold, open_regular
from sandbox.runtime import post_run_scan
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.files import open_folder
from sandbox.util.pathnames import trace, within, within_any
from sandbox.util.text import listing

_BLOCK_BYTES = 1 << 18
_MAX_HEADER_BYTES = 1 << 20  # tarfile reads a long name or an extended header into memory.
_OBEYED_NAMES = {fold(name) for name in (".git", *AUTORUN_NAMES)}


class Unpacker:
    """The archive has one file, or the folder `.` and its content. `target` is the real path that this is to have."""

    def __init__(
        self, target: str, run: str, stand_ins: Mapping[str, bytes | None] = {}, guarded: Iterable[str] = ()
    ) -> None:
        """`stand_ins` has the content to use for some members, or None to leave one out. No member may replace what
        is `guarded`, unless the user has named that very file.
        """
        self._stand_ins, self._guarded = stand_ins, list(guarded)
        self.warnings: list[str] = []
        self._target, self._run = target, run
        self._own = paths.real_own_folders()
        self._new_folders: list[str] = []  # The topmost of those that were made.
        self._left_out: dict[str, list[str]] = {}
        self._periods: dict[str, int] = {}

    def run(self, stream: IO[bytes]) -> bool:
        """Returns whether the archive could be read."""
        reader = _BoundedReader(stream)
        try:
            with tarfile.open(fileobj=reader, mode="r|", bufsize=_BLOCK_BYTES) as archive:  # type: ignore[call-overload]
                if first := archive.next():
                    self._unpack(archive, first, reader)
            while stream.read(_BLOCK_BYTES):
                pass
        except (tarfile.TarError, ValueError, RecursionError, OverflowError) as error:
            if isinstance(error, PolicyError):
                raise
            return False
        finally:
            self._finish()
        return bool(first)

    def _unpack(self, archive: tarfile.TarFile, first: tarfile.TarInfo, reader: "_BoundedReader") -> None:
        if first.isdir() and paths.holds_home(self._target):
            raise PolicyError(
                f"a sandbox must not choose the names of files in {self._target}; name a new folder"
            )
        if first.isdir() and os.path.isdir(self._target):
            self._guarded += _protected_in(self._target)
        member: tarfile.TarInfo | None = first
        while member:
            path = self._target if member is first else self._path_of(member.name)
            reader.left = max(0, member.size) + _MAX_HEADER_BYTES
            if member is not first and self._stand_ins.get(member.name) is not None:
                member.type, member.mode = tarfile.REGTYPE, 0o644
            if reason := self._objection(path, member):
                self._left_out.setdefault(reason, []).append(path)
            else:
                self._put(path, member, archive)
            archive.members.clear()  # type: ignore[attr-defined]
            member = archive.next() if first.isdir() else None

    def _path_of(self, name: str) -> str:
        """Blocks path traversal."""
        parts = name.removeprefix("./").split("/")
        if not set(parts).isdisjoint(("", ".", "..")):
            raise ValueError
        return os.path.join(self._target, *parts)

    def _objection(self, path: str, member: tarfile.TarInfo) -> str | None:
        if path != self._target and self._stand_ins.get(member.name, b"") is None:
            return "what is hidden in the sandbox"
        if member.issparse() or not (member.isreg() or member.isdir() or member.issym() or member.islnk()):
            return "special files"
        if member.issym() and not self._stays_inside(path, member.linkname):
            return "symlinks that lead out of the copy"
        # In a new folder the quarantine scan deals with these. Among the user's files it could not tell whose they are.
        new = next((folder for folder in self._new_folders if within(path, folder)), path)
        names = map(fold, new[len(self._target) :].split("/"))
        is_guarded = path != self._target and within_any(new, self._guarded)
        if is_guarded or within_any(path, self._own) or not _OBEYED_NAMES.isdisjoint(names):
            return "what is protected in a folder of yours"
        return None

    def _stays_inside(self, path: str, link_target: str) -> bool:
        """After another symlink, `..` could lead anywhere. So it may only come first."""
        parts = link_target.split("/")
        ups = next((index for index, part in enumerate(parts) if part != ".."), len(parts))
        return bool(parts[0]) and ".." not in parts[ups:] and ups < path[len(self._target) :].count("/")

    def _put(self, path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        is_in_new = within_any(path, self._new_folders)
        with _parent_of(path) as (folder, name):
            try:
                mode = os.lstat(name, dir_fd=folder).st_mode
            except FileNotFoundError:
                mode = 0
            if member.isdir() and stat.S_ISDIR(mode):
                return
            if mode and (member.isdir() or not (stat.S_ISREG(mode) or stat.S_ISLNK(mode))):
                raise OSError(errno.EEXIST, "something of another kind is there", path)
            if not is_in_new:  # What a sandbox wrote must not count as the user's own.
                self._periods |= taint_store.begin_periods([path])
            if member.isdir():
                os.mkdir(name, member.mode & 0o777 | 0o700, dir_fd=folder)
                self._new_folders += [] if is_in_new else [path]
                return
            temporary = f".sandbox-{os.urandom(8).hex()}"
            try:
                if member.issym():
                    os.symlink(member.linkname, temporary, dir_fd=folder)
                else:
                    self._write(temporary, folder, member, archive)
                os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary, dir_fd=folder)
                raise

    def _write(self, name: str, folder: int, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        """A hard link becomes a copy."""
        with ExitStack() as stack:
            source: Any
            if (content := self._stand_ins.get(member.name)) is not None:
                source = io.BytesIO(content)
            elif member.islnk():
                original_folder, original = stack.enter_context(_parent_of(self._path_of(member.linkname)))
                source = stack.enter_context(open_regular(original, original_folder))
            else:
                source = archive.extractfile(member)
            descriptor = os.open(
                name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777, dir_fd=folder
            )
            with open(descriptor, "wb") as file:
                shutil.copyfileobj(source, file, _BLOCK_BYTES)
                file.flush()
                os.utime(descriptor, (member.mtime, member.mtime))

    def _finish(self) -> None:
        above = os.path.dirname(self._target)
        self.warnings += (f"left out {why}: {listing(found, above)}" for why, found in self._left_out.items())
        if self._new_folders:
            baseline = quarantine.Baseline.empty(self._new_folders)
            self.warnings += post_run_scan.messages(
                quarantine.quarantine_new_metadata(baseline, self._run), above
            )
        taint_store.end_periods(self._periods)


def _protected_in(folder: str) -> list[str]:
    """What a run could not write there, such as a `core.hooksPath` folder, and the dotenv files."""
    inventory = take_inventory([folder], [Scanner(folder).scan()])
    protected = protected_paths(inventory, Taint([folder]), os.environ)
    found = (*protected, *inventory.git_dirs, *inventory.dotenvs)
    return [step for path in found for step in trace(path).steps]


@contextmanager
def _parent_of(path: str) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder, reached through no symlink, and the last name."""
    try:
        folder = open_folder(os.path.dirname(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.dirname(path)) from None
    try:
        yield folder, os.path.basename(path)
    finally:
        os.close(folder)


class _BoundedReader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.left = stream, _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        self.left -= len(data := self._stream.read(size))
        if self.left < 0:
            raise tarfile.ReadError
        return data
