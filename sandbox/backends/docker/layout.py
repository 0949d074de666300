"""Where a container has each mount of the plan."""

from collections.abc import Callable, Iterable, Iterator

from sandbox.backends.base import SandboxSpec
from sandbox.filesystem import scratch
from sandbox.filesystem.mounts import HOST_TOOL_ROLES, WORKTREE_MARKER, Mount, Mounts
from sandbox.policy.models import account_of
from sandbox.util.pathnames import within, within_any

PINNED_VIEW = "/.sandbox-pins/view"


def container_mounts(mounts: Mounts) -> Iterator[Mount]:
    """The mounts that apply to a container. Its image has its own programs, so the host's are left out.

    So are the mounts that hide files among those programs.
    """
    for mount in mounts:
        above = mounts.above(mount.path)
        in_tools = mount.access == "hide" and above and above.role in HOST_TOOL_ROLES
        if mount.why == WORKTREE_MARKER:  # Docker makes no symlinks, and any file will do.
            yield mount._replace(access="blank", source=None)
        elif mount.role not in HOST_TOOL_ROLES and mount.access != "link" and not in_tools:
            yield mount


def guest_mounts(spec: SandboxSpec) -> Mounts:
    """By their paths inside. A moved workspace is also at its own path, by which git finds its worktrees."""
    plan, has_root = spec.mount_plan, account_of(spec.policy)
    if not (has_root or plan.workspace_at):
        return plan.mounts
    mounts = list(container_mounts(plan.mounts))
    if is_home_in_root(spec):
        mounts = [mount for mount in mounts if mount.path != plan.home]
    unpinned = [mount for mount in mounts if mount.role != "anti-rename"]
    copies: list[Mount] = []
    if plan.workspace_at:
        copies += _moved((m for m in unpinned if within(m.path, plan.workspace)), plan.to_guest, spec.run)
    if has_root:  # No mode keeps root out of the view that holds the pins, so that has all the masks.
        pins = (mount.path for mount in mounts if mount.role == "anti-rename")
        tops = {above.path for path in pins if (above := plan.mounts.above(path))}
        for mount in _moved((m for m in mounts if within_any(m.path, tops)), PINNED_VIEW.__add__, spec.run):
            copies.append(mount._replace(access="read", role="protected") if mount.from_host else mount)
    return Mounts({mount.path: mount for mount in (*(unpinned if has_root else mounts), *copies)})


def is_home_in_root(spec: SandboxSpec) -> bool:
    """A private home that lies in a folder of the host has to stay, since it hides the real one."""
    mounts, files = spec.mount_plan.mounts, spec.policy.filesystem
    home, above = mounts.at(spec.mount_plan.home), mounts.above(spec.mount_plan.home)
    is_private = home and home.role == "private" and not (above and above.from_host)
    return bool(files.writable_root and is_private and not files.keep_home)


def _moved(mounts: Iterable[Mount], place: Callable[[str], str], run: str) -> Iterator[Mount]:
    for mount in mounts:
        if mount.access == "scratch":
            mount = mount._replace(access="write", source=scratch.host_folder(run, mount.path))
        yield mount._replace(
            path=place(mount.path), source=(mount.source or mount.path) if mount.from_host else None
        )
