"""Finds the process that has a socket, among a sandbox's processes on the host."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import psutil

from sandbox.egress.senders import MAX_ANCESTORS, SenderFinder, SocketId, SocketOwner, describe

# psutil 7.2.2 raises the second when macOS withholds a command line, which `name` and `exe` may read.
_ERRORS = (psutil.Error, SystemError)


class MemberFinder(SenderFinder):
    """`members` lists the sandbox's processes. That is slow, so the last sender and the `sessions` come first.

    `job_of` gives the marker of the command that a process belongs to.
    """

    def __init__(
        self,
        sessions: Callable[[], list[int]],
        members: Callable[[], Iterable[psutil.Process]],
        job_of: Callable[[int], str | None],
    ) -> None:
        super().__init__()
        self._sessions, self._members, self._job_of = sessions, members, job_of
        self._last: psutil.Process | None = None

    def _search(self, wanted: SocketId, variable: str | None) -> SocketOwner | None:
        for process in self._in_time(self._likeliest_first()):
            with suppress(*_ERRORS):
                if (wanted.source, wanted.target) in _address_pairs(process, wanted.protocol):
                    self._last = process
                    # Not through `process`, which remembers the program that it ran before an exec.
                    return _owner(
                        psutil.Process(process.pid), self._job_of(process.pid) if variable else None
                    )
        return None

    def _likeliest_first(self) -> Iterator[psutil.Process]:
        if self._last and self._last.is_running():
            yield self._last
        sessions = self._sessions()
        for pid in self._in_time(reversed(psutil.pids())):
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) in sessions:
                    yield psutil.Process(pid)
        yield from sorted(self._members(), key=lambda process: -process.pid)


def _address_pairs(process: psutil.Process, protocol: str) -> Iterator[tuple[tuple[str, int], ...]]:
    for each in process.net_connections("tcp" if protocol == "tcp" else "udp"):
        yield tuple((end.ip.removeprefix("::ffff:"), end.port) for end in (each.laddr, each.raddr) if end)


def _owner(process: psutil.Process, marker: str | None) -> SocketOwner:
    family, parents = [process], []
    with suppress(*_ERRORS):
        while len(family) <= MAX_ANCESTORS and (pid := family[-1].ppid()) not in (0, 1, os.getpid()):
            family.append(psutil.Process(pid))
            parents.append(family[-1].exe())
    return SocketOwner(describe(process.pid, process.exe(), process.name(), parents), marker)
