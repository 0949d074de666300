"""Names --project after a failure that it would cure."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.egress.blocked import Blocked
from sandbox.filesystem import git, globs
from sandbox.policy import layers, project
from sandbox.policy.matcher import Rules
from sandbox.util import regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, within
from sandbox.util.text import without_styles

if TYPE_CHECKING:
    from sandbox.runtime.session import Session

_NO_REPOSITORY = regex.lazy(r"(?i)not (?:in(?:side)? )?a git (?:repo|dir|work)|InvalidGitRepository")
_MISSING = regex.lazy(
    r"(?i)not f[io]u?nd|(?:n't|cannot|unable to|failed to) (?:find|locate)|\bno |ENOENT|missing"
)
_WRITE_FAILED = regex.lazy(r"(?i)read-only file system|EROFS|permission denied|not permitted")
_WORD = regex.lazy(r"""[^\s'"‘’`:,=()\[\]<>;|&\0]+""")
# Tools look for these in each folder above, and do not always name the file when they miss it.
_MANIFESTS = {
    "Cargo.toml": "workspace root",
    "go.mod": "main module",
    "Gemfile": "Gemfile",
    "node_modules": "Cannot find (?:module|package)",
}


def hints(session: "Session", output: str, argv: Iterable[str] = ()) -> list[str]:
    """`output` has the last messages of a command that failed."""
    workspace, output = str(session.workspace), without_styles(output)
    try:
        top = str(project.find_top(session.workspace))
    except PolicyError:
        return []
    checkout = git.enclosing_checkout(workspace) if _NO_REPOSITORY.search(output) else None
    if checkout and checkout != workspace and project.can_be_top(checkout):
        cure = "--project" if within(checkout, top) else f"-C {shlex.quote(checkout)}"
        return [f"the repository is in {checkout}, above the workspace\nto work in all of it: {cure}"]
    if top == workspace:
        return []
    between = [folder for folder in ancestors(workspace) if within(folder, top)]
    may_write = bool(_WRITE_FAILED.search(output))
    for path in _wanted(output, argv, str(session.cwd), between):
        exists = os.path.lexists(path) or (may_write and os.path.isdir(os.path.dirname(path)))
        if (
            within(path, top)
            and not within(path, workspace)
            and exists
            and _would_gain(session, path, may_write)
        ):
            return [
                f"{path} is in the project, but outside the workspace\nto work in all of {top}: --project"
            ]
    if host := _allowed_at(Path(top), session.blocked):
        return [
            f"{top}/{layers.WORKSPACE_FILE} allows {host}, but only for its own workspace\nto use it: --project"
        ]
    return []


def _wanted(output: str, argv: Iterable[str], cwd: str, between: list[str]) -> Iterator[str]:
    """The paths that the command may have missed."""
    for line in (*output.splitlines()[-60:], *(word for word in argv if ".." in word)):
        for word in _WORD.findall(line[:1000]):
            word = word if word.endswith("..") else word.rstrip(".")
            path = os.path.normpath(os.path.join(cwd, word))
            yield path
            if (
                "." in (name := os.path.basename(word))
                and _MISSING.search(line)
                and not os.path.lexists(path)
            ):
                yield from (f"{folder}/{name}" for folder in between if os.path.isfile(f"{folder}/{name}"))
    for name, sign in _MANIFESTS.items():
        found = (f"{folder}/{name}" for folder in between if re.search(sign, output))
        yield from filter(os.path.lexists, found)


def _would_gain(session: "Session", path: str, writing: bool) -> bool:
    mounts, files, workspace = session.mount_plan.mounts, session.policy.filesystem, str(session.workspace)
    denials = (*files.hide, *(files.protect if writing else ()))
    has_access = (mounts.is_writable if writing else mounts.is_visible)(path)
    return not has_access and not any(globs.covers(pattern, workspace, path) for pattern in denials)


def _allowed_at(top: Path, blocked: Iterable[Blocked]) -> str | None:
    """A host that no rule allowed here, and that the policy at the project's top does."""
    with suppress(PolicyError):
        if unlisted := [request for request in blocked if request.fix]:
            network = layers.load_policy(top).network
            rules = Rules(network.allow, network.deny)
            return next((r.host for r in unlisted if rules.connection(r.host, r.port or 443).allowed), None)
    return None
