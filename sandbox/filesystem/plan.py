"""From a policy and the state of the host to the file view: grants first, then guards, then the floor."""

import os
import pwd
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandbox.filesystem import dotenv, git, gitconfig, globs
from sandbox.filesystem.links import Trace, trace
from sandbox.filesystem.mounts import Access, Mount, Mounts, Role, ancestors, within
from sandbox.filesystem.protected import Inventory, bound_sockets, is_socket, protected_paths, take_inventory
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.system import system_mounts
from sandbox.filesystem.toolchains import toolchain_paths
from sandbox.policy.models import Filesystem
from sandbox.util import paths
from sandbox.util.errors import PolicyError

_KERNEL = ("/proc", "/dev", "/sys")


@dataclass(frozen=True)
class MountPlan:
    workspace: str
    home: str
    mounts: Mounts
    scanners: tuple[Scanner, ...]  # One for each writable folder.
    inventory: Inventory
    protected_reasons: Mapping[str, str]  # With their reasons, including paths that do not exist yet.
    unprotected: tuple[str, ...]  # Paths that the user made writable by name.
    git_identity: Mapping[str, str]

    @property
    def roots(self) -> list[str]:
        return [survey.root for survey in self.scanners]

    def is_sandbox_writable(self, path: str) -> bool:
        """Whether a sandbox, in this run or an earlier one, may have chosen what `path` leads to."""
        found = trace(path)
        steps = (found.real, *(link for link, _ in found.links))
        return any(within(step, root) for step in steps for root in (self.workspace, *self.roots))


def real_workspace(workspace: str | os.PathLike[str]) -> Path:
    try:
        real = Path(workspace).expanduser().resolve(strict=True)
    except (OSError, RuntimeError) as error:
        raise PolicyError(
            f"cannot use the workspace {workspace}: {getattr(error, 'strerror', error)}"
        ) from None
    if not real.is_dir():
        raise PolicyError(f"the workspace {workspace} is not a folder")
    return real


def build_mount_plan(policy: Filesystem, workspace: Path, environ: Mapping[str, str]) -> MountPlan:
    return _Builder(policy, str(workspace), environ).build()


