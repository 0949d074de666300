"""Finds a sandbox's processes without a pid namespace: by a mark in their profile, which none can shed.

A marker variable would not do, as macOS hides the variables of Apple's own programs. The session finds a command
that has not yet entered its profile.
"""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil

from sandbox.util import seatbelt


def has_mark(pid: int, mark: str) -> bool:
    """A process with no profile, or a lax one, may look up any name. So it must also be refused a similar one."""
    return seatbelt.may_look_up(pid, mark) is True and seatbelt.may_look_up(pid, f"{mark}.not") is False


def members(mark: str, sessions: Collection[int] = ()) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in sessions or has_mark(process.pid, mark):
                found |= {process, *process.children(recursive=True)}
    living = set()
    for process in found:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.add(process)
    return living


def freeze(mark: str, sessions: Collection[int] = ()) -> set[psutil.Process]:
    stopped: set[psutil.Process] = set()
    for _ in range(100):  # Until a pass finds no more, since a process can fork while we look.
        if not (new := members(mark, sessions) - stopped):
            break
        for process in new:
            with suppress(psutil.Error):
                process.suspend()
        stopped |= new
    return stopped


def kill(mark: str, sessions: Collection[int] = ()) -> None:
    """Kill the processes. They are stopped first, so that no child loses the parent through which it is found."""
    for process in freeze(mark, sessions):
        with suppress(psutil.Error):
            process.kill()
