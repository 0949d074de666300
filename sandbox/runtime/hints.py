"""Tells the user where the sandbox may have been the cause of what a command did."""

import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from sandbox.filesystem import explain
from sandbox.runtime import project_hints
from sandbox.util.text import listing

if TYPE_CHECKING:
    from sandbox.runtime.session import Session


def for_failure(session: "Session", stderr: str, cwd: str, argv: Sequence[str], status: int) -> list[str]:
    """About the errors in a command's last output that the sandbox may have caused.

    `argv` is given only for a command that a person typed.
    """
    hints = [*explain.hints(session.mount_plan, stderr, cwd), *project_hints.hints(session, stderr, argv)]
    if argv and status and session.capabilities.layers and not session.policy.filesystem.host_caches:
        hints += explain.cache_hints(session.mount_plan, stderr)
    hints += [*session.settings.hints_for(stderr), *session.instance.hints(stderr)]
    hints += session.instance.limits.hints(stderr, status) if session.instance.limits else ()
    if argv and not session.capabilities.own_network:  # Elsewhere the proxy sees such a connection.
        hints += explain.host_ports(f"{' '.join(argv)}\n{stderr}", session.policy.network.ports)
    if status in (126, 127) and session.mount_plan.left_out:
        left_out = listing(session.mount_plan.left_out, str(session.workspace))
        hints.append(f"the system policy keeps these toolchains out of reach: {left_out}")
    return hints


def name_blank_files_if_read(session: "Session", cleanup: ExitStack) -> None:
    if blank := [m.path for m in session.mount_plan.mounts if (m.access, m.role) == ("blank", "hidden")]:
        was_read = session.instance.watch_blank_files()
        flag = shlex.quote(os.path.relpath(blank[0], session.cwd)) if len(blank) == 1 else "FILE"
        cure = f"to show it: --read {flag}"
        if session.policy.servers:
            cure = f"to pass its variables, and keep the model's key outside: --env-file {flag}"
        notice = (
            f"the run read a hidden dotenv file, which is empty here: {listing(blank, str(session.workspace))}\n"
            + cure
        )
        cleanup.callback(lambda: session.notices.append(notice) if was_read() else None)
