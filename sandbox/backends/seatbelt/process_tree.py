"""Finds a sandbox's processes without a pid namespace: by session, by a marker variable, and by descent."""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil


def members(variable: str, marker: str, sessions: Collection[int] = ()) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in sessions or process.environ().get(variable) == marker:
                found |= {process, *process.children(recursive=True)}
    living = set()
    for process in found:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.add(process)
    return living


def freeze(variable: str, marker: str, sessions: Collection[int] = ()) -> set[psutil.Process]:
    stopped: set[psutil.Process] = set()
    for _ in range(100):  # Until a pass finds no more, since a process can fork while we look.
        if not (new := members(variable, marker, sessions) - stopped):
            break
        for process in new:
            with suppress(psutil.Error):
                process.suspend()
        stopped |= new
    return stopped


def kill(variable: str, marker: str, sessions: Collection[int] = ()) -> None:
    """Kill the processes. They are stopped first, so that no child loses the parent through which it is found."""
    for process in freeze(variable, marker, sessions):
        with suppress(psutil.Error):
            process.kill()
