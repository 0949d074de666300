"""What this machine knows of a run apart from its record: that it is going on, or that it was sealed.

A record cut between two lines looks just like one whose run was killed. The mark tells them apart.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from sandbox.util import paths


def folder() -> Path:
    return paths.state() / "marks"


class RunMarker:
    """Locked for as long as the launcher lives. The kernel lets go, however the launcher dies."""

    def __init__(self, run: str) -> None:
        self.path = paths.make_private(folder()) / f"{run}.open"
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def release(self, *, sealed: bool) -> None:
        if sealed:
            with suppress(OSError):
                self.path.rename(self.path.with_suffix(".sealed"))
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # A fork of ours may still have the descriptor.
        os.close(self._descriptor)


def wait_for(mark: Path) -> None:
    """Return once the run is over."""
    with suppress(FileNotFoundError), open(mark, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def is_live(run: str) -> bool:
    try:
        with open(folder() / f"{run}.open", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def was_opened(run: str) -> bool:
    """The run began here, and was never sealed."""
    return os.path.lexists(folder() / f"{run}.open")


def was_sealed(run: str) -> bool:
    return os.path.lexists(folder() / f"{run}.sealed")
