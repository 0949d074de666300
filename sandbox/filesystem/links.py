"""Resolve a path like realpath, and also report each symlink on the way, since a sandbox may control one."""

import os
from dataclasses import dataclass

_MAX_LINKS = 40  # The kernel's own limit.


@dataclass(frozen=True, slots=True)
class Trace:
    """A resolved path."""

    real: str
    # The real location and the target of each symlink on the way.
    links: tuple[tuple[str, str], ...]


def trace(path: str) -> Trace:
    """Resolve an absolute path. Parts that do not exist are kept as they are written."""
    real, links = "", list[tuple[str, str]]()
    pending = path.split("/")[::-1]
    while pending:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            step = f"{real}/{part}"
            if len(links) < _MAX_LINKS and os.path.islink(step):
                target = os.readlink(step)
                links.append((step, target))
                pending += target.split("/")[::-1]
                real = "" if target.startswith("/") else real
            else:
                real = step
    return Trace(real or "/", tuple(links))
