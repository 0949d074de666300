"""Explain a path's access in the sandbox, and which flag would change it, for `sandbox why` and failure hints."""

import os
import shlex
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from sandbox.filesystem import caches
from sandbox.filesystem.mounts import Mount, is_in_image
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.protected import is_socket
from sandbox.util import paths, regex
from sandbox.util.pathnames import ancestors, is_executable, within
from sandbox.util.text import listing, without_styles

_FAILURE = regex.lazy(
    r"(?i)(?P<write>read-only file system|EROFS|(?P<busy>resource busy|EBUSY)|could not (?:write|lock) config file)"
    r"|(?P<create>cannot (?:create|move|touch))|(?P<remove>(?:cannot|failed to) remove)"
    r"|permission denied|EACCES|operation not permitted|no such file|ENOENT|cannot open|not found|nonexistent"
)
_PATH = regex.lazy(r"""['"‘`]([^'"’`\n]+)['"’`]|([^\s'"‘’`:,()\[\]]*[/.][^\s'"‘’`:,()\[\]]+)""")
_LOOPBACK = regex.lazy(r"(?:localhost|127\.0\.0\.1|::1)\W{0,4}(?:port\W{0,2})?(\d{2,5})\b")
_OR_COPY = "; or start with SANDBOX_OVERLAY=0, which copies the workspace"
_OVERLAY_HINTS = {
    regex.lazy(r"(?i)cross-device link|EXDEV"): (
        "under review, a folder that was there before the run cannot be renamed in one step, as `git mv` does\n"
        f"instead: mv OLD NEW && git add -A OLD NEW{_OR_COPY}"
    ),
    regex.lazy("hardlink different from source"): (
        f"under review, git cannot clone by hard links\ninstead: git clone --no-hardlinks{_OR_COPY}"
    ),
}
_OFFLINE = regex.lazy(
    r"(?i)\boffline\b|ENOTCACHED|package missing from disk|GOPROXY=off|not found in the cache"
)
_MAX_HINTS = 3
_OUTSIDE = "outside the workspace and every grant"


class PathAccess(NamedTuple):
    """What a sandbox may do with the host's `path`, and why."""

    path: str
    readable: bool
    writable: bool
    why: str
    mount: Mount | None
    mount_plan: MountPlan

    @property
    def is_in_image(self) -> bool:
        plan = self.mount_plan
        return bool(plan.image) and is_in_image(self.path, plan.mounts) and not within(self.path, plan.home)

    def fix(self, writing: bool) -> str | None:
        """The flag that would allow reading or writing, if there is one that is safe to suggest."""
        mount = self.mount
        if mount and (mount.role == "mandatory" or mount.overrides_grants):
            return None
        if mount and mount.role == "socket":
            return f"--socket {shlex.quote(self.path)}"
        if writing and mount and mount.role in ("system", "toolchain", "cache"):
            is_in_home = (
                mount.role == "toolchain" and mount.folder and within(mount.path, self.mount_plan.home)
            )
            return "--keep-home" if is_in_home and mount.from_host and not mount.layered else None
        target = mount.path if mount and mount.role == "protected" else self.path
        existing = next(path for path in (target, *ancestors(target)) if os.path.exists(path))
        # Never suggest opening all of home, or reading a parent for a path that does not exist.
        if within(str(paths.home()), existing) or (existing != target and not writing):
            return None
        # A run that can write a folder on PATH chooses what the user's next command runs.
        search_path = self.mount_plan.settings_source.environ.get("PATH", "").split(":")
        folders = map(os.path.realpath, filter(os.path.isabs, search_path))
        if writing and any(
            within(folder, existing) or folder == os.path.dirname(existing) for folder in folders
        ):
            return None
        return f"--{'write' if writing else 'read'} {shlex.quote(existing)}"


