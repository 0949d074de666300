"""Which ids of the host stand for a sandbox's users. One of those is the caller, and the rest are subordinate ids."""

import json
import os
import pwd
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Self

from sandbox.backends.spawn import module_command, reap, spawn
from sandbox.util.errors import SandboxError

COUNT = 65536
HOW_TO_GET_MORE = (
    "for more users: install newuidmap (uidmap), and get 65536 ids in /etc/subuid and /etc/subgid"
)
# Those of root in an image, with their numbers.
# Without SETFCAP, which would let it give a file in the workspace capabilities that hold on the host.
CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
}
# For root, who can map any ids: the range that systemd reserves for the owners of files in images.
_ROOTS_FIRST = 0x7FFE0000


class IdMap(NamedTuple):
    uid: int  # Inside, the caller is this user, in this group.
    gid: int
    # Any other id below COUNT is that far from these on the host. Without them, there is only the one user.
    first_uid: int | None = None
    first_gid: int | None = None
    newuidmap: str | None = None  # Root needs neither program.
    newgidmap: str | None = None

    @classmethod
    def find(cls, uid: int, gid: int, find_program: Callable[[str], str | None]) -> Self:
        """With subordinate ids, if the caller has some."""
        if os.getuid() == 0:
            firsts = [_first_of_roots(kind) for kind in "ug"]
            return cls(uid, gid) if None in firsts else cls(uid, gid, firsts[0], firsts[1])
        first_uid, first_gid = (_first_subordinate(kind) for kind in "ug")
        if first_uid is None or first_gid is None:
            return cls(uid, gid)
        programs = find_program("newuidmap"), find_program("newgidmap")
        return cls(uid, gid, first_uid, first_gid, *programs) if all(programs) else cls(uid, gid)

    @property
    def has_others(self) -> bool:
        return self.first_uid is not None

    @property
    def key(self) -> str:
        """Equal for two maps under which a file has the same owner on the host. It is fit for a file's name."""
        return f"{self.uid}-{self.gid}-{self.first_uid}-{self.first_gid}" if self.has_others else "single"

    def ranges(self, kind: str) -> list[tuple[int, int, int]]:
        """For `u` or `g`: the first id inside, the first on the host, and their number."""
        own, outside, first = (
            (self.uid, os.getuid(), self.first_uid)
            if kind == "u"
            else (self.gid, os.getgid(), self.first_gid)
        )
        others = (
            []
            if first is None
            else [(0, first, min(own, COUNT)), (own + 1, first + own + 1, COUNT - own - 1)]
        )
        return [(own, outside, 1), *(each for each in others if each[2] > 0)]

    def write(self, pid: int) -> None:
        """Give this map to the new user namespace of `pid`."""
        for kind, program in (("u", self.newuidmap), ("g", self.newgidmap)):
            lines = [" ".join(map(str, each)) for each in self.ranges(kind)]
            if program:
                _call_helper([program, str(pid), *" ".join(lines).split()])
                continue
            try:
                if kind == "g" and not self.has_others:
                    Path(f"/proc/{pid}/setgroups").write_text("deny")
                Path(f"/proc/{pid}/{kind}id_map").write_text("\n".join(lines))
            except OSError as error:
                raise SandboxError(f"cannot map the sandbox's users: {error.strerror}") from None

    def run(self, function: Callable[..., object], *arguments: object) -> Any:
        """Call a module's function in a process that sees ids as the sandbox does, with all rights over their files.

        The arguments and the result go as JSON. It has this process's stderr, and raises SandboxError.
        """
        ours, theirs = socket.socketpair()
        with theirs, open(os.devnull, "r+b") as null:
            pid = spawn(module_command(__name__), [null.fileno(), null.fileno(), 2, theirs.fileno()])
        try:
            with ours, ours.makefile("rb") as answers:
                ours.sendall(json.dumps([function.__module__, function.__name__, arguments]).encode() + b"\n")
                if (line := answers.readline()) == b"\n":
                    self.write(pid)
                    ours.sendall(b"\n")
                    line = answers.readline()
        except BaseException:
            os.kill(pid, 9)
            raise
        finally:
            reap(pid)
        error, result = json.loads(line or b'["a helper process died", null]')
        if error:
            raise SandboxError(error)
        return result

    def with_access(self, function: Callable[..., object], *arguments: object) -> Any:
        """Like `run`, for a function that names no id. That spares root the process."""
        if os.getuid() != 0:
            return self.run(function, *arguments)
        try:
            return function(*arguments)
        except OSError as error:
            raise SandboxError(str(error)) from None


def _first_subordinate(kind: str) -> int | None:
    names = {str(os.getuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    with suppress(OSError):
        for line in Path(f"/etc/sub{kind}id").read_text(errors="replace").splitlines():
            with suppress(ValueError):
                name, first, count = line.strip().split(":")
                if name in names and int(count) >= COUNT:
                    return int(first)
    return None


def _first_of_roots(kind: str) -> int | None:
    """Root of a container may have too few ids to pass any on."""
    rows = [
        list(map(int, line.split())) for line in Path(f"/proc/self/{kind}id_map").read_text().splitlines()
    ]
    for first in filter(None, (_first_subordinate(kind), _ROOTS_FIRST)):
        if any(start <= first and first + COUNT <= start + count for start, _, count in rows):
            return first
    return None


def _call_helper(argv: list[str]) -> None:
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as output:
        with open(write_end, "wb"):
            pid = spawn(argv, [write_end] * 3)
        message = output.read().decode(errors="replace").strip()
    if reap(pid):
        raise SandboxError(f"cannot map the sandbox's users: {message or argv[0] + ' failed'}")


def _serve() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(1, 9)  # PR_SET_PDEATHSIG, so that it ends with its caller.
    with open(3, "rb", closefd=False) as requests, open(3, "wb", buffering=0) as answers:
        module, name, arguments = json.loads(requests.readline())
        function = getattr(import_module(module), name)
        try:
            if sys.platform == "linux":
                os.unshare(os.CLONE_NEWUSER)
            answers.write(b"\n")
            answer = [None, requests.readline() and function(*arguments)]
        except (OSError, SandboxError) as error:
            answer = [str(error), None]
        answers.write(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    _serve()
