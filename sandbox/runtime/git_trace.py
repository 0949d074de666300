"""Reads the log that git writes in a sandbox, which has its errors even if the command discards them.

The format is trace2's brief normal one; see git's api-trace2. A sandbox can forge it, so it only leads to notices.
"""

import os
import re
import stat
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.policy.files import open_untrusted

# Of a longer log, only the end is read.
_MAX_BYTES, _MAX_PROCESSES = 16 << 20, 50_000
_LINE = rb"(?m)^(?:(version|start|worktree|cmd_name|error|atexit) |\t)(.{1,5000})$"


@dataclass
class GitProcess:
    # Its subcommand, after those of the git processes that started it.
    names: list[str] = field(default_factory=list)
    worktree: str = ""
    errors: list[str] = field(default_factory=list)
    # The files that its errors list, one on a line.
    listed: list[str] = field(default_factory=list)
    succeeded: bool = False
    options: list[str] = field(default_factory=list)


def read(path: str) -> list[GitProcess]:
    """The lines name no process, so those of commands that ran side by side may go to the wrong one."""
    data = b""
    # Symlink attack: the log is made a link to a file of the host.
    if not os.path.islink(path):
        with suppress(OSError), open_untrusted(Path(path)) as file:
            if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                file.seek(max(status.st_size - _MAX_BYTES, 0))
                data = file.read()
    if not data:
        return []
    processes, running = deque([GitProcess()], _MAX_PROCESSES), deque[GitProcess]((), _MAX_PROCESSES)
    for line in re.finditer(_LINE, data.replace(b"\0", b"")):
        event, text = line[1], os.fsdecode(line[2])
        process = running[-1] if running else processes[-1]
        if event == b"version":
            running.append(GitProcess())
            processes.append(running[-1])
        elif event == b"start":
            process.options = [word for word in text.split()[:20] if word.startswith("-")]
        elif event == b"worktree":
            process.worktree = os.path.normpath(text) if os.path.isabs(text) else ""
        elif event == b"cmd_name":
            process.names = re.findall(r"(?<![^/])[a-z-]{1,20}(?![^/])", text.partition("(")[2].rstrip(")"))
        elif event == b"error":
            process.errors.append(text)
        elif not event:
            process.listed += [text] if process.errors else []
        elif running:
            running.pop().succeeded = text.endswith(" code:0")
    return list(processes)
