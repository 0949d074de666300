"""The system calls of `calls.toml`, and the seccomp filter that reports them to a listener."""

import os
import signal
from dataclasses import dataclass
from functools import cache
from typing import Literal

from sandbox.filesystem.refusals import Operation
from sandbox.util import facts, libseccomp

_USER_NOTIF = 0x7FC00000


@dataclass(frozen=True, slots=True, eq=False)
class Operand:
    """One path of a call. `calls.toml` explains the fields."""

    does: Operation | Literal["open"]
    path: int
    folder: int | None = None
    flags: int | None = None
    follows: bool = True
    form: Literal["socket", "how"] | None = None


def number(name: str) -> int:
    """Negative if this machine, or its libseccomp, has no such call."""
    pyseccomp = libseccomp.load()
    return int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))


@cache
def table() -> dict[int, tuple[Operand, ...]]:
    listed = facts.load("backends/bubblewrap/trace/calls.toml")
    found = {number(name): tuple(Operand(**each) for each in paths) for name, paths in listed.items()}
    return {call: operands for call, operands in found.items() if call >= 0}


@cache
def program() -> bytes:
    """The filter as BPF. It is added to the denylist, whose errors take precedence."""
    pyseccomp = libseccomp.load()
    rules, argument = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.Arg
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    for call, (first, *_) in table().items():
        conditions = [argument(first.path, pyseccomp.NE, 0)] if first.does == "write" else []  # futimens.
        if first.does == "open" and not first.form:
            conditions.append(argument(first.flags, pyseccomp.MASKED_EQ, os.O_PATH, 0))
        rules.add_rule(_USER_NOTIF, call, *conditions)
    # The form in which dash installs its handler. See `Tracee.restart_calls_after_sigchld`.
    rules.add_rule(
        _USER_NOTIF,
        number("rt_sigaction"),
        argument(0, pyseccomp.EQ, signal.SIGCHLD),
        argument(2, pyseccomp.EQ, 0),
    )
    return libseccomp.export(rules)