def path_access(mount_plan: MountPlan, path: str) -> PathAccess:
    real = os.path.realpath(mount_plan.to_host(os.path.join(mount_plan.workspace, os.path.expanduser(path))))
    return _access_at(mount_plan, real)


def refusal(mount_plan: MountPlan, path: str, operation: str) -> tuple[str, str | None]:
    """Why the sandbox refused an operation of `refusals.py` on a path as it resolved there, and the fix."""
    mount, writing = mount_plan.mounts.covering(path), operation not in ("look", "read", "execute", "connect")
    unlinks = operation in ("remove", "replace")
    # Where the sandbox does not have the host's folder, it does not have the host's symlinks either.
    real = (
        path if unlinks or (mount and mount.from_host and mount.role != "private") else os.path.realpath(path)
    )
    access = _access_at(mount_plan, real)
    if access.writable if writing else access.readable:
        if real != path:
            return _OUTSIDE, f"--read {shlex.quote(path)}" if access.fix(writing=False) else None
        if mount and mount.role == "anti-rename":
            return mount.why, None
        return f"{access.why}, which is a mount point" if unlinks else access.why, None
    why = f"read-only: {access.why}" if access.readable else access.why
    if unlinks and not (access.mount and access.mount.role in ("protected", "hidden", "mandatory")):
        # A grant of the file alone would make it a mount point, which cannot be removed either.
        folder = _access_at(mount_plan, os.path.dirname(real))
        is_all_of_tmp = folder.mount and (folder.mount.path, folder.mount.access) == (folder.path, "scratch")
        return why, None if is_all_of_tmp else folder.fix(writing=True)
    fix = access.fix(writing)
    if fix and real != path:  # A grant by the symlink's name brings the symlink too.
        fix = fix.replace(shlex.quote(real), shlex.quote(path))
    return why, fix


def _access_at(mount_plan: MountPlan, real: str) -> PathAccess:
    mount = mount_plan.mounts.covering(real)
    if any(within(real, os.path.realpath(own)) for own in paths.own_folders()):
        mount = Mount(real, "hide", "mandatory", "the sandbox's own config and records")
    elif is_socket(real) and not (mount and mount.role == "socket"):
        mount = Mount(real, "hide", "socket", "a socket of the host")
    if mount_plan.image and mount and mount.role != "mandatory" and is_in_image(real, mount_plan.mounts):
        mount = None
    if mount is None or mount.role == "private":
        return PathAccess(real, False, False, _OUTSIDE, mount, mount_plan)
    why = "part of a writable folder" if mount.role == "anti-rename" else mount.why
    return PathAccess(real, mount.from_host, mount.access == "write", why, mount, mount_plan)


def hints(mount_plan: MountPlan, output: str, cwd: str = ".") -> list[str]:
    """Hints for the paths that a failed command's last error messages name, where the sandbox is the cause."""
    messages = {
        hint: hint for sign, hint in _OVERLAY_HINTS.items() if mount_plan.has_overlay and sign.search(output)
    }
    for line in without_styles(output).splitlines()[-60:]:
        failures = list(_FAILURE.finditer(line[:1000]))
        kinds = {kind for failure in failures for kind, text in failure.groupdict().items() if text}
        for quoted, bare in _PATH.findall(line[:1000]) if failures else ():
            name = quoted or bare
            name = name if name.endswith("..") else name.rstrip(".")
            if "\0" not in name and not name.startswith(("/proc/", "/dev/")):
                name = name.removesuffix(".lock") if name.endswith("config.lock") else name
                messages |= _hint(path_access(mount_plan, os.path.join(cwd, os.path.expanduser(name))), kinds)
    return list(messages.values())[:_MAX_HINTS]