class _Builder:
    def __init__(self, policy: Filesystem, workspace: str, environ: Mapping[str, str]) -> None:
        self.policy, self.workspace, self.environ = policy, workspace, environ
        self.home = trace(str(paths.home()))
        self.own = [trace(str(folder)) for folder in paths.own_folders()]
        self.mounts = Mounts()
        self.writes = [self.find("write", path) for path in policy.write]
        self.reads = [self.find("read", path) for path in policy.read]
        self.hostile = [workspace, *(found.real for found in self.writes)]

    def build(self) -> MountPlan:
        self.check_workspace()
        self.add_defaults()
        self.add_grants()
        self.add_toolchains()
        writable = [m.path for m in self.mounts if m.access == "write" and m.folder and not m.source]
        scanners = tuple(map(Scanner, writable))
        looked_at = scanners if self.workspace in writable else (Scanner(self.workspace), *scanners)
        inventory = take_inventory(writable, [survey.look() for survey in looked_at])
        settings = gitconfig.user_settings(self.environ, self.home.real, self.workspace)
        protected_reasons = protected_paths(inventory, settings.get("core.hookspath"))
        self.add_guards(protected_reasons, inventory)
        self.add_sockets(inventory)
        self.add_denials()
        self.add_floor()
        self.add_pins(inventory)
        identity: dict[str, str] = {
            key: settings[key] for key in ("user.name", "user.email") if key in settings
        }
        unprotected = tuple(found.real for found in self.writes)
        return MountPlan(
            self.workspace,
            self.home.real,
            self.mounts,
            scanners,
            inventory,
            protected_reasons,
            unprotected,
            identity,
        )

    def find(self, option: str, written: str) -> Trace:
        found = trace(os.path.join(self.workspace, os.path.expanduser(written)))
        if not os.path.exists(found.real):
            raise PolicyError(
                f"--{option} {written}: {found.real} does not exist; create it or correct the path"
            )
        if any(within(found.real, own.real) for own in self.own):
            raise PolicyError(f"--{option} {written}: the sandbox's own config and records are never granted")
        if within(found.real, "/proc") or found.real == "/dev":
            raise PolicyError(f"--{option} {written}: the sandbox has its own /proc and /dev")
        return found

    def check_workspace(self) -> None:
        homes = [self.home.real]
        with suppress(KeyError):
            homes.append(os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir))
        if any(within(home, self.workspace) for home in homes):
            raise PolicyError(
                f"the workspace cannot be {self.workspace}: that would open the whole home folder\n"
                "change to a project's folder, or name one with -C"
            )
        if any(
            within(self.workspace, folder) for folder in ("/proc", "/sys", *(own.real for own in self.own))
        ):
            raise PolicyError(f"the workspace cannot be {self.workspace}, which no sandbox may see")
        if self.workspace in ("/dev", "/etc", "/usr"):
            raise PolicyError(f"the workspace cannot be the system folder {self.workspace}")

    def put(self, path: str, access: Access, role: Role, why: str, source: str | None = None) -> None:
        folder = access == "scratch" or os.path.isdir(source or path)
        self.mounts.add(Mount(path, access, role, why, source, folder))

    def put_links(self, found: Trace, role: Role) -> None:
        """Recreate the symlinks on the way to a path, so that it keeps the name that it is known by."""
        for link, target in found.links:
            over = self.mounts.over(link)
            if not (over and over.from_host and not over.source) and not self.mounts.below(link):
                self.mounts.add(Mount(link, "link", role, "as on the host", target, False))

    def add_defaults(self) -> None:
        for mount in system_mounts():
            self.mounts.add(mount)
        for path in ("/tmp", "/var/tmp"):
            self.put(os.path.realpath(path), "scratch", "private", "private to this run")
        if self.policy.keep_home:
            kept = paths.make_private(paths.workspace_state(self.workspace) / "home")
            self.put(self.home.real, "write", "private", "this workspace's kept home", os.path.realpath(kept))
        elif self.home.real != "/":
            self.put(self.home.real, "scratch", "private", "a fresh home, private to this run")
        self.put_links(self.home, "private")

    def add_grants(self) -> None:
        access: Access = "read" if self.policy.read_only else "write"
        for found in self.reads:
            self.grant(found, "read")
        self.put(self.workspace, access, "workspace", "the workspace")
        if shared := git.shared_dir(self.workspace):
            self.put(shared, access, "workspace", "the git folder that this checkout belongs to")
            self.hostile.append(shared)
        for found in self.writes:
            self.grant(found, "write")
        for found in self.writes:  # A mount point cannot be replaced, which is how git and editors save.
            if os.path.isfile(found.real) and self.mounts.writes(os.path.dirname(found.real)):
                self.mounts.remove(found.real)

    def grant(self, found: Trace, access: Access, role: Role = "grant") -> None:
        for link, _ in found.links:
            if any(within(link, root) and not within(found.real, root) for root in self.hostile):
                raise PolicyError(
                    f"{link} is a symlink that a sandbox could have made, and it leads to {found.real}\n"
                    "if you mean that path, grant it by that name"
                )
        everything = [f"/{name}" for name in os.listdir("/")] if found.real == "/" else [found.real]
        for path in everything:
            if found.real != "/" or not (path in _KERNEL or path == "/tmp" or os.path.islink(path)):
                self.put(path, access, role, f"granted by --{'socket' if role == 'socket' else access}")
        for inner in self.mounts.below(found.real):
            if (inner.access == "link" or inner.role == "system") and self.mounts.shows(
                os.path.dirname(inner.path)
            ):
                self.mounts.remove(inner.path)
        self.put_links(found, role)

    def add_toolchains(self) -> None:
        def hostile(path: str) -> bool:
            return any(within(path, root) for root in self.hostile)

        found = list(toolchain_paths(self.environ, self.home.real, hostile))
        for path in sorted({each.real for each in found if each.real}):
            private = self.mounts.at(path) or any(within(path, folder) for folder in _KERNEL)
            if not private and not self.mounts.shows(path):
                self.put(path, "read", "toolchain", "a toolchain on PATH")
        for each in found:
            self.put_links(each, "toolchain")

    def add_guards(self, protected_reasons: Mapping[str, str], inventory: Inventory) -> None:
        unprotected = {found.real for found in self.writes}
        for path, why in protected_reasons.items():
            if os.path.exists(path):
                real = os.path.realpath(path)
                if self.mounts.writes(real) and real not in unprotected and real not in self.hostile:
                    self.put(real, "read", "protected", why)
        named = unprotected | {found.real for found in self.reads}
        for path in map(os.path.realpath, dotenv.untracked(self.workspace, inventory.dotenvs)):
            if self.mounts.shows(path) and path not in named and any(within(path, r) for r in self.hostile):
                self.put(path, "blank", "hidden", "an untracked dotenv file")
        for path in inventory.unlisted:
            if path == self.workspace:
                raise PolicyError(f"cannot list the workspace {path}: permission denied")
            self.restrict(path, "hide", "hidden", "it cannot be searched for guarded files")

    def add_sockets(self, inventory: Inventory) -> None:
        # A read-only mount does not stop a connection to a socket in it.
        for path in {*inventory.sockets, *bound_sockets()}:
            if self.mounts.shows(path):
                self.put(path, "hide", "socket", "a socket of the host")
        for written in self.policy.sockets:
            found = self.find("socket", written)
            if not is_socket(found.real):
                raise PolicyError(f"--socket {written}: {found.real} is not a unix socket")
            self.grant(found, "read", "socket")

    def add_denials(self) -> None:
        for pattern in self.policy.protect:
            for path in globs.expand(pattern, self.workspace):
                self.restrict(os.path.realpath(path), "read", "protected", f"protected by {pattern}")
        for pattern in self.policy.hide:
            for path in map(os.path.realpath, globs.expand(pattern, self.workspace)):
                if path == self.workspace:
                    raise PolicyError(f"--hide {pattern} would hide the workspace itself")
                self.restrict(path, "hide", "hidden", f"hidden by --hide {pattern}")

    def add_floor(self) -> None:
        for own in self.own:
            for link, _ in own.links:
                if self.mounts.writes(link):
                    self.restrict(
                        os.path.dirname(link), "read", "mandatory", "it holds a link to our own files"
                    )
            if self.mounts.shows(own.real):
                with suppress(
                    PermissionError
                ):  # One that is missing could be made from inside, or appear later.
                    paths.make_private(Path(own.real))
                    self.restrict(own.real, "hide", "mandatory", "the sandbox's own config and records")
        for path in _installation():
            if self.mounts.writes(path) and os.path.exists(path):
                if path == self.workspace:
                    raise PolicyError(
                        f"the workspace {path} is this program's own installation; add --read-only"
                    )
                self.restrict(path, "read", "mandatory", "the sandbox's own installation")

    def restrict(self, path: str, access: Access, role: Role, why: str) -> None:
        """Take access away from `path` and from every grant below it. Only the workspace outlasts a hide."""
        spared = self.workspace if access == "hide" and within(self.workspace, path) else None
        for mount in self.mounts.below(path):
            if spared and within(mount.path, spared):
                continue
            if access == "hide" and mount.role != "private":
                self.mounts.remove(mount.path)
            elif (mount.access == "write" and not mount.source) or mount.role == "protected":
                self.put(mount.path, "read", role, why)
        over = self.mounts.over(path)  # A built-in guard is lifted under review, and this must outlast that.
        if (
            self.mounts.writes(path)
            or (over and over.role == "protected")
            or (access == "hide" and self.mounts.shows(path))
        ):
            if path == self.home.real and access == "hide":
                self.put(path, "scratch", "private", why)
            else:
                self.put(path, access, role, why)

    def add_pins(self, inventory: Inventory) -> None:
        """A mount point cannot be renamed, so no guarded path can be swapped by moving a folder above it."""
        kept = [mount.path for mount in self.mounts if mount.access != "link"]
        folders = [path for path in inventory.git_dirs if not os.path.islink(path)]
        for path in {*folders, *(folder for each in (*kept, *folders) for folder in ancestors(each))}:
            if not self.mounts.at(path) and self.mounts.writes(path):
                self.put(path, "write", "anti-rename", "it holds a guarded path, so it cannot be renamed")


def _installation() -> Iterable[str]:
    """All that the next run will execute on the host."""
    packages = Path(__file__).resolve().parents[2]
    ours = [f"{packages}/{name}" for name in ("sandbox", paths.PROXY_PACKAGE, paths.AGENT_PACKAGE)]
    if (packages / "pyproject.toml").exists():  # A checkout, which is started by its scripts.
        ours += [
            f"{packages}/{name}"
            for name in ("proxy", "agent", "images", "scripts", "bin", "pyproject.toml", ".tools")
        ]
    return {
        os.path.realpath(path)
        for path in (sys.prefix, sys.base_prefix, str(paths.SYSTEM_POLICY.parent), *ours)
    }
