"""Resolves the workspace and the paths that the user grants, and refuses those that no sandbox may have."""

import os
from collections.abc import Iterable
from pathlib import Path

from sandbox.filesystem.mounts import Mounts
from sandbox.filesystem.protected import is_socket
from sandbox.filesystem.sensitive import AUTORUN_NAMES, is_dotenv
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import Trace, trace, within, within_any


def real_workspace(workspace: str | os.PathLike[str]) -> Path:
    """Resolve the workspace to the real path of an existing folder."""
    try:
        # Symlink attack: a run replaces `docs` with a link to ~/.ssh, and the next one starts in `docs`.
        real = Path(Taint().resolve(Path(workspace).expanduser()))
        real.stat()
    except (OSError, RuntimeError) as error:
        raise PolicyError(
            f"cannot use the workspace {workspace}: {getattr(error, 'strerror', error)}"
        ) from None
    if not real.is_dir():
        raise PolicyError(f"the workspace {workspace} is not a folder")
    return real


def check_workspace(workspace: str, own_folders: Iterable[Trace]) -> None:
    if any(within(home, workspace) for home in paths.homes()):
        raise PolicyError(
            f"the workspace cannot be {workspace}: that would open the whole home folder\n"
            "change to a project's folder, or name one with -C"
        )
    forbidden = ("/proc", "/sys", *(own.real for own in own_folders))
    if within_any(workspace, forbidden):
        raise PolicyError(f"the workspace cannot be {workspace}, which no sandbox may see")
    if workspace in ("/dev", "/etc", "/usr"):
        raise PolicyError(f"the workspace cannot be the system folder {workspace}")


def check_cwd(cwd: str, mounts: Mounts) -> None:
    if (mount := mounts.covering(cwd)) and not mount.from_host:
        raise PolicyError(f"cannot start in {cwd}, which is hidden: {mount.why}\nstart in another folder")


def resolve(option: str, typed: str, workspace: str, own_folders: Iterable[Trace]) -> Trace:
    """Resolve the path that the user typed after `--option`."""
    grant = trace(os.path.join(workspace, os.path.expanduser(typed)))
    if not os.path.exists(grant.real):
        raise PolicyError(f"--{option} {typed}: {grant.real} does not exist; create it or correct the path")
    if any(within(grant.real, own.real) for own in own_folders):
        raise PolicyError(f"--{option} {typed}: the sandbox's own config and records are never granted")
    if within(grant.real, "/proc") or grant.real == "/dev":
        raise PolicyError(f"--{option} {typed}: the sandbox has its own /proc and /dev")
    if option == "socket" and not is_socket(grant.real):
        raise PolicyError(f"--socket {typed}: {grant.real} is not a unix socket")
    return grant


def planted_link(grant: Trace, workspace: str, taint: Taint) -> str | None:
    """The symlink, if any, by which a sandbox or a cloned project could have chosen what a grant opens.

    `--read .env` asks to lift a guard anyway. So there a symlink within the workspace is followed, if it is
    older than every run.
    """
    link = taint.planted_link(grant)
    name = os.path.basename(link or "")
    is_guarded_name = name in AUTORUN_NAMES or is_dotenv(name)
    if link and is_guarded_name and within(grant.real, workspace) and os.path.realpath(link) == grant.real:
        return Taint().planted_link(grant)
    return link
