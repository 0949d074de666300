"""Marker files that say, apart from the audit log, whether a run is in progress or its log was signed.

A log that was truncated between two lines looks just like one whose launcher was killed. The marker tells
them apart: it is named RUN.open until the log is signed, and RUN.sealed afterwards.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.util import paths
from sandbox.util.state_files import is_locked


class Temporary(NamedTuple):
    """How to treat the runs in a state folder that is about to be removed."""

    forwarded: bool
    # The ids of the collectors that get each log's seal from the machine that keeps the log, and signs it again.
    resealed_for: frozenset[str] = frozenset()


# In memory, since a file or a variable would let anyone turn off the forwarding that the system policy requires.
_temporary: dict[Path, Temporary] = {}


@contextmanager
def temporary_state(treatment: Temporary) -> Iterator[None]:
    _temporary[state := paths.state()] = treatment
    try:
        yield
    finally:
        del _temporary[state]


def temporary() -> Temporary | None:
    return _temporary.get(paths.state())


def folder() -> Path:
    return paths.state() / "marks"


class RunMarker:
    """A file that is locked while the run lasts. The kernel drops the lock however the launcher dies."""

    def __init__(self, run: str) -> None:
        self.path = paths.make_private(folder()) / f"{run}.open"
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def release(self, *, signed: bool) -> None:
        if signed:
            with suppress(OSError):
                self.path.rename(self.path.with_suffix(".sealed"))
        # Closing alone would not unlock it while a forked child still has the descriptor.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


def wait_until_ended(marker: Path) -> None:
    """Block until the launcher has released the marker, or has died."""
    with suppress(FileNotFoundError), open(marker, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def is_live(run: str) -> bool:
    return is_locked(folder() / f"{run}.open")


def was_opened(run: str) -> bool:
    """Whether the run started on this machine and its log has not been signed."""
    return os.path.lexists(folder() / f"{run}.open")


def was_signed(run: str) -> bool:
    return os.path.lexists(folder() / f"{run}.sealed")
