"""The standing instructions of the user and the project: AGENTS.md and CLAUDE.md."""

import os

from sandbox.filesystem import git
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, within
from sandbox.util.text import printable

from ..environment import SandboxEnvironment
from ..permissions.settings import Notify

GUIDES = ("AGENTS.md", "CLAUDE.md")
MAX_GUIDE_BYTES = 32 << 10


def section(env: SandboxEnvironment, notify: Notify) -> str:
    """The user's AGENTS.md or CLAUDE.md, then the repository's from its root down to the workspace.

    If they do not all fit, the user's has priority, and then those nearest to the workspace.
    """
    found = [guide for folder in _folders(env) if (guide := _guide_in(env, folder))]
    user_guide = _user_guide(env, notify) if env.provenance.user_files else None
    remaining = min(MAX_GUIDE_BYTES, env.policy.agent.context_window)
    shown = {}
    for name, content in [*([user_guide] if user_guide else []), *reversed(found)]:
        text = content[:remaining].decode("utf-8-sig", "replace").replace("\r\n", "\n").strip()
        shown[name] = f"# From {printable(name)}\n{text}" + (
            "\n[cut: too long]" if len(content) > remaining else ""
        )
        remaining = max(0, remaining - len(content))
    return "\n\n".join(shown[name] for name, _ in [*([user_guide] if user_guide else []), *found])


def _folders(env: SandboxEnvironment) -> list[str]:
    """From the repository's root, or outside a repository from the workspace, down to where commands start."""
    top = git.enclosing_checkout(env.workspace) or env.workspace
    return [folder for folder in reversed((env.cwd, *ancestors(env.cwd))) if within(folder, top)]


def _guide_in(env: SandboxEnvironment, folder: str) -> tuple[str, bytes] | None:
    """Read in the sandbox, so that a guide that is a symlink cannot send a host file to the model."""
    for name in GUIDES:
        path = os.path.join(folder, name)
        try:
            content = env.read_file(path, max_size=MAX_GUIDE_BYTES)
        except (FileNotFoundError, PermissionError):
            continue
        except OSError:
            head = 'test -f "$1" && head -c "$2" "$1"'
            content = env.run_uninterrupted(["sh", "-c", head, "sh", path, str(MAX_GUIDE_BYTES + 1)]).stdout
        if content.strip():
            return path, content
    return None


def _user_guide(env: SandboxEnvironment, notify: Notify) -> tuple[str, bytes] | None:
    for path in (*(paths.config() / name for name in GUIDES), paths.home() / ".claude/CLAUDE.md"):
        if path.exists():
            try:
                return "the user", env.read_user_file(path)
            except PolicyError as error:
                notify(f"{path} is passed over: {error}")
    return None
