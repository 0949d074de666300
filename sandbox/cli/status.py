"""`--status-file`: a run's outcome for scripts."""

import json
import os
from contextlib import suppress

from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError
from sandbox.util.files import open_folder

VERSION = 1


class StatusFile:
    """The file may be in a sandbox-writable folder, so this guards against symlink attacks.

    The folder is opened before the run, never through a planted symlink, and the file is always created anew in it.
    """

    def __init__(self, path: str) -> None:
        self._path, self._name = path, os.path.basename(path)
        self._is_stream = path.startswith(("/dev/std", "/dev/fd/", "/dev/null", "/proc/self/fd/"))
        try:
            if self._is_stream:
                self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            else:
                self._descriptor = open_folder(Taint().resolve(os.path.dirname(path)))
                os.close(self._create())
        except OSError as error:
            raise self._failure(error) from None

    def write(self, **fields: object) -> None:
        try:
            with open(os.dup(self._descriptor) if self._is_stream else self._create(), "w") as file:
                file.write(json.dumps({"v": VERSION, **fields}) + "\n")
        except OSError as error:
            raise self._failure(error) from None
        finally:
            os.close(self._descriptor)

    def failed(self, error: str) -> None:
        """Write the outcome of a run that ended in an error of ours."""
        self.write(
            run=None, backend=None, exit_code=None, signal=None, timed_out=False, error=error, blocked=[]
        )

    def _create(self) -> int:
        with suppress(FileNotFoundError):
            os.unlink(self._name, dir_fd=self._descriptor)
        return os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self._descriptor)

    def _failure(self, error: OSError) -> SandboxError:
        return SandboxError(f"cannot write the status file {self._path}: {error.strerror}")
