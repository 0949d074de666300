"""Our own folders on the host, and the few ways in which we keep files there."""

import hashlib
import os
import pwd
import tempfile
from pathlib import Path

SYSTEM_POLICY = Path("/etc/sandbox/policy.toml")
# The import names of the repository's proxy/ and agent/ folders. Other distributions use the plain names.
PROXY_PACKAGE, AGENT_PACKAGE = "sandbox_first_proxy", "sandbox_first_agent"
_DEFAULTS = {"XDG_CONFIG_HOME": ".config", "XDG_STATE_HOME": ".local/state"}


def home() -> Path:
    named = os.environ.get("HOME", "")
    return Path(named if os.path.isabs(named) else pwd.getpwuid(os.getuid()).pw_dir)


def _folder(variable: str) -> Path:
    named = os.environ.get(variable, "")
    # The XDG specification ignores a relative path, which here would start in the workspace.
    return (Path(named) if os.path.isabs(named) else home() / _DEFAULTS[variable]) / "sandbox"


def config() -> Path:
    return _folder("XDG_CONFIG_HOME")


def state() -> Path:
    return _folder("XDG_STATE_HOME")


def own_folders() -> set[Path]:
    """What no sandbox may see. The defaults count too: another shell may not set the variables."""
    return {config(), state(), *(home() / default / "sandbox" for default in _DEFAULTS.values())}


def import_root() -> str:
    """What an isolated Python may need on its path to find us.

    Never a checkout, which its environment already knows of: a sandbox may be able to add modules there.
    """
    root = Path(__file__).resolve().parents[2]
    return os.devnull if (root / "pyproject.toml").exists() else str(root)


def workspace_state(workspace: str | Path) -> Path:
    """Where we keep what we know about one workspace, outside it."""
    return state() / "workspaces" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]


def make_private(folder: Path) -> Path:
    """Create a folder, and any missing parent, for this user alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
    return folder


def replace_file(path: Path, content: bytes) -> None:
    """Store a private file so that a reader finds the old content or the new, never a part."""
    descriptor, draft = tempfile.mkstemp(dir=make_private(path.parent), prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
