"""Expand the user's `hide` and `protect` globs. Unlike the scan for built-in names, this has no depth limit."""

import os
import re
from collections.abc import Iterator

from sandbox.util.pathnames import within

_WILDCARD = re.compile(r"[*?\[{]")


def split(pattern: str, workspace: str) -> tuple[str, str]:
    """The fixed folder where a pattern starts, and the rest, which is empty for a plain path.

    As in .gitignore, a wildcard with no slash applies at every depth.
    """
    pattern = os.path.expanduser(pattern).rstrip("/") or "/"
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return os.path.join(workspace, pattern), ""
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    base, rest = os.path.join(workspace, pattern[:cut]), pattern[cut:] if "/" in pattern else f"**/{pattern}"
    return base, "" if rest == "**" else rest.removesuffix("/**")


def expand(pattern: str, workspace: str, towards: str = "/") -> Iterator[str]:
    """The paths that match. A folder that cannot be searched counts as a match, since it may hold one.

    Folders that are neither in `towards` nor above it are not searched.
    """
    base, rest = split(pattern, workspace)
    # A name such as `[id].txt` matches itself too. It stays a glob, or a run could end `*.pem` by making that file.
    literal = os.path.join(workspace, os.path.expanduser(pattern)) if rest else base
    yield from [literal] if os.path.lexists(literal) else []
    if not rest:
        return
    from wcmatch import glob

    matcher = glob.compile(rest, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE)
    max_depth = None if "**" in rest else rest.count("/")
    base = os.path.realpath(base).rstrip("/") + "/"
    pending = [""]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(base + folder) as scan:
                entries = list(scan)
            if not os.access(base + folder, os.X_OK):
                raise PermissionError
        except PermissionError:
            yield base + folder
        except (FileNotFoundError, NotADirectoryError):
            pass
        else:
            descend = max_depth is None or folder.count("/") < max_depth
            for entry in entries:
                if matcher.match(folder + entry.name):
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False) and entry.path not in ("/proc", "/sys", "/dev"):
                    wanted = within(entry.path, towards) or within(towards, entry.path)
                    pending += [f"{folder}{entry.name}/"] if descend and wanted else []
