"""Shows long text through the user's pager, which is a program of the host's and so must not be a sandbox's."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from sandbox.filesystem.programs import SYSTEM_PATH, is_project_environment
from sandbox.policy.files import open_untrusted
from sandbox.policy.taint import Taint

# A variable such as PYTHONPATH or LESSOPEN could lead the pager to code in a workspace, so only these are passed.
_VARIABLES = ("HOME", "TERM", "COLORTERM", "LANG", "LC_ALL", "LC_CTYPE", "LINES", "COLUMNS", "LESS", "MORE")
_NOT_RUN = (2, 126, 127)  # The shell's statuses for bad syntax, and for a program that it cannot start.


def show(text: str, stream: TextIO, workspace: str) -> None:
    """Write to `stream`, through $PAGER or else `less` if it is a terminal."""
    content = text.encode(stream.encoding, "backslashreplace")
    stream.flush()
    if not (
        stream.isatty() and os.environ.get("TERM") != "dumb" and _page(content, stream, Taint([workspace]))
    ):
        stream.buffer.write(content)
        stream.flush()


def _page(content: bytes, stream: TextIO, taint: Taint) -> bool:
    command = os.environ.get("PAGER", "less")
    folders = [folder for folder in (*os.get_exec_path(), *SYSTEM_PATH) if os.path.isabs(folder)]
    search_path = ":".join(
        f for f in folders if not (taint.is_hostile(f) or is_project_environment(f"{f}/-"))
    )
    programs = [shutil.which(path, path=search_path) or f"/{path}" for path in _paths(command)]
    interpreters = [f"/{path}" for program in programs for path in _paths(_shebang(program))]
    if not programs or any(map(taint.is_hostile, (*programs, *interpreters))):
        return False
    # As with git, less quits if the text fits on the screen, and shows colours.
    environment = {"LESS": "FRX"} | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    environment |= {"PATH": search_path, "LESS": f"{environment['LESS']} -R"}
    argv = ["/bin/sh", "-c", f"trap : INT; {command}"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=stream, cwd="/", env=environment) as pager:
        handler = signal.signal(
            signal.SIGINT, signal.SIG_IGN
        )  # Ctrl-C is the pager's while it has the terminal.
        try:
            pager.communicate(content)
        finally:
            signal.signal(signal.SIGINT, handler)
    return pager.returncode not in _NOT_RUN


def _paths(command: str) -> list[str]:
    """Whatever in a command line could be a path, however it is quoted or joined to the rest."""
    expanded = os.path.expandvars(command)
    quoted = re.findall(r"['\"]([^'\"]+)['\"]", expanded)
    return [os.path.expanduser(word) for word in (*quoted, *re.findall(r"[^\s'\"|&;<>()=:`]+", expanded))]


def _shebang(program: str) -> str:
    with suppress(OSError), open_untrusted(Path(program)) as file:
        line = os.fsdecode(file.readline(256))
        return line[2:] if line.startswith("#!") and "\0" not in line else ""
    return ""
