"""The file of `--capture`. The proxy encodes each flow, and only the launcher can write the file."""

import fcntl
import hashlib
import json
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sandbox.policy.taint import Taint, file_identity
from sandbox.util import paths, version
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import open_folder

RUN_FIELD = "{run}"
_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL
_HAR_END = b"\n]}}\n"


def is_har(name: str) -> bool:
    return name.lower().endswith(".har")


class CaptureFile:
    """The constructor only works out the path. After each flow the file is whole, so it can be read during the run."""

    def __init__(self, name: str, workspace: Path, run: str) -> None:
        folder, last = os.path.split(workspace / os.path.expanduser(name.replace(RUN_FIELD, run)))
        taint = Taint()
        self.path = os.path.join(taint.resolve(folder), last)
        with suppress(OSError):
            if not (stat.S_ISREG(mode := os.lstat(self.path).st_mode) or stat.S_ISLNK(mode)):
                raise PolicyError(f"cannot capture to {self.path}: it is not a regular file")
        if name == "-" or self.path.startswith(("/dev/std", "/proc/")) or not os.path.isdir(folder):
            raise PolicyError(f"cannot capture to {self.path}: name a file in a folder that exists")
        # A running sandbox has no mount to hide a new file. So it gets only a symlink into our state folder.
        self.is_linked = taint.is_being_written(self.path)
        self.real_path = f"{paths.state()}/captures/{run}-{last}" if self.is_linked else self.path
        self._is_har = is_har(last)
        self._old: BinaryIO | None = None  # The file that this replaces, until the run has begun.
        self._was_capture = self.path in taint.captures_in(self.path)
        self._descriptor = -1
        self._end = self._next = 0  # The offsets after the last whole flow, and for the next piece.
        self._flows = 0

    def open(self) -> None:
        """Replace the file with a new one, so that no planted symlink or hard link leads to what is written."""
        try:
            folder, name = open_folder(os.path.dirname(self.path)), os.path.basename(self.path)
            try:
                self._remove_old(folder, name)
                if self.is_linked:
                    paths.make_private(Path(self.real_path).parent)
                    self._descriptor = os.open(self.real_path, _CREATE, 0o600)
                    os.symlink(self.real_path, name, dir_fd=folder)
                else:
                    self._descriptor = os.open(name, _CREATE, 0o600, dir_fd=folder)
                    Taint().remember({("capture", self.path): file_identity(self.path)})
            finally:
                os.close(folder)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_har:
                log = {"version": "1.2", "creator": {"name": "sandbox", "version": version.VERSION}}
                self._write(json.dumps({"log": log}).encode()[:-2] + b', "entries": [\n')
                self._end = self._next
                self.drop_unfinished()
        except OSError as error:
            raise SandboxError(self._failure(error)) from None

    def begin(self) -> None:
        if self._old:
            self._old.close()
            self._old = None

    def add(self, piece: bytes, is_last: bool) -> None:
        """Append a piece of an encoded flow. Raises SandboxError."""
        try:
            is_later_entry = self._is_har and self._flows and self._next == self._end
            self._write(b",\n" + piece if is_later_entry else piece)
            if is_last:
                self._end, self._flows = self._next, self._flows + 1
                self.drop_unfinished()
        except OSError as error:
            raise SandboxError(self._failure(error)) from None

    def drop_unfinished(self) -> None:
        """Cut the file after its last whole flow."""
        self._next = self._end
        with suppress(OSError):
            os.ftruncate(self._descriptor, self._end)
            os.pwrite(self._descriptor, _HAR_END * self._is_har, self._end)

    def close(self) -> dict[str, object] | None:
        """The fields of the `capture` event, or None if the file is not open."""
        if self._descriptor < 0:
            return None
        if self._old:
            self._put_back(self._old)
            return None
        self.drop_unfinished()
        with open(self._descriptor, "rb") as file:
            self._descriptor = -1
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return {"path": self.real_path, "sha256": digest, "flows": self._flows}

    def _remove_old(self, folder: int, name: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            is_link = stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode)
            if (
                not is_link
                or os.path.dirname(os.readlink(name, dir_fd=folder)) == f"{paths.state()}/captures"
            ):
                old = open(os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder), "rb")  # noqa: SIM115
                try:
                    fcntl.flock(old, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    old.close()
                    raise PolicyError(
                        f"another run is capturing to {self.path}\n"
                        f"for a file for each run, put {RUN_FIELD} in the name"
                    ) from None
                self._old = old
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)

    def _put_back(self, old: BinaryIO) -> None:
        """A run that never began must not lose the file that was there."""
        descriptor, self._descriptor, self._old = self._descriptor, -1, None
        with old, suppress(OSError), open(descriptor, "r+b") as file:
            shutil.copyfileobj(old, file)
            file.truncate()
            os.fchmod(descriptor, stat.S_IMODE(os.fstat(old.fileno()).st_mode))
        if not self._was_capture:
            Taint().remember({("capture", self.path): "none"})

    def _write(self, data: bytes) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, self._next)
            self._next, data = self._next + written, data[written:]

    def _failure(self, error: OSError) -> str:
        return f"cannot write the capture {self.path}: {error.strerror}"