def _hint(access: PathAccess, kinds: set[str]) -> dict[str, str]:
    """Hints with the same cure have the same key."""
    mounts, parent = access.mount_plan.mounts, os.path.dirname(access.path)
    plan = access.mount_plan
    is_unmounted = plan.image and not access.mount and not within(access.path, plan.home)
    if plan.image == "read-only" and "write" in kinds and (access.is_in_image or is_unmounted):
        # A grant would cover the image's own folder.
        return {"image": "the image is read-only\nto change it, in a private layer: --writable-root"}
    if access.is_in_image or (is_unmounted and "write" in kinds):
        return {}
    guarded = [mount for mount in mounts.below(access.path) if mount.access != "write"]
    if "busy" in kinds and access.writable and guarded:
        return {access.path: _busy_hint(access, guarded)}
    if "busy" in kinds and access.mount and access.mount.layered and access.mount.path == access.path:
        return {
            "layer": f"{access.path} is the host's, and a sandbox can change only what is in it\n"
            "remove or replace it outside; `sandbox homes --reset` takes back what a kept home has changed there"
        }
    git_dir = next((path for path in access.mount_plan.inventory.git_dirs if within(access.path, path)), None)
    if "remove" in kinds and kinds & {"busy", "write"} and git_dir:
        return {
            "remove": f"the repository {git_dir} cannot be removed in place\ndo this outside, or under --review"
        }
    # The host has the folder to write in, and the sandbox does not.
    is_absent = os.path.isdir(access.path) or (os.path.isdir(parent) and not mounts.at(parent))
    is_config = access.path in access.mount_plan.git_configs
    writing = "write" in kinds or is_config or ("create" in kinds and is_absent and not access.readable)
    writing |= "create" in kinds and bool(access.mount and access.mount.role == "hidden")
    if writing and not access.writable and not _is_program(access.path):
        state = "read-only" if access.readable else "out of reach"
    elif not writing and not access.readable and os.path.exists(access.path):
        state = "hidden"
    else:
        return {}
    fix = access.fix(writing)
    hint = f"\nto allow it: {fix}" if fix else ""
    return {fix or access.path: f"{access.path} is {state}: {access.why}{hint}"}


def _busy_hint(folder: PathAccess, guarded: list[Mount]) -> str:
    names = listing([mount.path for mount in guarded], folder.mount_plan.workspace, 3)
    can_review = all(mount.role == "protected" and not mount.overrides_grants for mount in guarded)
    return (
        f"{folder.path} cannot be renamed or removed, since later runs must find what is guarded in it: {names}\n"
        f"move the other files out of it, or do this outside{' or under --review' if can_review else ''}"
    )


def cache_hints(mount_plan: MountPlan, output: str) -> list[str]:
    """For a failed command, in a run that does not see the host's caches."""
    if _OFFLINE.search(output) and any(
        caches.host_caches(mount_plan.settings_source.environ, mount_plan.home)
    ):
        return [
            "the sandbox does not see your package caches\nto use them, without changing them: --host-caches"
        ]
    return []


def mentions_silent_failure(output: str) -> bool:
    """Git reports some of these and still succeeds, and a script may go on after a failed `mv`."""
    is_refused = any(failure["write"] for failure in _FAILURE.finditer(output))
    return is_refused or any(sign.search(output) for sign in _OVERLAY_HINTS)


def _is_program(path: str) -> bool:
    """An error line often starts with the name of the program that printed it."""
    return is_executable(path) and os.path.basename(os.path.dirname(path)) == "bin"


def host_ports(text: str, published: Container[int]) -> list[str]:
    """Hints for the loopback ports that `text` names and that the host listens on."""
    ports = {port for port in map(int, _LOOPBACK.findall(text)) if port not in published}
    if not ports:
        return []
    import psutil

    with suppress(psutil.Error):
        sockets = psutil.net_connections("tcp")
        ports &= {sock.laddr.port for sock in sockets if sock.laddr and not sock.raddr}
    return [
        f"localhost:{port} is a port of the host\nto reach it through the proxy: --allow localhost:{port}"
        for port in sorted(ports)[:_MAX_HINTS]
    ]
