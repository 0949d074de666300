"""Warns of the host's files that a hook names and the sandbox lacks. A guard without its list may allow everything."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within
from sandbox.util.text import listing

from ...environment import SandboxEnvironment
from ...permissions.settings import Notify

_HOME = re.compile(r"(?<![\w/])~(?=/)|\$HOME\b|\$\{HOME\}")
# In quotes, which may hold spaces, or else up to the end of the word.
_PATH = re.compile(r"""(?<=["'])/[^"'\n]+(?=["'])|(?<![\w.}:/-])/[^\s"';|&<>()`,]+""")
_PRINT_MISSING = 'for path; do [ -e "$path" ] || printf "%s\\0" "$path"; done'
_MAX_PATHS = 200


def report(env: SandboxEnvironment, notify: Notify) -> None:
    """It looks at each command line, and at what a script in ~/.claude names in that folder."""
    own = str(paths.home() / ".claude")
    hooks = (hook for _, listed in env.policy.hooks for hook in listed if not hook.host)
    named = {path for hook in hooks for path in _files_in(hook.line) if not within(path, env.workspace)}
    for script in [path for path in named if within(path, own)]:
        with suppress(PolicyError):
            text = env.read_user_file(Path(script)).decode(errors="replace")
            named.update(path for path in _files_in(text) if within(path, own))
    if not named:
        return
    output = env.sandbox.run_unlogged(["sh", "-c", _PRINT_MISSING, "sh", *sorted(named)[:_MAX_PATHS]])
    if missing := os.fsdecode(output).split("\0")[:-1]:
        flags = " ".join(f"--read {shlex.quote(path)}" for path in missing)
        notify(
            f"hooks name files that the sandbox cannot see: {listing(missing, env.workspace)}\n"
            f"if a hook needs one, and commands may have it too: {flags} (or --write)"
        )


def _files_in(text: str) -> Iterator[str]:
    text = _HOME.sub(lambda _: str(paths.home()), re.sub(r'"(\$HOME|\$\{HOME\})"', r"\1", text))
    words = (word for found in _PATH.findall(text) for word in (found, *_PATH.findall(found)))
    return filter(os.path.isfile, map(os.path.normpath, words))
