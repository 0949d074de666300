"""Reads the log that git writes in a sandbox, which has its errors even if the command discards them.

The format is trace2's event one; see git's api-trace2. The shorter formats name no process, so they mix up commands
that run side by side, such as the maintenance that git starts in the background. A sandbox can forge the log, so it
only leads to notices.
"""

import json
import os
import re
import stat
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.policy.files import open_untrusted
from sandbox.util import regex

# Of a longer log, only the end is read.
_MAX_BYTES, _MAX_EVENTS = 64 << 20, 100_000
_MAX_CHARACTERS = 5000
_EVENT = regex.lazy(rb'\{"event":"(?:start|def_repo|cmd_name|error|atexit)".*')
# NUL, and the surrogates that stand for no byte.
_NOT_IN_A_PATH = r"[\0\ud800-\udc7f\udd00-\udfff]"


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
    """The processes, in the order in which they started."""
    processes = defaultdict[str, GitProcess](GitProcess)
    for line in deque(_EVENT.finditer(_tail(path)), _MAX_EVENTS):
        with suppress(ValueError, RecursionError):
            event = json.loads(os.fsdecode(line[0]))
            _add(processes[str(event.get("sid"))], event)
    return list(processes.values())


def _tail(path: str) -> bytes:
    # Symlink attack: the log is made a link to a file of the host.
    if not os.path.islink(path):
        with suppress(OSError), open_untrusted(Path(path)) as file:
            if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                file.seek(max(status.st_size - _MAX_BYTES, 0))
                return file.read(_MAX_BYTES)
    return b""


def _add(process: GitProcess, event: dict[str, object]) -> None:
    match event:
        case {"event": "start", "argv": list(words)}:
            process.options = [word for word in words[:20] if isinstance(word, str) and word.startswith("-")]
        # Any later one is a submodule that the process opens.
        case {"event": "def_repo", "worktree": str(top)} if not process.worktree and os.path.isabs(top):
            process.worktree = os.path.normpath(_clean(top))
        case {"event": "cmd_name", "hierarchy": str(names)}:
            process.names = re.findall(r"(?<![^/])[a-z-]{1,20}(?![^/])", _clean(names))
        case {"event": "error", "msg": str(message)}:
            first, *rest = message.split("\n")
            process.errors.append(_clean(first))
            process.listed += [_clean(line[1:]) for line in rest if line.startswith("\t")]
        case {"event": "atexit", "code": code}:
            process.succeeded = code == 0


def _clean(text: str) -> str:
    return re.sub(_NOT_IN_A_PATH, "", text[:_MAX_CHARACTERS])
