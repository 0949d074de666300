"""Finds the command whose process has a socket. A process can disguise itself, so this is attribution, not proof."""

import os
from contextlib import suppress
from pathlib import Path

from sandbox.backends.base import JOB_VARIABLE

_MAX_ANCESTORS = 32
_MAX_DESCRIPTORS = 20_000  # The event loop waits for this search.
_PREFIX = f"{JOB_VARIABLE}=".encode()


def marker_of(pid: int, protocol: str, port: int) -> str | None:
    """The marker of the command that has a local `tcp` or `udp` port in the namespaces of `pid`, if it can be found."""
    sockets = set()
    for table in (protocol, f"{protocol}6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
            found = (row.split() for row in rows if f":{port:04X} " in row)
            sockets |= {f"socket:[{row[9]}]" for row in found if row[1].endswith(f":{port:04X}")}
    proc, searched = f"/proc/{pid}/root/proc", 0
    with suppress(OSError):
        for process in (
            sorted(map(int, filter(str.isdigit, os.listdir(proc))), reverse=True) if sockets else ()
        ):
            with suppress(OSError):
                for descriptor in os.listdir(f"{proc}/{process}/fd"):
                    if (searched := searched + 1) > _MAX_DESCRIPTORS:
                        return None
                    with suppress(FileNotFoundError):
                        if os.readlink(f"{proc}/{process}/fd/{descriptor}") in sockets:
                            return _inherited_marker(proc, process)
    return None


def _inherited_marker(proc: str, process: int) -> str | None:
    """Some programs clear the environment of their children."""
    for _ in range(_MAX_ANCESTORS):
        with suppress(PermissionError):
            for entry in Path(f"{proc}/{process}/environ").read_bytes().split(b"\0"):
                if entry.startswith(_PREFIX):
                    return entry[len(_PREFIX) :][:64].decode(errors="replace")
        if not (process := int(Path(f"{proc}/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])):
            break
    return None
