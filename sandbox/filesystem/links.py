"""Following symlinks one at a time, to know each link that a path depends on."""

import os
from dataclasses import dataclass

_MOST_LINKS = 40  # The kernel's own limit.


@dataclass(frozen=True, slots=True)
class Trace:
    real: str
    links: tuple[tuple[str, str], ...]  # The real location and the text of each link on the way.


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
            if len(links) < _MOST_LINKS and os.path.islink(step):
                target = os.readlink(step)
                links.append((step, target))
                pending += target.split("/")[::-1]
                real = "" if target.startswith("/") else real
            else:
                real = step
    return Trace(real or "/", tuple(links))
